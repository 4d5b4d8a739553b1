"""The refinement network's estimates, and their conversion to boxes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_softmax, softmax

from laa3d_baselines.models.zoom.coding import ROTATION_WIDTH, TypeTable, decode_rotation, mirror_rotation
from laa3d_baselines.models.zoom.virtual_cameras import VirtualCameras
from laa3d_devkit import Boxes
from laa3d_devkit.geometry import rotations
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray

_THRESHOLD_FRACTIONS = np.array([0.01, 0.02, 0.04, 0.08])  # of a class's range: the benchmark's thresholds for AP
_MIN_RANGE_SCORE_FACTOR = 0.4  # keeps a certain aircraft with an uncertain range above the display threshold
_LOG_LIMIT = 5.0  # keeps the output of an untrained network finite
_MIN_SPREAD = 0.003


class Estimate(NamedTuple):
    """Estimates for N aircraft and T types. Estimates of the same aircraft can be averaged."""

    presence: FloatArray
    """(N,): a logit."""
    log_type_probability: FloatArray
    """(N, T)."""
    direction_cam: FloatArray
    """(N, 3)."""
    log_span_rad: FloatArray
    """(N, T)."""
    log_size: FloatArray
    """(N, T, 3): relative to the type's size."""
    log_spread: FloatArray
    rotation: FloatArray
    """(N, 12) allocentric rotation, as in `encode_rotation`."""

    @classmethod
    def from_outputs(
        cls, outputs: Mapping[str, FloatArray], virtual_cameras: VirtualCameras, *, is_mirrored: bool
    ) -> Estimate:
        """Convert the inspector's `outputs` for the crops of `virtual_cameras`, which were flipped if `is_mirrored`."""
        return cls(
            outputs["presence"],
            log_softmax(outputs["type"], axis=1),
            virtual_cameras.offsets_to_directions(outputs["offset"].clip(-1, 1) * ([-1, 1] if is_mirrored else 1)),
            outputs["log_span"].clip(-1, 1) + np.log(virtual_cameras.span_rad)[:, None],
            outputs["log_size"].clip(-_LOG_LIMIT, _LOG_LIMIT),
            outputs["log_spread"].clip(-_LOG_LIMIT, 0),
            mirror_rotation(outputs["rotation"]) if is_mirrored else outputs["rotation"],
        )

    def take(self, rows: AnyArray) -> Estimate:
        """Select the aircraft at `rows`."""
        return Estimate(*(field[rows] for field in self))

    @classmethod
    def average(cls, estimates: Sequence[Estimate]) -> Estimate:
        """Average several `estimates` of the same aircraft."""
        return cls(*(np.mean(fields, axis=0) for fields in zip(*estimates, strict=True)))

    @classmethod
    def concatenate(cls, estimates: Sequence[Estimate]) -> Estimate:
        """Concatenate the `estimates` of different aircraft."""
        return cls(*map(np.concatenate, zip(*estimates, strict=True)))

    @classmethod
    def make_empty(cls, type_count: int) -> Estimate:
        """Return the estimates of no aircraft, for `type_count` types."""
        shapes = ((), (type_count,), (3,), (type_count,), (type_count, 3), (), (ROTATION_WIDTH,))
        return cls(*(np.zeros((0, *shape)) for shape in shapes))

    def add_type_log_prior(self, log_prior: FloatArray) -> Estimate:
        """Return the posterior under the unnormalized `log_prior`, (T,) or (N, T), which may contain -inf."""
        return self._replace(log_type_probability=self.log_type_probability + log_prior)

    def scale_to_span(self, types: TypeTable, span_m: float) -> Estimate:
        """Scale every type to `span_m` and marginalize the apparent size, so that all types imply the same range.

        The variance of the apparent size over the types is added to the spread.
        """
        type_probability = softmax(self.log_type_probability, axis=1)
        mean_log_span = (type_probability * self.log_span_rad).sum(axis=1, keepdims=True)
        variance = (type_probability * (self.log_span_rad - mean_log_span) ** 2).sum(axis=1)
        log_scale = np.log(span_m) - (np.log(types.size_m) + self.log_size).max(axis=-1, keepdims=True)
        return self._replace(
            log_span_rad=np.broadcast_to(mean_log_span, self.log_span_rad.shape),
            log_size=self.log_size + log_scale,
            log_spread=0.5 * np.log(np.exp(2 * self.log_spread) + variance / 2),  # a Laplace variance is 2 scale^2
        )

    def to_virtual_cameras(self) -> VirtualCameras:
        """Return the virtual cameras for the next refinement iteration."""
        log_span_rad = (softmax(self.log_type_probability, axis=1) * self.log_span_rad).sum(axis=1)
        return VirtualCameras.from_centers(self.direction_cam, np.exp(log_span_rad))

    def find_duplicates(self) -> BoolArray:
        """Return (N,): whether an estimate duplicates one with a higher presence logit (NMS by direction and span)."""
        span_rad, rank = self.to_virtual_cameras().span_rad, np.argsort(np.argsort(-self.presence, kind="stable"))
        separation_rad = np.linalg.norm(self.direction_cam[:, None] - self.direction_cam, axis=-1)
        is_similar_size = np.abs(np.log(span_rad[:, None] / span_rad)) < 0.5
        return (is_similar_size & (separation_rad < 0.2 * span_rad) & (rank < rank[:, None])).any(axis=1)

    def to_boxes(self, types: TypeTable, temperature: float = 1.0) -> Boxes:
        """Convert to boxes. Each type implies a range; select the one most likely to be within the AP thresholds."""
        type_probability, size_m = (
            softmax(self.log_type_probability / temperature, axis=1),
            types.size_m * np.exp(self.log_size),
        )
        range_m = size_m.max(axis=-1) / np.exp(self.log_span_rad)
        spread_m = range_m * np.maximum(np.exp(self.log_spread), _MIN_SPREAD)[:, None]
        # Axes: aircraft, selected type, true type, threshold.
        range_error_m = (range_m[:, :, None] - range_m[:, None])[..., None]
        thresholds_m = types.max_range_m[:, None, None] * _THRESHOLD_FRACTIONS
        upper, lower = (
            _compute_laplace_cdf((range_error_m + sign * thresholds_m) / spread_m[:, None, :, None]) for sign in (1, -1)
        )
        is_same_class = types.category[:, None] == types.category
        hit_probability = ((upper - lower).mean(axis=-1) * is_same_class * type_probability[:, None]).sum(axis=-1)
        # Break near-ties in favor of the more probable type.
        utility = np.where(type_probability > 0, hit_probability * (1 + 0.1 * type_probability), -1)
        best_type = np.arange(len(type_probability)), utility.argmax(axis=1)
        variance_m2 = (type_probability * (range_error_m[best_type][..., 0] ** 2 + 2 * spread_m**2)).sum(axis=1)
        virtual_cameras = self.to_virtual_cameras()
        return Boxes(
            virtual_cameras.offsets_to_directions(np.zeros((len(type_probability), 2))) * range_m[best_type][:, None],
            size_m[best_type],
            rotations.multiply(virtual_cameras.camera_R_virtual, decode_rotation(self.rotation)),
            category=types.category[best_type[1]],
            aircraft_type=types.name[best_type[1]],
            score=expit(self.presence)
            * (_MIN_RANGE_SCORE_FACTOR + (1 - _MIN_RANGE_SCORE_FACTOR) * hit_probability[best_type]),
            range_std_m=np.sqrt(variance_m2),
        )


def _compute_laplace_cdf(x: FloatArray) -> FloatArray:
    return 0.5 - 0.5 * np.sign(x) * np.expm1(-np.abs(x))
