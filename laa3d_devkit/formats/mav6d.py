"""MAV6D: one pose for each image, in the frame of a Vicon system. The constants are from its README and loaders."""

from __future__ import annotations

import re
from pathlib import Path, PureWindowsPath

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.box_columns import normalize_quaternions
from laa3d_devkit.formats.common.directories import find_child, list_files_by_stem, list_subdirectories
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.text_reader import read_lines
from laa3d_devkit.geometry import Transform
from laa3d_devkit.media.images import IMAGE_SUFFIXES
from laa3d_devkit.tables.arrow import dictionary_encode, make_dictionary_array, make_table
from laa3d_devkit.tables.parsing.frame_numbers import derive_frame_numbers, parse_integer
from laa3d_devkit.tables.storage.label_tables import Labels, concatenate_labels
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.files import read_text
from laa3d_devkit.utils.typing import IntArray

_CAMERA_T_VICON = (
    (0.6685859, -0.74342, 0.01787715, -0.38141428),
    (0.01558769, -0.01002444, -0.99982825, 1.60483689),
    (0.74347153, 0.66874974, 0.004886, 3.03557416),
)
_CAMERA = {"fx": 1979.4, "fy": 1979.1, "skew": 0.3984, "cx": 976.8189, "cy": 533.9717}
_IMAGE = {"image_width": 1920, "image_height": 1080}
_DISTORTION = (-0.2306, 0.1497, -0.00089582, -0.00086321, -0.05220861)
_SIZE_AND_CENTER_M = {
    "phantom4": ((0.34, 0.34, 0.23), (-0.01, 0.01, -0.055)),
    "mavic2": ((0.284, 0.333, 0.120), (-0.083, 0.005, -0.040)),
}
_POSE = ("x", "y", "z", "qx", "qy", "qz", "qw")
_LINE_COLUMNS = (*(f"camera_{name}" for name in ("t", *_POSE)), "t", *_POSE)
_SPLIT_NAME = re.compile(r"(trainval|train|val|valid|validation|test)\d*", re.IGNORECASE)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]{3,4}$")
_MIN_EPOCH_NS = 10**17  # a name or timestamp this large is a time since 1970


def read_labels(source: Path, image_size: ImageSize | None = None) -> Labels:
    """Read `phantom4`, `mavic2` or their parent directory. The camera is fixed, so `image_size` is unused."""
    drones = [
        directory
        for directory in (source, *list_subdirectories(source))
        if directory.name.casefold() in _SIZE_AND_CENTER_M
    ]
    parts = [part for drone in drones if (part := _read_drone(drone)) is not None]
    if not parts:
        raise LAA3DError(f"{source} holds no phantom4 or mavic2 with labels/<scene>/<sequence>/*.txt. Check the path.")
    return concatenate_labels(parts, source)


def _read_splits(root: Path, frame_keys: list[str]) -> dict[str, IntArray]:
    """Return the frame rows that each of `train.txt`, `val.txt`, `test.txt` and `split/*.txt` lists.

    A line is a scene's name, `<scene>/<sequence>`, or an image's path, of which the last three parts are used.
    `frame_keys` holds `<scene>/<sequence>/<stem>` for each frame.
    """
    paths = {
        stem.lower(): root / name
        for stem, name in list_files_by_stem(root, ".txt").items()
        if _SPLIT_NAME.fullmatch(stem)
    }
    if directory := find_child(root, "split", "splits"):
        paths |= {stem.lower(): directory / name for stem, name in list_files_by_stem(directory, ".txt").items()}
    if not paths:
        return {}
    rows_by_prefix: dict[str, list[int]] = {}
    for row, key in enumerate(frame_keys):
        for prefix in (key, key.rpartition("/")[0], key.partition("/")[0]):
            rows_by_prefix.setdefault(prefix, []).append(row)
    splits = {}
    for split, path in paths.items():
        rows: list[int] = []
        for line_number, line in enumerate(read_text(path).splitlines(), 1):
            if not (entry := line.strip()) or entry.startswith("#"):
                continue
            parts = PureWindowsPath(entry).parts[-3:]  # accepts both separators
            key = _FILE_SUFFIX.sub("", "/".join(parts))
            if key not in rows_by_prefix:
                raise LAA3DError(
                    f"{path}, line {line_number}: {entry!r} matches no scene, sequence or frame in {root}. "
                    "Restore its image or label, or remove the line."
                )
            rows += rows_by_prefix[key]
        if rows:
            splits[split] = np.unique(rows)
    return splits


def _read_drone(root: Path) -> Labels | None:
    label_directory = find_child(root, "labels", "label") or root / "labels"
    image_directory = find_child(root, "JPEGImages") or root / "JPEGImages"
    flights = sorted(
        {
            f"{s.name}/{f.name}"
            for top in (label_directory, image_directory)
            for s in list_subdirectories(top)
            for f in list_subdirectories(s)
        }
    )
    frames = []  # flight, stem, label file, image
    for index, flight in enumerate(flights):
        files = list_files_by_stem(label_directory / flight, ".txt")
        images = list_files_by_stem(image_directory / flight, *IMAGE_SUFFIXES)
        frames += [
            (
                index,
                stem,
                stem in files and f"{flight}/{files[stem]}",
                f"{image_directory.name}/{flight}/{images.get(stem, f'{stem}.jpg')}",
            )
            for stem in sorted({*files, *images})
        ]
    has_file = np.flatnonzero([bool(frame[2]) for frame in frames])
    if not len(has_file):
        return None
    sequence, stems, label_files, paths = zip(*frames, strict=True)
    lines = read_lines(label_directory, list(filter(None, label_files)))
    lines.check_columns(_LINE_COLUMNS)
    if (row := find_first_true(lines.file[1:] == lines.file[:-1])) is not None:
        lines.raise_row_error(row + 1, "a file holds the pose of one drone, on one line. Remove the other lines")

    drone = root.name.casefold()
    count = len(frames)
    values = lines.parse_numbers(_POSE, len(_LINE_COLUMNS) - len(_POSE))
    (size, center_body), camera_T_vicon = _SIZE_AND_CENTER_M[drone], Transform.from_matrix(_CAMERA_T_VICON)
    rotation = normalize_quaternions(values[:, [6, 3, 4, 5]], lines.format_location, "qw, qx, qy, qz")
    camera_T_body = camera_T_vicon @ Transform(rotation, values[:, :3])
    names, (codes, distinct) = [f"{drone}/{flight}" for flight in flights], dictionary_encode(pa.array(stems))
    stem_numbers = np.array([parse_integer(stem) for stem in stems])
    is_timestamp = stem_numbers >= _MIN_EPOCH_NS  # such frames are numbered by their position
    flight_indices = np.array(sequence)
    number = np.where(
        is_timestamp,
        np.arange(count) - flight_indices.searchsorted(flight_indices),
        derive_frame_numbers(flight_indices, codes, distinct),
    )
    timestamp_s = np.where(is_timestamp, stem_numbers / 1e9, np.nan)
    # The camera's time, unless it is a placeholder; then the drone's. A name in nanoseconds takes precedence.
    camera_ns, drone_ns = (lines.parse_numbers([name], _LINE_COLUMNS.index(name))[:, 0] for name in ("camera_t", "t"))
    line_ns = np.where(camera_ns >= _MIN_EPOCH_NS, camera_ns, drone_ns)
    uses_line = (line_ns >= _MIN_EPOCH_NS) & ~is_timestamp[has_file[lines.file]]
    timestamp_s[has_file[lines.file][uses_line]] = line_ns[uses_line] / 1e9
    zero_codes = np.zeros(len(lines), np.int64)
    return Labels(
        frame=make_table(
            sequence=make_dictionary_array(flight_indices, names),
            number=number,
            source_id=list(stems),
            timestamp=timestamp_s,
            image=list(paths),
            labelled=np.isin(np.arange(count), has_file[lines.file]),  # the drone is in every image
            **{name: np.full(count, value) for name, value in (_CAMERA | _IMAGE).items()},
            distortion=np.tile(_DISTORTION, (count, 1)),
            world_T_camera=np.tile(camera_T_vicon.inverse().vector, (count, 1)),
        ),
        annotation=make_table(
            frame=has_file[lines.file],
            **{
                name: make_dictionary_array(zero_codes, [text])
                for name, text in (("category", "MAV"), ("aircraft_type", drone), ("track_id", "0"))
            },
            center=camera_T_body.apply(center_body),
            size=np.tile(size, (len(lines), 1)),
            rotation=camera_T_body.rotation,
        ),
        sequence=make_table(name=names, domain=["real"] * len(names)),
        aircraft_type=make_table(name=[drone], category=["MAV"], size=np.array([size])),
        splits=_read_splits(root, [f"{flights[index]}/{stem}" for index, stem in zip(sequence, stems, strict=True)]),
        image_root=root,
        locate_row=lambda table, row: lines.format_location(row) if table == "annotation" else str(root / paths[row]),
    )
