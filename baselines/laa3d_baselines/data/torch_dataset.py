"""A PyTorch dataset and collate function for a user's own training loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from laa3d_baselines.data.image_ops import PAD_VALUE, image_to_tensor
from laa3d_baselines.data.labeled_image import LabeledImage, get_class_names, has_known_range
from laa3d_baselines.data.lazy_image import ImageSource, LazyLabeledImage, decode_image
from laa3d_baselines.data.transforms import Compose, Transform, TransformFunction
from laa3d_devkit import LAA3D, Camera, LAA3DError


class DetectionDataset(Dataset[dict[str, Any]]):
    """The frames of a dataset as tensors. Batch them with `collate_batch`.

    An item has `image` (3, H, W) uint8 RGB, `K` (3, 3), `distortion` (5,), `token` and `target`. The target is a dict
    of `center` (M, 3) and `size` (M, 3) in meters, `rotation` (M, 4) as w, x, y, z, `label` (M,) as indices into
    `categories`, and `box2d` (M, 4) and `ignored_box2d` (J, 4) as x1, y1, x2, y2. Unknown values are NaN.

    Args:
        ds: A dataset or a selection of one.
        transform: One of `transforms`, or a function from `LabeledImage` to `LabeledImage`.
        categories: The class names in label order; `ds.categories` by default. Other classes become ignore regions.
        include_unlabeled: Whether to include unlabeled frames, for prediction. Each is one ignore region.
    """

    def __init__(
        self,
        ds: LAA3D,
        transform: Transform | TransformFunction | None = None,
        *,
        categories: Sequence[str] | None = None,
        include_unlabeled: bool = False,
    ) -> None:
        self.categories = resolve_categories(ds, categories)
        self.frames = ds if include_unlabeled else ds.select(labelled=True)
        self.transform = None if transform is None else Compose([transform])
        if len(ds.frame) and not len(self.frames.frame):
            raise LAA3DError(f"{ds!r} has no labeled frame. Pass include_unlabeled=True to predict on it.")

    def __len__(self) -> int:
        return len(self.frames.frame)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.frames.get_sample(index)
        source: ImageSource = LazyLabeledImage(sample, self.categories)
        labeled_image = decode_image(source) if self.transform is None else self.transform(source)
        camera = labeled_image.camera
        if not sample.labelled:
            labeled_image = replace(labeled_image, ignored_px=np.array([[0.0, 0, camera.width, camera.height]]))
        if labeled_image.image.shape != (camera.height, camera.width, 3):
            raise LAA3DError(
                f"The transform returned an image of shape {labeled_image.image.shape} for {sample.token}, but a "
                f"camera for {camera.width}x{camera.height}. Use the resize and crop methods of LabeledImage."
            )
        return build_item(labeled_image, self.categories, sample.token)


def build_item(labeled_image: LabeledImage, categories: Sequence[str], token: str) -> dict[str, Any]:
    """Convert `labeled_image` of the frame `token` to a `DetectionDataset` item, with labels into `categories`."""
    boxes = labeled_image.boxes
    is_3d = has_known_range(boxes)[:, None]
    columns = {
        "center": np.where(is_3d, boxes.center, np.nan),
        "size": np.where(is_3d, boxes.size, np.nan),
        "rotation": boxes.rotation,
        "box2d": labeled_image.box2d,
        "ignored_box2d": labeled_image.ignored_px,
    }
    target = {name: torch.from_numpy(values.astype(np.float32)) for name, values in columns.items()}
    target["label"] = torch.tensor([categories.index(name) for name in get_class_names(boxes)], dtype=torch.int64)
    image = image_to_tensor(labeled_image.image)
    return {"image": image, **convert_camera(labeled_image.camera), "token": token, "target": target}


def convert_camera(camera: Camera) -> dict[str, Tensor]:
    """Return `K` (3, 3) and `distortion` (5,) of `camera` as float32 tensors."""
    return {
        "K": torch.tensor(camera.K, dtype=torch.float32),
        "distortion": torch.tensor(camera.distortion or (0.0,) * 5, dtype=torch.float32),
    }


def resolve_categories(ds: LAA3D, categories: Sequence[str] | None) -> list[str]:
    """Return the class names in label order: `categories` as `ds` spells them, or all classes of `ds`.

    A class that `ds` lacks keeps its index, so that datasets with different classes can share labels.
    """
    if not isinstance(ds, LAA3D):
        raise LAA3DError(f'ds must be a dataset such as LAA3D(root, split="train"), not a {type(ds).__name__}.')
    if categories is None:
        return ds.categories
    if isinstance(categories, str) or not all(isinstance(name, str) for name in categories):
        raise LAA3DError(f"categories must be a list of class names, not {categories!r}.")
    name_by_casefolded = {name.casefold(): name for name in ds.categories}
    casefolded_names = {name.casefold() for name in categories}
    if len(casefolded_names) < len(categories) or (ds.categories and casefolded_names.isdisjoint(name_by_casefolded)):
        raise LAA3DError(f"categories must be distinct and include one of {ds.categories}, not {list(categories)}.")
    return [name_by_casefolded.get(name.casefold(), name) for name in categories]


def collate_batch(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Collate `items` of a `DetectionDataset`; pass it to a `DataLoader` as `collate_fn`.

    Smaller images are padded at the right and bottom, which leaves `K` and the boxes valid.

    Returns:
        A dict of `image` (N, 3, H, W) uint8, `K` (N, 3, 3), `distortion` (N, 5), `image_size` (N, 2) as width and
        height before padding, and the lists `token` and `targets`.
    """
    if not isinstance(items[0], Mapping):
        raise LAA3DError(
            f"collate_batch takes dicts, not a {type(items[0]).__name__}. Pass DetectionDataset(ds) to the DataLoader."
        )
    sizes_px = [(item["image"].shape[2], item["image"].shape[1]) for item in items]
    width, height = map(max, zip(*sizes_px, strict=True))
    images = [
        item["image"]
        if size_px == (width, height)
        else functional.pad(item["image"], (0, width - size_px[0], 0, height - size_px[1]), value=PAD_VALUE)
        for item, size_px in zip(items, sizes_px, strict=True)
    ]
    return {
        "image": torch.stack(images),
        "K": torch.stack([item["K"] for item in items]),
        "distortion": torch.stack([item["distortion"] for item in items]),
        "image_size": torch.tensor(sizes_px),
        "token": [item["token"] for item in items],
        "targets": [item["target"] for item in items],
    }
