"""The frames and boxes of an export, and the operations that all format writers share."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.export.image_files import ImageWriter
from laa3d_devkit.formats.export.serialization import concat_strings, format_zero_padded
from laa3d_devkit.formats.export.split_roles import assign_roles
from laa3d_devkit.formats.export.staging import stage_export
from laa3d_devkit.geometry import Boxes, Camera
from laa3d_devkit.tables.arrow import Arrow, take_rows
from laa3d_devkit.tables.linked_exports import register_export
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from laa3d_devkit.tables.storage.manifest import verify_table_checksums
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import concatenate_ranges, mark_run_starts
from laa3d_devkit.utils.text import format_count, format_suggestion, show_progress
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray, IntArray

Rows = IntArray | slice

IMAGE_MODES = ("link", "copy", "none")
STANDARD_SPLITS = ("train", "val", "test")
"""The split names that loaders expect, in this letter case."""

_FRAMES_PER_BLOCK = 1024


def run_export(
    module: ModuleType,
    selection: Selection,
    destination: Path,
    images: str,
    force: bool,
    *,
    protected_paths: Sequence[Path],
    marks_ignored: bool,
    file_suffixes: Sequence[str],
    **options: Any,
) -> list[str]:
    """Export `selection` with the format's `module` and return the warnings. `protected_paths` are never replaced."""
    if images not in IMAGE_MODES:
        raise LAA3DError(f"images is {images!r}, but must be one of {', '.join(IMAGE_MODES)}.")
    store = selection.store
    # Corruption would be undetectable in the export.
    verify_table_checksums(store.root, store.manifest, store.mapped_buffers)
    export = ExportContext(selection, destination, images, marks_ignored=marks_ignored)
    if destination.suffix.lower() in file_suffixes:
        module.write_file(export, force=force)
        if images == "link" and store.has_column("frame", "image"):
            register_export(destination, [store.image_root])
    else:
        with stage_export(destination, store, protected_paths, force=force) as export.directory:
            module.write_export(export, **options)
        register_export(destination, export.placer.linked_directories)
    export.warn_count(len(export.frames_without_image), f"Found no image for {{}} under {store.image_root}.", "frame")
    export.warn_count(
        len(export.placer.converted_sources),
        "Wrote {} as converted copies, since loaders would decode the originals differently from the dataset.",
        "image",
    )
    return export.notes


def make_safe_file_names(names: Sequence[str]) -> list[str]:
    """Convert `names` to distinct, portable file names without path separators."""
    name_by_key: dict[str, str] = {}
    for name in names:
        safe_name = re.sub(r"[^\w.+-]|^\.|\.$", "_", name).encode()[:200].decode(errors="ignore") or "_"
        if safe_name.casefold() in name_by_key:
            safe_name += f"~{len(name_by_key)}"
        name_by_key[safe_name.casefold()] = safe_name
    return list(name_by_key.values())


def get_sequence_directory_names(store: Store) -> Arrow:
    """Return the file name under which exports write each sequence of `store`."""
    order = np.argsort(get_export_ids(store, "sequence"))  # an appended name never displaces an older one
    names = pa.array(make_safe_file_names(store.get_column("sequence", "name")[order].tolist()), pa.string())
    return take_rows(names, np.argsort(order))


def get_split_indices(splits: Mapping[str, IntArray], frames: IntArray) -> dict[str, IntArray]:
    """Map each split's file name to its indices into `frames`. Frames without a split go to `all` or `unsplit`."""
    member_masks = [np.isin(frames, rows) for rows in splits.values()]
    unsplit_mask = ~np.logical_or.reduce([np.zeros(len(frames), bool), *member_masks])
    normalized_names = [name.lower() if name.lower() in STANDARD_SPLITS else name for name in splits]
    safe_names = make_safe_file_names([*normalized_names, "unsplit" if splits else "all"])
    return {
        name: np.flatnonzero(mask)
        for name, mask in zip(safe_names, [*member_masks, unsplit_mask], strict=True)
        if mask.any()
    }


class ExportContext:
    """The labeled frames of a selection and their boxes. Methods take indices into `frames` or `boxes`."""

    def __init__(self, selection: Selection, destination: Path, images: str, *, marks_ignored: bool) -> None:
        self.selection, self.store, self.images = selection, selection.store, images
        self.destination = destination
        self.directory = destination
        """The staging directory, whose content is moved to `destination` on success."""
        self.notes: list[str] = []
        self.placer = ImageWriter(copy=images == "copy")
        self.frames_without_image: set[int] = set()
        selected = selection.get_row_indices("frame")
        self.frames: IntArray = selected[self.store.get_column("frame", "labelled")[selected]]
        if not len(self.frames):
            raise LAA3DError(f"There is nothing to export: {self.store.root} has no labelled frame in this selection.")
        self.warn_count(len(selected) - len(self.frames), "Skipped {} without labels.", "frame")

        offsets = self.store.get_child_offsets("annotation", "frame")
        boxes = concatenate_ranges(offsets[self.frames], offsets[self.frames + 1])
        frame_indices = np.repeat(np.arange(len(self.frames)), np.diff(offsets)[self.frames])
        ignored = ~selection.annotation_mask[boxes]
        treatment = (
            "are marked as ignored" if marks_ignored else "are omitted, so training will treat them as background"
        )
        self.warn_count(ignored.sum(), f"The selection ignores {{}}, which {treatment}.")
        keep_mask = slice(None) if marks_ignored or not ignored.any() else ~ignored
        self.boxes: IntArray = boxes[keep_mask]
        self.box_frame_indices: IntArray = frame_indices[keep_mask]
        """Index into `frames` of each box."""
        self.ignored: BoolArray = ignored[keep_mask]

    def create_subset(self, frames: IntArray, subdirectory: str = "") -> ExportContext:
        """Return an export of the ascending indices `frames` into `subdirectory`. Its notices are discarded."""
        subset, (rows, edges) = copy.copy(self), self.get_box_indices(frames)
        for name in vars(self):
            if isinstance(getattr(ExportContext, name, None), cached_property):
                delattr(subset, name)
        subset.frames, subset.boxes, subset.ignored = self.frames[frames], self.boxes[rows], self.ignored[rows]
        subset.box_frame_indices, subset.notes = np.repeat(np.arange(len(frames)), np.diff(edges)), []
        subset.directory, subset.destination = self.directory / subdirectory, self.destination / subdirectory
        return subset

    def assign_split_roles(self, stated_roles: Mapping[str, str]) -> dict[str, str]:
        """Return the key of `splits` for each filled role. `stated_roles` maps roles to the dataset's split names."""
        names = {}
        for role, name in stated_roles.items():
            candidates = (name, *make_safe_file_names([name]), name.lower())
            names[role] = next((candidate for candidate in candidates if candidate in self.splits), "")
            if not names[role]:
                hint = format_suggestion(name, list(self.splits))
                raise LAA3DError(f"--{role}-split ({role}_split=) is {name!r}, which is not an exported split. {hint}")
        return assign_roles(list(self.splits), names)

    def warn_count(self, count: Any, message: str, noun: str = "box") -> None:
        """Add the warning `message` unless `count` is 0. `{}` is replaced by `count` and `noun`."""
        if count:
            self.notes.append(message.replace("{}", format_count(int(count), noun, "boxes" if noun == "box" else None)))

    def report_unknown_rotations(self) -> None:
        """Warn about boxes without a rotation, for formats that require one."""
        unknown_count = np.isnan(self.store.get_column("annotation", "rotation")[self.boxes, 0]).sum()
        self.warn_count(unknown_count, "The rotation of {} is unknown. They are written as level and flying away.")

    def report_distortion(self) -> None:
        """Warn about frames with lens distortion, for formats that have only pinhole cameras."""
        if self.store.has_column("frame", "distortion"):
            distorted_count = np.nan_to_num(self.get_frame_column("distortion")).any(axis=1).sum()
            self.warn_count(
                distorted_count, "The format has no lens distortion, which {} have. It is in the sidecar.", "frame"
            )

    def split_by_sequence(self, frames: IntArray) -> list[IntArray]:
        """Split the ascending indices `frames` at sequence boundaries."""
        return [part for block, edges in self.make_sequence_blocks(frames) for part in np.split(block, edges[1:-1])]

    def make_sequence_blocks(self, frames: IntArray) -> list[tuple[IntArray, IntArray]]:
        """Group the ascending `frames` into blocks of complete sequences, each with its (S + 1,) sequence offsets."""
        starts = np.flatnonzero(mark_run_starts(self.store.get_column("frame", "sequence")[self.frames[frames]]))
        edges = np.append(starts, len(frames))
        block_starts = np.flatnonzero(mark_run_starts(starts // _FRAMES_PER_BLOCK))
        return [
            (frames[edges[first] : edges[stop]], edges[first : stop + 1] - edges[first])
            for first, stop in pairwise([*block_starts.tolist(), len(starts)])
        ]

    def get_box_indices(self, frames: IntArray) -> tuple[IntArray, IntArray]:
        """Return the box indices of `frames`, and (len(frames) + 1,) offsets of each frame into them."""
        starts, stops = self.box_offsets[frames], self.box_offsets[frames + 1]
        return concatenate_ranges(starts, stops), np.append(0, np.cumsum(stops - starts))

    def get_frame_column(self, field: str) -> AnyArray:
        """Return the numeric column `field` for the exported frames."""
        return np.asarray(self.store.get_column("frame", field)[self.frames])

    def get_box_column(self, field: str, rows: Rows = slice(None)) -> AnyArray:
        """Return the numeric column `field` for the boxes `rows`."""
        return np.asarray(self.store.get_column("annotation", field)[self.boxes[rows]])

    def get_names(self, table: str, rows: Rows = slice(None)) -> Arrow:
        """Return the category, aircraft_type or instance (track id) name of the boxes `rows`, as `table` selects."""
        return take_rows(
            self.store.get_arrow_column(table, "track_id" if table == "instance" else "name"),
            self.get_box_column(table, rows),
        )

    @cached_property
    def box_offsets(self) -> IntArray:
        """(frames + 1,) offsets of each frame into `boxes`."""
        return self.box_frame_indices.searchsorted(np.arange(len(self.frames) + 1))

    @cached_property
    def cameras(self) -> Camera:
        """Each frame's camera."""
        return self.store.get_cameras(self.frames, "This export")

    @cached_property
    def image_sizes(self) -> IntArray:
        """(frames, 2) width and height of each frame's image."""
        return self.store.get_image_sizes(self.frames, "This export")

    def get_boxes(self, rows: Rows = slice(None)) -> Boxes:
        """Return the 3D boxes `rows`. An unknown rotation is replaced by the level one."""
        boxes = Boxes.unchecked(**{name: self.get_box_column(name, rows) for name in ("center", "size", "rotation")})
        return Boxes.unchecked(center=boxes.center, size=boxes.size, rotation=boxes.drawn_rotation)

    def get_box_cameras(self, rows: Rows) -> Camera:
        """Return the camera of each box in `rows`."""
        return self.cameras.take(self.box_frame_indices[rows])

    def get_box2d(self, rows: Rows = slice(None)) -> FloatArray:
        """Return the annotated or else the projected 2D boxes (N, 4) of `rows`; NaN outside the image."""
        bounds = self.get_box_column("box2d", rows)
        is_unlabeled = np.isnan(bounds[:, :1])
        return (
            np.where(is_unlabeled, self.get_boxes(rows).box2d(self.get_box_cameras(rows)), bounds)
            if is_unlabeled.any()
            else bounds
        )

    @cached_property
    def splits(self) -> dict[str, IntArray]:
        """Frame indices by split file name, for the selected splits or else for all."""
        requested_names = re.split(r"[+&]", self.selection.split or "")
        names = [name for name in self.store.splits if name in requested_names] or list(self.store.splits)
        return get_split_indices({name: self.store.splits[name] for name in names}, self.frames)

    @cached_property
    def sequence_directory_names(self) -> Arrow:
        """A file name for each sequence of the dataset."""
        return get_sequence_directory_names(self.store)

    @cached_property
    def image_suffixes(self) -> Arrow:
        """The suffix of each frame's image, such as `.jpg`."""
        return get_image_suffixes(self.store, self.frames)

    def export_images(self, targets: Arrow, rows: Rows = slice(None), *, guard_jpeg: bool = False) -> None:
        """Link or copy the images of the frames `rows` to `targets`; see `ImageWriter.write_image`."""
        if self.images == "none":
            return
        frames, prefix = self.frames[rows], os.path.join(self.directory, "")
        entries = zip(
            frames.tolist(), self.store.get_python_values("frame", "image", frames), targets.to_pylist(), strict=True
        )
        for frame, image, name in show_progress(entries, "Images", len(frames), "image"):
            source, target = f"{self.store.image_root}/{image}", os.path.normpath(os.path.join(self.directory, name))
            if not target.startswith(prefix):
                raise LAA3DError(f"The image name {name!r} leads out of {self.destination}. Rename its frame.")
            if image is None or not os.path.isfile(source):
                self.frames_without_image.add(frame)
            elif not os.path.lexists(target):  # writing to an existing link would overwrite the source
                final_path = os.path.join(self.destination, target.removeprefix(prefix))
                decode_image = Sample(self.selection, frame).read_image
                self.placer.write_image(source, target, final_path, decode_image, guard_jpeg=guard_jpeg)

    def write_files(self, directory: str, names: Iterable[str], contents: Iterable[bytes | memoryview]) -> None:
        """Write `contents` to new files `names` in the export's subdirectory `directory`."""
        os.makedirs(prefix := os.path.join(self.directory, directory, ""), exist_ok=True)
        for name, content in zip(names, contents, strict=True):
            file = os.open(prefix + name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666)
            try:
                while (written := os.write(file, content)) < len(content):
                    content = content[written:]
            finally:
                os.close(file)

    def write_text(self, path: str, lines: Iterable[object]) -> None:
        """Write `lines` to `path`, which is relative to the export."""
        directory, name = os.path.split(path)
        self.write_files(directory, [name], ["".join(f"{line}\n" for line in lines).encode()])


def make_image_paths(export: ExportContext, directory: str = "images") -> Arrow:
    """Return `<directory>/<sequence>/<number>.<suffix>` for each frame, for formats without a naming rule."""
    sequences = take_rows(export.sequence_directory_names, export.get_frame_column("sequence"))
    return concat_strings(
        f"{directory}/", sequences, "/", format_zero_padded(export.get_frame_column("number"), 6), export.image_suffixes
    )


def get_image_suffixes(store: Store, frames: IntArray) -> Arrow:
    """Return the image suffix of each row in `frames`; `.jpg` if it has none."""
    matches = pc.extract_regex(
        take_rows(store.get_arrow_column("frame", "image"), frames), r"(?P<suffix>\.[A-Za-z0-9]{1,5})$"
    )
    return pc.fill_null(pc.struct_field(matches, "suffix"), ".jpg")
