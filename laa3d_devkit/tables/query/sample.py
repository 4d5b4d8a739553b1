"""`Sample`: one frame's image, camera and boxes, for training and inference loops."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from laa3d_devkit.errors import MissingFieldError
from laa3d_devkit.geometry import Boxes, Boxes2D, Camera, Transform
from laa3d_devkit.media import Image, read_image
from laa3d_devkit.media.intensity import REFERENCE_FRAME_COUNT
from laa3d_devkit.media.video_reader import select_evenly_spaced
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.utils.typing import FloatArray


def get_frame_boxes(selection: Selection, frame_index: int, token: str, *, ignored: bool = False) -> Boxes | None:
    """Return the selected (or `ignored`) boxes of `frame_index`, whose token is `token`; None if it is unlabeled."""
    store = selection.store
    rows = store.get_child_slice("annotation", "frame", frame_index)
    if rows.start == rows.stop and not store.get_column("frame", "labelled")[frame_index]:
        return None
    if not (selection.has_annotation_filter or ignored):
        return store.get_labeled_boxes(rows, [f"{token}@{index}" for index in range(rows.stop - rows.start)])
    indices = np.flatnonzero(selection.annotation_mask[rows] != ignored)
    return store.get_labeled_boxes(rows.start + indices, [f"{token}@{index}" for index in indices.tolist()])


class Sample:
    """One frame. Attributes are loaded lazily, so iterating over labels reads no image."""

    def __init__(self, selection: Selection, row: int) -> None:
        self._selection, self._store, self.row = selection, selection.store, row

    def __repr__(self) -> str:
        return f"Sample({self.token!r})"

    def _get_field(self, field: str) -> float:
        return self._store.get_column("frame", field).item(self.row)

    @cached_property
    def sequence(self) -> str:
        """The name of the frame's sequence."""
        return str(self._store.get_arrow_column("sequence", "name")[self._get_field("sequence")].as_py())

    @property
    def number(self) -> int:
        """The frame's number."""
        return int(self._get_field("number"))

    @property
    def token(self) -> str:
        """The frame's token."""
        return f"{self.sequence}/{self.number}"

    @property
    def timestamp(self) -> float | None:
        """The capture time in seconds, or None if it is unknown."""
        seconds = self._get_field("timestamp")
        return seconds if seconds == seconds else None

    @property
    def labelled(self) -> bool:
        """Whether the frame was annotated. An annotated frame may have no boxes."""
        return bool(self._get_field("labelled"))

    @property
    def path(self) -> str | None:
        """The full path of the image."""
        return self._store.get_image_path(self.row)

    @cached_property
    def image(self) -> Image:
        """The RGB image, (height, width, 3)."""
        return self.read_image()

    @property
    def exif_applied(self) -> bool:
        """Whether the camera and labels refer to the image with its EXIF orientation applied."""
        return self._store.has_column("frame", "exif_applied") and bool(
            self._store.get_arrow_column("frame", "exif_applied")[self.row].as_py()
        )

    def read_image(self, *, shrink: int = 1) -> Image:
        """Read `image` without caching it. A `shrink` of 2, 4 or 8 divides its width and height."""
        if self.path is None:
            raise MissingFieldError(f"The frame {self.token} has no image. Import the dataset with its images.")
        return read_image(
            self.path, shrink=shrink, apply_exif=self.exif_applied, get_reference_paths=self._get_reference_paths
        )

    def _get_reference_paths(self) -> list[str]:
        """Return evenly spaced image paths of the sequence, regardless of the selection."""
        rows = self._store.get_child_slice("frame", "sequence", int(self._get_field("sequence")))
        indices = select_evenly_spaced(rows.stop - rows.start, REFERENCE_FRAME_COUNT)
        return [path for index in indices if (path := self._store.get_image_path(rows.start + index))]

    @cached_property
    def camera(self) -> Camera | None:
        """The camera, or None if the intrinsics or the image size are unknown."""
        K = self._store.get_intrinsic_matrix(self.row)
        width = self._get_field("image_width")
        height = self._get_field("image_height")
        if K is None or width < 0:
            return None
        (fx, skew, cx), (_, fy, cy), _ = K.tolist()
        distortion = self._store.get_column("frame", "distortion")[self.row]
        return Camera(fx, fy, cx, cy, width, height, None if np.isnan(distortion[0]) else distortion, skew)

    @cached_property
    def world_T_camera(self) -> Transform | None:
        """The camera's pose."""
        pose: FloatArray = self._store.get_column("frame", "world_T_camera")[self.row]
        return None if np.isnan(pose[0]) else Transform.from_vector(pose)

    @cached_property
    def boxes(self) -> Boxes | None:
        """The ground-truth boxes in camera coordinates. None, rather than empty, if the frame is unlabeled."""
        return get_frame_boxes(self._selection, self.row, self.token)

    @cached_property
    def ignored(self) -> Boxes | None:
        """The ignored annotations, which are neither targets nor background."""
        return get_frame_boxes(self._selection, self.row, self.token, ignored=True)

    @cached_property
    def boxes2d(self) -> Boxes2D | None:
        """The 2D box of each annotation: the labeled one, else the projection. None if the frame is unlabeled."""
        return self._get_boxes2d(ignored=False)

    @cached_property
    def ignored2d(self) -> Boxes2D | None:
        """The 2D boxes of the ignored annotations."""
        return self._get_boxes2d(ignored=True)

    def _get_boxes2d(self, *, ignored: bool) -> Boxes2D | None:
        if not self.labelled:
            return None
        rows = self._store.get_child_slice("annotation", "frame", self.row)
        indices = np.flatnonzero(self._selection.annotation_mask[rows] != ignored)
        return self._store.get_labeled_boxes2d(rows.start + indices, [f"{self.token}@{index}" for index in indices])

    @property
    def is_2d(self) -> bool:
        """Whether the dataset has only 2D boxes. `boxes` then raises `MissingFieldError`; use `boxes2d`."""
        return self._store.is_2d

    @property
    def image_size(self) -> tuple[int, int] | None:
        """The image's (width, height) in pixels, or None if it is unknown."""
        width, height = int(self._get_field("image_width")), int(self._get_field("image_height"))
        return (width, height) if width > 0 else None

    @property
    def visibility(self) -> FloatArray:
        """(N,) the unoccluded fraction of each of `boxes`, or NaN. Evaluation ignores a box with 0."""
        rows = self._store.get_child_slice("annotation", "frame", self.row)
        return np.asarray(
            self._store.get_column("annotation", "visibility")[rows][self._selection.annotation_mask[rows]]
        )
