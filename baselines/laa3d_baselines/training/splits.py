"""The frames and classes that a recipe takes from a dataset."""

from __future__ import annotations

import numpy as np

from laa3d_baselines.config.sections import DataSettings
from laa3d_baselines.data.frames import Frame
from laa3d_devkit import LAA3D
from laa3d_devkit.analysis.source_groups import group_sequences_by_source
from laa3d_devkit.errors import LAA3DError, notice
from laa3d_devkit.eval import Protocol, load_protocol, starter_protocol
from laa3d_devkit.utils.text import counted, listed
from laa3d_devkit.utils.typing import IntArray


def pick_protocol(ds: LAA3D, name: str) -> Protocol:
    """The protocol of this name or file. `auto` is laa3d for its classes, and else a starter for the dataset's."""
    if name != "auto":
        return load_protocol(name)
    known = {category.casefold() for category in load_protocol().classes}
    return load_protocol() if known >= {category.casefold() for category in ds.categories} else starter_protocol(ds)


def class_ranges_m(ds: LAA3D, protocol: Protocol) -> dict[str, float]:
    """The range of each class that both the dataset and the protocol have, spelled as in the dataset."""
    spelled = {category.casefold(): category for category in ds.categories}
    shared = [name for name in protocol.classes if name.casefold() in spelled]
    if not shared:
        raise LAA3DError(
            f"The protocol {protocol.name} has none of the dataset's classes ({listed(ds.categories)}). Set "
            "data.protocol to auto, or to a file that `laa3d protocol ROOT` began."
        )
    return {spelled[name.casefold()]: float(protocol.classes[name].max_range_m) for name in shared}


def has_split(ds: LAA3D, name: str) -> bool:
    """In any letter case, as `select` takes it."""
    return name.casefold() in map(str.casefold, ds.splits)


def training_frames(ds: LAA3D, settings: DataSettings) -> LAA3D:
    """The labelled frames of the training split; of a dataset without splits, all of them."""
    if ds.splits and not (has_split(ds, settings.train_split) or settings.train_split.casefold() == "all"):
        raise LAA3DError(
            f"The dataset has no split {settings.train_split!r}. Set data.train_split to one of: {listed(ds.splits)}."
        )
    frames = _labelled(ds.select(split=settings.train_split) if ds.splits else ds, "training")
    if not len(frames.annotation):
        raise LAA3DError("The training frames hold no boxes. Label some, or set data.train_split to another split.")
    return frames


def validation_frames(ds: LAA3D, settings: DataSettings) -> LAA3D | None:
    """The labelled frames to validate on, if there are any."""
    if not has_split(ds, settings.val_split):
        notice(f"The dataset has no split {settings.val_split!r}, so the run is not validated (data.val_split).")
        return None
    require_held_out(ds, settings, settings.val_split, "set data.val_split to another split or to none")
    independent = exclude_training_sources(ds.select(split=settings.val_split), ds.select(split=settings.train_split))
    frames = _labelled(independent, "validation")
    if 0 < settings.val_frames < len(frames.frame):
        positions = spaced(len(frames.frame), settings.val_frames)
        return frames.select(frame=[frames.get_sample(position).token for position in positions])
    return frames


def require_held_out(ds: LAA3D, settings: DataSettings, split: str, remedy: str) -> None:
    """Raise if `split` shares labelled frames with a training or validation split of another name.

    `remedy` completes the error message with the option that chooses `split`.
    """
    if not ds.splits:
        return
    rows = ds.select(split=split, labelled=True).selection.rows("frame")
    for setting, name in (("data.train_split", settings.train_split), ("data.val_split", settings.val_split)):
        if name.casefold() == split.casefold() or not (has_split(ds, name) or name.casefold() == "all"):
            continue
        if shared_count := np.count_nonzero(ds.select(split=name).selection.frame_mask[rows]):
            raise LAA3DError(
                f"The split {split!r} shares {counted(int(shared_count), 'frame')} with {setting}={name}, so its "
                f"scores would be too high. Change {setting}, or {remedy}."
            )


def exclude_training_sources(validation: LAA3D, training: LAA3D) -> LAA3D:
    """Return `validation` without the sequences that share a source video or an image file with `training`.

    Both are selections of one dataset. A sequence that is itself in both was put there explicitly, and is kept.
    """
    store = validation.selection.store
    groups, (own, trained) = group_sequences_by_source(store), map(_get_sequence_rows, (validation, training))
    leaking = np.setdiff1d(own[np.isin(groups[own], groups[trained])], trained)
    if not len(leaking):
        return validation
    names = listed(store.items("sequence", "name", leaking), 4)
    if len(leaking) == len(own):
        raise LAA3DError(
            f"Every validation sequence ({names}) shares a source video or an image file with the training split. "
            "Make new splits with `laa3d split --force`."
        )
    notice(f"Validation excludes {names}, which share a source video or an image file with the training split.")
    return validation.select(sequence=store.items("sequence", "name", np.setdiff1d(own, leaking)))


def _get_sequence_rows(frames: LAA3D) -> IntArray:
    return np.unique(frames.selection.store.values("frame", "sequence")[frames.selection.rows("frame")])


def spaced(count: int, most: int) -> list[int]:
    """Up to `most` of `range(count)`, evenly spaced from the first on."""
    return [k * count // min(count, most) for k in range(min(count, most))]


def is_simulated(frames: LAA3D) -> bool:
    """Whether every sequence is."""
    return set(frames.sequence.to_arrow()["domain"].to_pylist()) == {"sim"}


def _labelled(frames: LAA3D, purpose: str) -> LAA3D:
    """Frames that cannot be used are met here, and not hours into a run."""
    labelled = frames.select(labelled=True)
    if not len(labelled.frame):
        raise LAA3DError(f"There is no labelled {purpose} frame. Label some, or name another split.")
    if skipped := len(frames.frame) - len(labelled.frame):
        notice(f"{counted(skipped, f'unlabelled {purpose} frame')} skipped.")
    for lacking in (labelled.select(image=None), labelled.select(fx=None), labelled.select(image_width=None)):
        if len(lacking.frame):
            Frame.of(lacking.get_sample(0))
    return labelled
