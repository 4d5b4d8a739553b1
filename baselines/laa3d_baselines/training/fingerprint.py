"""Fingerprint training data independently of its location, to detect changes on resume."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from laa3d_baselines.training.splits import get_spaced_indices
from laa3d_devkit import LAA3D

SAMPLED_IMAGE_COUNT = 9

_HASHED_FIELDS = {"annotation": ("category", "center", "size", "rotation"), "frame": ("fx", "fy", "cx", "cy")}


def compute_fingerprint(frames: LAA3D) -> dict[str, Any]:
    """Return the counts of `frames`, a digest of all boxes and intrinsics, and digests of a few sampled images."""
    fields = _HASHED_FIELDS | ({"annotation": ("frame", "category", "box2d")} if frames.is_2d else {})
    values = (getattr(frames, name).to_numpy(field) for name in fields for field in fields[name])
    paths = [
        frames.get_sample(frame_index).path
        for frame_index in get_spaced_indices(len(frames.frame), SAMPLED_IMAGE_COUNT)
    ]
    return {
        "frames": len(frames.frame),
        "boxes": len(frames.annotation),
        "labels_sha256": hash_chunks(column.tobytes() for column in values),
        "images_sha256": [hash_image_file(str(path)) for path in paths],
    }


def hash_image_file(path: str) -> str:
    """Return the SHA-256 of the file at `path`, or "" if it is unreadable, which the data loader reports later."""
    try:
        return hash_chunks([Path(path).read_bytes()])
    except OSError:
        return ""


def hash_chunks(chunks: Iterable[bytes]) -> str:
    """Return the hexadecimal SHA-256 of the concatenated `chunks`."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def describe_differences(previous: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe the entries of `current` that differ from `previous`.

    Images count as different only if most of the sampled ones do, so that a corrupt image can be replaced.
    """
    descriptions = []
    for name, value in current.items():
        if name == "images_sha256" and name in previous:
            differs = sum(image_hash not in previous[name] for image_hash in value) > max(len(value) / 2, 1)
        else:
            differs = previous.get(name) != value
        if differs:
            base_name = name.removesuffix("_sha256")
            descriptions.append(
                f"{name} = {previous.get(name)} (now {value})" if base_name == name else f"other {base_name}"
            )
    return descriptions
