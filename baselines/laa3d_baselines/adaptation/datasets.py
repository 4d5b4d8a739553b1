"""Training sets of the unsupervised methods. The target is passed as input frames, which have no labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from laa3d_baselines.adaptation.silhouettes import Silhouettes
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.data.image_ops import crop_with_padding, resize_image
from laa3d_baselines.data.labeled_image import get_class_names
from laa3d_baselines.inference.detector import Detector
from laa3d_baselines.training.splits import get_spaced_indices
from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter, Sample
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media import Image, write_image
from laa3d_devkit.utils.text import show_progress

SPLIT = "train"

_MAX_COMPOSITE_FRAMES = 20_000  # each one is written to disk
_IGNORE_SCORE_RATIO = 0.5  # relative to min_score; detections between the two are ignored in training
_ERASED_MARGIN = 0.15  # relative to the 2D box size
_INPAINTED_WIDTH_PX = 320  # inpainting is slow, and its output is smooth anyway


def write_pseudo_labels(root: Path, detector: Detector, target: Sequence[InputFrame], min_score: float) -> None:
    """Write `target` to `root`, labeled with the boxes of `detector` from `min_score`. Uncertain boxes are ignored."""
    with _open_writer(root, detector) as writer:
        label_count = 0
        for frame, boxes in _iter_detections(detector, target, min_score):
            is_confident = np.asarray(boxes.score) >= min_score
            label_count += int(is_confident.sum())
            visibility = np.where(is_confident, np.nan, 0)  # training ignores a box whose visibility is 0
            writer.add_frame(
                *_split_frame_token(frame.token),
                boxes,
                frame.camera,
                image=str(frame.source),
                split=SPLIT,
                visibility=visibility,
            )
        if not label_count:
            raise LAA3DError(
                f"No detection in the target scores {min_score}, so there is nothing to learn from. Lower --min-score."
            )


def write_replaced_backgrounds(
    root: Path, source: LAA3D, detector: Detector, target: Sequence[InputFrame], min_score: float
) -> None:
    """Write to `root` the labeled aircraft of `source` composited onto the images of `target`.

    Target aircraft that `detector` finds at half of `min_score` are inpainted, so they are not learned as background.
    """
    positions = get_spaced_indices(len(source.frame), _MAX_COMPOSITE_FRAMES)
    used = [target[target_index] for target_index in get_spaced_indices(len(target), len(positions))]
    order, silhouettes = np.random.default_rng(0).permutation(positions), Silhouettes(source)
    with _open_writer(root, detector) as writer:
        for index, (frame, detections) in enumerate(_iter_detections(detector, used, min_score)):
            background = inpaint_boxes(frame.load_image(frame.camera), detections, frame.camera)
            for position in order[index :: len(used)].tolist():
                sample, image = source.get_sample(position), f"images/{position // 1000}/{position}.jpg"
                source_frame = InputFrame.from_sample(sample)
                boxes = _select_visible_boxes(sample, detector.model.catalog.categories)
                camera, coverage = source_frame.camera, silhouettes.compute_coverage(boxes, source_frame.camera)
                pasted = cv2.blendLinear(
                    source_frame.load_image(camera), _resize_and_crop(background, camera), coverage, 1 - coverage
                )
                write_image(root / image, np.asarray(pasted))
                writer.add_frame(*_split_frame_token(sample.token), boxes, camera, image=image, split=SPLIT)


def inpaint_boxes(image: Image, boxes: Boxes, camera: Camera) -> Image:
    """Return `image` with the projection of `boxes` through `camera` inpainted."""
    box_mask = np.zeros(image.shape[:2], np.uint8)
    for box2d in boxes.box2d(camera):
        if not np.isnan(box2d[0]):
            margin_px = np.tile(_ERASED_MARGIN * (box2d[2:] - box2d[:2]) + 2, 2) * [-1, -1, 1, 1]
            left, top, right, bottom = np.rint(box2d + margin_px).clip(0).astype(int)
            box_mask[top:bottom, left:right] = 255
    if not box_mask.any():
        return image
    shrink = max(camera.width // _INPAINTED_WIDTH_PX, 1)
    size = (camera.width // shrink, max(camera.height // shrink, 1))
    small, mask = (cv2.resize(item, size, interpolation=cv2.INTER_AREA) for item in (image, box_mask))
    painted = cv2.resize(cv2.inpaint(small, mask, 3, cv2.INPAINT_TELEA), (camera.width, camera.height))
    return np.where(box_mask[..., None], painted, image)


@contextmanager
def _open_writer(root: Path, detector: Detector) -> Iterator[DatasetWriter]:
    """Open a dataset writer with the classes and types of `detector`, so that its weights remain compatible."""
    catalog = detector.model.catalog
    with DatasetWriter(root, categories=catalog.categories, force=True, check_labels=False) as writer:
        for aircraft_type in {item.name: item for item in catalog.aircraft_types}.values():
            if aircraft_type.name is not None:
                writer.add_aircraft_type(
                    aircraft_type.name,
                    aircraft_type.category,
                    size=aircraft_type.size_m,
                    keypoints=aircraft_type.keypoints_body_m or None,
                )
        yield writer


def _iter_detections(
    detector: Detector, frames: Sequence[InputFrame], min_score: float
) -> Iterator[tuple[InputFrame, Boxes]]:
    yield from show_progress(detector.stream(frames, _IGNORE_SCORE_RATIO * min_score), "Adapting", len(frames), "frame")


def _split_frame_token(token: str) -> tuple[str, int]:
    sequence, _, number = token.rpartition("/")
    return sequence, int(number)


def _select_visible_boxes(sample: Sample, categories: Sequence[str]) -> Boxes:
    """Return the boxes to cut out. An occluded box would include its occluder."""
    boxes = sample.boxes or Boxes([], [])
    return boxes[(sample.visibility != 0) & np.array([name in categories for name in get_class_names(boxes)], bool)]


def _resize_and_crop(image: Image, camera: Camera) -> Image:
    """Scale `image` to cover the size of `camera`, preserving its aspect ratio, and crop the center."""
    scale = max(camera.width / image.shape[1], camera.height / image.shape[0])
    width, height = max(round(image.shape[1] * scale), camera.width), max(round(image.shape[0] * scale), camera.height)
    corner = (width - camera.width) // 2, (height - camera.height) // 2
    return crop_with_padding(resize_image(image, camera.resize(width, height)), *corner, camera.width, camera.height)
