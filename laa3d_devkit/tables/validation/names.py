"""Detect names that differ only in letter case, whitespace or Unicode form, which would split one entity in two."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import (
    Arrow,
    dictionary_encode,
    make_string_array,
    remap_codes,
    replace_columns,
    take_rows,
    to_numpy,
)
from laa3d_devkit.tables.storage.label_tables import Labels, format_row_location
from laa3d_devkit.utils.typing import IntArray

SKIP_CHECKS_OPTION = "--no-check-labels (check_labels=False)"

_VOCABULARIES = (
    (("aircraft_type", "category"), ("annotation", "category")),
    (("aircraft_type", "name"), ("annotation", "aircraft_type")),
    *((("sequence", field),) for field in ("domain", "background", "weather", "time_of_day")),
)
"""Each entry lists the (table, field) pairs that share one set of names."""


def normalize_name(name: str) -> str:
    """Return the comparison key of `name`: NFC, casefolded, and with normalized whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\u200b", "").replace("\ufeff", "").casefold().split())


def _get_column(labels: Labels, table: str, field: str) -> Arrow:
    rows = getattr(labels, table)
    return rows[field] if rows is not None and field in rows.schema.names else pa.nulls(len(rows or ()), pa.string())


def _list_names(labels: Labels, columns: Iterable[tuple[str, str]]) -> list[str]:
    """Return the names in `columns`, in each column the most frequent first."""
    ordered_names = []
    for table, field in columns:
        codes, names = dictionary_encode(_get_column(labels, table, field))
        ordered_names += [names[code] for code in np.argsort(-np.bincount(codes + 1)[1:], kind="stable")]
    return ordered_names


def choose_canonical_names(names: Iterable[str], existing: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to itself if it is in `existing`, and otherwise to its first variant, stripped."""
    existing_names = {name: name for name in existing}
    canonical_names = {normalize_name(name): name for name in reversed(existing_names)}
    return {
        name: existing_names.get(name) or canonical_names.setdefault(normalize_name(name), name.strip())
        for name in names
    }


def unify_names(labels: Labels, existing: Sequence[Labels] = ()) -> Labels:
    """Return `labels` with one variant of each class, aircraft type, split and attribute, preferring `existing`."""
    for columns in _VOCABULARIES:
        is_category = columns[0][1] == "category"
        names = [*((labels.categories or ()) if is_category else ()), *_list_names(labels, columns)]
        existing_names = (part.categories or () if is_category else _list_names(part, columns[:1]) for part in existing)
        canonical_names = choose_canonical_names(names, (name for part_names in existing_names for name in part_names))
        if all(name == canonical_name for name, canonical_name in canonical_names.items()):
            continue
        if is_category and labels.categories is not None:
            labels = replace(labels, categories=[canonical_names[name] for name in labels.categories])
        if columns[0][1] == "name":
            labels = replace(
                labels, mesh_files={canonical_names[name]: path for name, path in labels.mesh_files.items()}
            )
        for table, field in columns:
            codes, names = dictionary_encode(_get_column(labels, table, field))
            if names:
                column = take_rows(make_string_array([canonical_names[name] for name in names]), codes)
                labels = replace(labels, **{table: replace_columns(getattr(labels, table), **{field: column})})
    splits: dict[str, IntArray] = {}
    canonical_names = choose_canonical_names(
        map(str, labels.splits), (name for part in existing for name in part.splits)
    )
    for name, rows in labels.splits.items():
        canonical_name = canonical_names[str(name)]
        splits[canonical_name] = np.append(splits.get(canonical_name, np.arange(0)), rows).astype(np.int64)
    return replace(labels, splits=splits)


def find_name_variant(names: Iterable[str], existing: Iterable[str]) -> tuple[str, str] | None:
    """Return the first of `names` that is not in `existing` but is a variant of an earlier name, and that name."""
    existing_names = dict.fromkeys(existing)
    canonical_names = {normalize_name(name): name for name in existing_names}
    for name in names:
        if name not in existing_names and (other := canonical_names.setdefault(normalize_name(name), name)) != name:
            return name, other
    return None


def describe_name_variant(description: str, name: str, other: str) -> str:
    """Return the error message for `name`, a variant of `other`. `description` says what is named."""
    return (
        f"the {description} {name!r} differs from {other!r} only in letter case, whitespace or Unicode form. "
        "Use identical names if they are the same, or else rename one"
    )


def require_unambiguous_names(labels: Labels, existing: Sequence[Labels] = ()) -> None:
    """Raise `LAA3DError` if `labels` add a second spelling of a sequence, a track id or a declared aircraft type.

    Unlike `unify_names`, this does not join them: two spellings may also be two flights, aircraft or models.
    """
    columns = (("frame", "sequence"), ("sequence", "name"))
    existing_names = [name for part in existing for name in _list_names(part, columns[1:])]
    if (pair := find_name_variant(_list_names(labels, columns), existing_names)) is not None:
        codes, names = dictionary_encode(labels.frame["sequence"])
        row = int(np.argmax(codes == names.index(pair[0]))) if pair[0] in names else None
        location = "Sequence table" if row is None else format_row_location(labels, "frame", row)
        raise LAA3DError(f"{location}: {describe_name_variant('sequence', *pair)}, or pass {SKIP_CHECKS_OPTION}.")
    existing_names = [name for part in existing for name in _list_names(part, [("aircraft_type", "name")])]
    new_types = (name for name in _list_names(labels, [("aircraft_type", "name")]) if name not in existing_names)
    if (pair := find_name_variant(new_types, ())) is not None:
        raise LAA3DError(f"Aircraft types: {describe_name_variant('name', *pair)}.")
    _require_unambiguous_tracks(labels, existing)


def _require_unambiguous_tracks(labels: Labels, existing: Sequence[Labels] = ()) -> None:
    """Raise `LAA3DError` if `labels` add a second spelling of a track id to a sequence."""
    track_ids = {name for part in (labels, *existing) for name in _list_names(part, [("annotation", "track_id")])}
    if len({*map(normalize_name, track_ids)}) == len(track_ids):
        return
    existing_tracks = [_list_tracks(part) for part in existing]
    for sequence, first_rows in _list_tracks(labels).items():
        existing_ids = (track_id for part_tracks in existing_tracks for track_id in part_tracks.get(sequence, ()))
        if (pair := find_name_variant(first_rows, existing_ids)) is not None:
            location = format_row_location(labels, "annotation", first_rows[pair[0]])
            raise LAA3DError(f"{location}: {describe_name_variant('track id', *pair)}.")


def _list_tracks(labels: Labels) -> dict[str, dict[str, int]]:
    """Return the first annotation row of each track id, by sequence."""
    codes, track_ids = dictionary_encode(_get_column(labels, "annotation", "track_id"))
    frame_sequences, names = dictionary_encode(labels.frame["sequence"])
    sequences = remap_codes(to_numpy(_get_column(labels, "annotation", "frame").cast(pa.int64())), frame_sequences)
    tracks: dict[str, dict[str, int]] = {}
    for row in np.sort(np.unique(sequences * (len(track_ids) + 1) + codes, return_index=True)[1]).tolist():
        if codes[row] >= 0:
            tracks.setdefault(names[sequences[row]], {})[track_ids[codes[row]]] = row
    return tracks
