"""Track ZoomLAA's estimates, and fuse each track's type probabilities and size over its frames."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax

from laa3d_baselines.inference.detector import CONFIDENT_MIN_SCORE, SCORING_MIN_SCORE
from laa3d_baselines.models.prior import NO_PRIOR, AircraftPrior
from laa3d_baselines.models.zoom.estimate import Estimate
from laa3d_baselines.models.zoom.model import ZoomModel, rank_by_score
from laa3d_baselines.tracking.angular import AngularTracker, RunningMean, compute_frame_weights
from laa3d_devkit import Boxes, Camera, Transform
from laa3d_devkit.utils.typing import FloatArray

_MIN_LOG_PROBABILITY = np.log(1e-4)  # bounds the influence of one overconfident frame
_DECORRELATION_S = 1.0
_PERSISTENT_CORRELATION = 0.4  # of the errors of frames that are further apart than _DECORRELATION_S


@dataclass
class _TrackEvidence:
    """The accumulated estimates of one track."""

    start_s: float
    latest: Estimate
    latest_s: float = 0.0
    log_type_probability: RunningMean = field(default_factory=RunningMean)
    log_size: RunningMean = field(default_factory=RunningMean)

    def add_estimate(self, estimate: Estimate, weight: float, time_s: float) -> None:
        self.latest, self.latest_s = estimate, time_s
        log_probability = log_softmax(estimate.log_type_probability, axis=1).clip(min=_MIN_LOG_PROBABILITY)
        self.log_type_probability.add_value(log_probability, weight, time_s)
        self.log_size.add_value(estimate.log_size, weight, time_s)

    def fuse_estimates(self) -> Estimate:
        """Return the latest estimate with the fused type probabilities and sizes."""
        # The effective sample size of equicorrelated samples is bounded, so a long track never becomes certain.
        sample_count = 1 + (self.latest_s - self.start_s) / _DECORRELATION_S
        effective_count = sample_count / (1 + _PERSISTENT_CORRELATION * (sample_count - 1))
        return self.latest._replace(
            log_type_probability=effective_count * self.log_type_probability.mean, log_size=self.log_size.mean
        )


class EstimateTracker:
    """An online tracker of one sequence. Each frame's range follows from its apparent size and the fused type."""

    def __init__(
        self,
        model: ZoomModel,
        frame_rate_hz: float,
        prior: AircraftPrior = NO_PRIOR,
        min_score: float = SCORING_MIN_SCORE,
        changes: Mapping[str, Any] | None = None,
    ) -> None:
        """Track the estimates of `model` that reach `min_score`, with `changes` to the settings of `ray`."""
        self._model, self._prior, self._min_score = model, prior, min_score
        self._tracker = AngularTracker(frame_rate_hz, {"sure_score": CONFIDENT_MIN_SCORE, **(changes or {})})
        self._period_s, self._time_s = 1 / frame_rate_hz, 0.0
        self._evidence_by_id: dict[str, _TrackEvidence] = {}

    def update(
        self, estimate: Estimate, camera: Camera, *, world_T_camera: Transform | None = None, elapsed_frames: float = 1
    ) -> Boxes:
        """Advance by one frame with its `estimate`, and return its tracks. See `Tracker.update`."""
        boxes = self._model.decode_estimate(estimate, self._prior)
        rows = rank_by_score(boxes, self._min_score)
        boxes, estimate = boxes[rows], estimate.take(rows)
        span_rad = _compute_span_rad(estimate)
        unit_boxes = boxes.replace(center=estimate.direction_cam / span_rad[:, None], size=np.ones(3))
        tracks, row_by_id, _ = self._tracker.associate_boxes(unit_boxes, camera, world_T_camera, elapsed_frames)
        self._time_s += elapsed_frames * self._period_s
        weights = compute_frame_weights(expit(estimate.presence), span_rad * camera.fx)
        self._evidence_by_id = {key: evidence for key, evidence in self._evidence_by_id.items() if key in row_by_id}
        for track_id, row in row_by_id.items():
            if row is not None:
                latest = estimate.take(np.array([row]))
                evidence = self._evidence_by_id.setdefault(track_id, _TrackEvidence(self._time_s, latest))
                evidence.add_estimate(latest, weights[row], self._time_s)
        assert tracks.track_id is not None
        if not len(tracks):
            return boxes[:0].replace(track_id=[])
        fused = Estimate.concatenate([self._fuse_track(tracks[row : row + 1], row_by_id) for row in range(len(tracks))])
        return self._model.decode_estimate(fused, self._prior).replace(
            rotation=tracks.rotation, track_id=tracks.track_id
        )

    def _fuse_track(self, track: Boxes, row_by_id: Mapping[str, int | None]) -> Estimate:
        """Return the fused estimate of one unit-span `track`; after a miss, at the track's predicted position."""
        assert track.track_id is not None
        evidence = self._evidence_by_id[track.track_id[0]]
        fused = evidence.fuse_estimates()
        if row_by_id[track.track_id[0]] is not None:
            return fused
        return fused._replace(
            direction_cam=track.center / track.range_m,
            log_span_rad=fused.log_span_rad - np.log(_compute_span_rad(evidence.latest) * track.range_m),
        )


def _compute_span_rad(estimate: Estimate) -> FloatArray:
    return estimate.to_virtual_cameras().span_rad if len(estimate.presence) else np.zeros(0)
