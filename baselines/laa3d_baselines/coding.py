"""Differentiable codings between 3D boxes and the quantities that a network regresses, and NMS.

The projected center, the unified depth and the allocentric rotation determine an aircraft's appearance independently of
the lens and of its position in the image. The arguments of a call have the same number of leading axes, or none, and
an axis of length 1 broadcasts: values (N, Q) take a `K` of (3, 3), (N, 1, 3, 3) or (N, Q, 3, 3). Half-precision inputs
are computed and returned in float32, and NaN propagates.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from laa3d_devkit import LAA3DError
from laa3d_devkit.geometry import distort, undistort

__all__ = [
    "apply_nms",
    "decode_center",
    "decode_depth",
    "decode_rotation",
    "encode_center",
    "encode_depth",
    "encode_rotation",
]

UNIFIED_FOCAL_PX = 640.0
LOG_LIMIT = 20.0
"""Bound on a regressed logarithm, which keeps the output of an untrained network finite."""

_TRAILING_SHAPES: dict[str, tuple[int, ...]] = {
    "K": (3, 3),
    "distortion": (5,),
    "center_m": (3,),
    "center_px": (2,),
    "rotation": (4,),
    "ray_R_body": (4,),
}


def encode_depth(depth_m: Tensor, K: Tensor) -> Tensor:
    """Return the log unified depth, log(z * 640 / f), of `depth_m` (...,), the z of the box centers, under `K`."""
    _check_shapes(depth_m=depth_m, K=K)
    return (_upcast(depth_m) / _compute_relative_focal(K)).log()


def decode_depth(log_depth: Tensor, K: Tensor) -> Tensor:
    """Invert `encode_depth`: return z in meters for `log_depth` (...,) under `K`."""
    _check_shapes(log_depth=log_depth, K=K)
    return _upcast(log_depth).clamp(-LOG_LIMIT, LOG_LIMIT).exp() * _compute_relative_focal(K)


def encode_center(center_m: Tensor, K: Tensor, distortion: Tensor | None = None) -> Tensor:
    """Project `center_m` (..., 3) to pixels (..., 2) with `K` and `distortion` (..., 5). z <= 0 gives NaN."""
    _check_shapes(center_m=center_m, K=K, distortion=distortion)
    fx, fy, cx, cy, skew = _split_intrinsics(K)
    x, y, z = _upcast(center_m).unbind(-1)
    z = z.where(z > 0, torch.nan)
    x, y = _apply_lens(x / z, y / z, distortion, inverse=False)
    return torch.stack([fx * x + skew * y + cx, fy * y + cy], -1)


def decode_center(center_px: Tensor, depth_m: Tensor, K: Tensor, distortion: Tensor | None = None) -> Tensor:
    """Invert `encode_center`: return (..., 3) for `center_px` (..., 2) at `depth_m` (...,), with `K` and `distortion`.

    The gradient treats the displacement by `distortion` as a constant, as does that of `encode_center`.
    """
    _check_shapes(center_px=center_px, depth_m=depth_m, K=K, distortion=distortion)
    fx, fy, cx, cy, skew = _split_intrinsics(K)
    u, v = _upcast(center_px).unbind(-1)
    y = (v - cy) / fy
    x, y = _apply_lens((u - cx - skew * y) / fx, y, distortion, inverse=True)
    return torch.stack([x, y, torch.ones_like(x)], -1) * _upcast(depth_m)[..., None]


def encode_rotation(rotation: Tensor, center_m: Tensor) -> Tensor:
    """Return the allocentric rotation: `rotation` (..., 4) relative to the ray through `center_m` (..., 3).

    Quaternions are w, x, y, z. q and -q are the same rotation, so use a sign-invariant loss.
    """
    _check_shapes(rotation=rotation, center_m=center_m)
    camera_R_ray = _compute_camera_R_ray(center_m)
    ray_R_camera = torch.cat([camera_R_ray[..., :1], -camera_R_ray[..., 1:]], -1)
    return _multiply_quaternions(ray_R_camera, _upcast(rotation))


def decode_rotation(ray_R_body: Tensor, center_m: Tensor) -> Tensor:
    """Invert `encode_rotation` for `ray_R_body` (..., 4), which is normalized first, and `center_m` (..., 3)."""
    _check_shapes(ray_R_body=ray_R_body, center_m=center_m)
    unit_ray_R_body = functional.normalize(_upcast(ray_R_body), dim=-1)
    return _multiply_quaternions(_compute_camera_R_ray(center_m), unit_ray_R_body)


def apply_nms(box2d: Tensor, score: Tensor, label: Tensor | None = None, iou_threshold: float = 0.3) -> Tensor:
    """Return the indices that non-maximum suppression keeps, by descending score. Ties keep the first box.

    Args:
        box2d: (N, 4) x1, y1, x2, y2.
        score: (N,) confidence scores.
        label: (N,) class indices, to suppress only within a class.
        iou_threshold: The default is low, as one pixel changes the IoU of small boxes considerably.
    """
    from torchvision.ops import batched_nms  # type: ignore[import-untyped]

    label = torch.zeros_like(score, dtype=torch.long) if label is None else label
    if score.ndim != 1 or box2d.shape != (len(score), 4) or label.shape != score.shape:
        raise LAA3DError(
            "box2d, score and label must have the shapes (N, 4), (N,) and (N,), not "
            f"{tuple(box2d.shape)}, {tuple(score.shape)} and {tuple(label.shape)}."
        )
    order = score.argsort(descending=True, stable=True)
    boxes = _upcast(box2d)[order]
    if len(boxes):
        boxes = boxes - boxes.min().clamp(max=0)  # batched_nms separates the classes only for coordinates >= 0
    ranks = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    return order[batched_nms(boxes, -ranks, label[order], iou_threshold)]


def _check_shapes(**arguments: Tensor | None) -> None:
    """Raise unless `arguments` are tensors with their `_TRAILING_SHAPES`, and leading axes that correspond.

    PyTorch aligns axes from the right, so it would pair every row of (N, 1) values with every matrix of (N, 3, 3).
    """
    leading_shapes: dict[str, tuple[int, ...]] = {}
    for name, values in arguments.items():
        if values is None and name == "distortion":
            continue
        if not isinstance(values, Tensor):
            raise LAA3DError(f"{name} must be a tensor, not a {type(values).__name__}. Use torch.as_tensor.")
        shape, trailing_shape = tuple(values.shape), _TRAILING_SHAPES.get(name, ())
        axis_count = len(shape) - len(trailing_shape)
        if shape[axis_count:] != trailing_shape:
            raise LAA3DError(f"{name} must have the shape (..., {', '.join(map(str, trailing_shape))}), not {shape}.")
        if axis_count:
            leading_shapes[name] = shape[:axis_count]
    for (name, shape), (other_name, other_shape) in combinations(leading_shapes.items(), 2):
        if len(shape) != len(other_shape) or any(len({*pair, 1}) > 2 for pair in zip(shape, other_shape, strict=True)):
            raise LAA3DError(
                f"{name} has the leading axes {shape}, but {other_name} has {other_shape}. They must be equal, or "
                "have length 1: remove a channel axis as in depth[:, 0], or add an axis as in K[:, None]."
            )


def _upcast(values: Tensor) -> Tensor:
    """Convert `values` to at least float32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _split_intrinsics(K: Tensor) -> tuple[Tensor, ...]:
    """Return fx, fy, cx, cy and the skew of `K`."""
    K = _upcast(K)
    return K[..., 0, 0], K[..., 1, 1], K[..., 0, 2], K[..., 1, 2], K[..., 0, 1]


def _compute_relative_focal(K: Tensor) -> Tensor:
    fx, fy, *_ = _split_intrinsics(K)
    return (fx * fy).sqrt() / UNIFIED_FOCAL_PX


def _apply_lens(x: Tensor, y: Tensor, distortion: Tensor | None, *, inverse: bool) -> tuple[Tensor, Tensor]:
    """Distort the normalized coordinates `x`, `y` with the devkit's lens model, or undistort them if `inverse`."""
    if distortion is None or not distortion.any():
        return x, y
    x_array, y_array, coefficients = (values.detach().cpu().double().numpy() for values in (x, y, distortion))
    new_x, new_y = (undistort if inverse else distort)(x_array, y_array, coefficients)
    return x + x.new_tensor(np.asarray(new_x - x_array)), y + y.new_tensor(np.asarray(new_y - y_array))


def _compute_camera_R_ray(center_m: Tensor) -> Tensor:
    center_m = _upcast(center_m)
    x, y, z = center_m.unbind(-1)
    return functional.normalize(torch.stack([center_m.norm(dim=-1) + z, -y, x, torch.zeros_like(x)], -1), dim=-1)


def _multiply_quaternions(a_R_b: Tensor, b_R_c: Tensor) -> Tensor:
    (aw, ax, ay, az), (bw, bx, by, bz) = a_R_b.unbind(-1), b_R_c.unbind(-1)
    return torch.stack(
        [
            aw * bw - ax * bx - ay * by - az * bz,
            aw * bx + ax * bw + ay * bz - az * by,
            aw * by - ax * bz + ay * bw + az * bx,
            aw * bz + ax * by - ay * bx + az * bw,
        ],
        -1,
    )
