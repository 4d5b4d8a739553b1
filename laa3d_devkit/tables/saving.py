"""Write selections as a new dataset: a subset of one dataset, or a merge of several."""

from __future__ import annotations

import os
import posixpath
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.tables.arrow import Arrow, dictionary_encode, make_dictionary_array, replace_columns
from laa3d_devkit.tables.linked_exports import register_export
from laa3d_devkit.tables.query.conditions import extend_saved_conditions
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.storage.edits import AircraftTypeEdit
from laa3d_devkit.tables.storage.journal import read_aircraft_types
from laa3d_devkit.tables.storage.label_tables import Labels, concatenate_labels, read_labels
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.tables.storage.meshes import list_mesh_files, read_mesh_bytes
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.validation.names import normalize_name, unify_names
from laa3d_devkit.tables.writer import check_not_laa3d_layout, write_dataset
from laa3d_devkit.utils.atomic import write_directory_atomically
from laa3d_devkit.utils.files import check_output_directory
from laa3d_devkit.utils.parallel import map_in_threads
from laa3d_devkit.utils.text import format_list

_PREFIX_OPTION = "Pass --prefix (prefix=True) to start each with the name of its dataset."


def save_selections(
    selections: Sequence[Selection], roots: Sequence[Path], out: Path, *, images: str, prefix: bool, force: bool
) -> None:
    """Write `selections` as one dataset in `out`. Its rows keep the export ids of the first, unless `prefix`.

    Args:
        selections: The datasets or selections to write.
        roots: The directory that each was opened from, which gives its name.
        out: The absolute path of the new dataset's root.
        images: "link" refers to the source images; "copy" copies them into `out`.
        prefix: Whether to start each sequence's name with its dataset's.
        force: Whether to replace a dataset in `out`.
    """
    _validate_arguments(selections, out, images, force)
    names = _name_datasets(roots)
    parts = [_read_selection(selection) for selection in selections]
    clashing_types = _find_clashing_types([selection.store for selection in selections])
    if prefix:
        parts = [_add_prefix(part, f"{name}-", clashing_types) for part, name in zip(parts, names, strict=True)]
    _require_distinct_sequences(parts, "Give each sequence of a dataset once." if prefix else _PREFIX_OPTION)
    if clashing_types and not prefix:
        raise LAA3DError(
            f"The datasets give these aircraft types different sizes, keypoints or meshes: "
            f"{format_list(sorted(clashing_types))}. {_PREFIX_OPTION}"
        )
    for index in range(1, len(parts)):
        parts[index] = unify_names(parts[index], parts[:index])
    if images == "copy":
        parts = _copy_images(parts, names if len(parts) > 1 else [""], out, force)
    labels = parts[0] if len(parts) == 1 else concatenate_labels(parts, out)
    id_source = None if prefix else selections[0].store
    write_dataset(out, labels, force=force, check_labels=False, resolve_exif=False, id_source=id_source)
    if images == "link":
        stores = [selection.store for selection in selections]
        register_export(out, [directory for store in stores for directory in (store.root, store.image_root)])


def _validate_arguments(selections: Sequence[Selection], out: Path, images: str, force: bool) -> None:
    if images not in ("link", "copy"):
        raise LAA3DError(f"--images (images=) is {images!r}, but must be link or copy.")
    if not any(selection.count_rows("frame") for selection in selections):
        raise LAA3DError("There are no frames to save. Check the datasets and the conditions.")
    if any(selection.store.root == out for selection in selections):
        raise LAA3DError(f"{out} is a dataset that is being read. Choose another output directory.")
    check_output_directory(out, (), force=force)
    check_not_laa3d_layout(out)
    if is_dataset(out) and not force:
        raise LAA3DError(f"{out} holds a dataset already. Choose another directory, or pass --force (force=True).")
    for selection in selections:
        selection.store.verify_checksums()


def _name_datasets(roots: Sequence[Path]) -> list[str]:
    """Return each root's directory name, preceded by as many parent names as it takes to tell the roots apart."""
    for depth in range(1, max(len(root.parts) for root in roots) + 1):
        names = ["-".join(root.parts[1:][-depth:]) for root in roots]
        if len({*map(normalize_name, names)}) == len(set(roots)):
            break
    return names


def _read_selection(selection: Selection) -> Labels:
    """Return the selected frames with all their annotations, of which the unselected ones are marked as ignored."""
    store, frames = selection.store, selection.get_row_indices("frame")
    labels = read_labels(store, None if selection.is_unfiltered("frame") else frames)
    if selection.has_annotation_filter:
        ignored = ~selection.annotation_mask[store.get_child_indices("annotation", "frame", frames)]
        labels = replace(
            labels,
            annotation=replace_columns(labels.annotation, ignored=ignored if ignored.any() else None),
            sequence=extend_saved_conditions(labels.sequence, selection.annotation_conditions),
        )
    return replace(labels, mesh_files=list_mesh_files(store))


def _find_clashing_types(stores: Sequence[Store]) -> set[str]:
    """Return the normalized names of the aircraft types that two of `stores` define differently."""
    definitions: dict[tuple[str, int], object] = {}
    clashing = set[str]()
    for store in stores:
        store_definitions = {
            (normalize_name(name), index): value
            for name, aircraft_type in read_aircraft_types(store).items()
            for index, value in enumerate(_list_geometry(store, aircraft_type))
            if value is not None
        }
        clashing |= {key[0] for key, value in store_definitions.items() if definitions.setdefault(key, value) != value}
    return clashing if len(stores) > 1 else set()


def _list_geometry(store: Store, aircraft_type: AircraftTypeEdit) -> list[object]:
    mesh = None if aircraft_type.mesh is None else read_mesh_bytes(store.root / aircraft_type.mesh)
    return [aircraft_type.size, dict(aircraft_type.keypoints or ()) or None, mesh]


def _add_prefix(labels: Labels, prefix: str, clashing_types: set[str]) -> Labels:
    def rename_type(name: str) -> str:
        return prefix + name if normalize_name(name) in clashing_types else name

    def rename_types(column: Arrow) -> Arrow:
        codes, names = dictionary_encode(column)
        return make_dictionary_array(codes, [*map(rename_type, names)])

    def rename_sequences(column: Arrow) -> Arrow:
        codes, names = dictionary_encode(column)
        return make_dictionary_array(codes, [prefix + name for name in names])

    sequence, aircraft_type, annotation = (
        getattr(labels, name) for name in ("sequence", "aircraft_type", "annotation")
    )
    if "aircraft_type" in annotation.schema.names:
        annotation = replace_columns(annotation, aircraft_type=rename_types(annotation["aircraft_type"]))
    return replace(
        labels,
        frame=replace_columns(labels.frame, sequence=rename_sequences(labels.frame["sequence"])),
        annotation=annotation,
        sequence=replace_columns(sequence, name=rename_sequences(sequence["name"])),
        aircraft_type=replace_columns(aircraft_type, name=rename_types(aircraft_type["name"])),
        mesh_files={rename_type(name): path for name, path in labels.mesh_files.items()},
    )


def _require_distinct_sequences(parts: Sequence[Labels], hint: str) -> None:
    names = [{normalize_name(name): name for name in dictionary_encode(part.frame["sequence"])[1]} for part in parts]
    counts = Counter(key for part_names in names for key in part_names)
    if clashing := sorted({name for part_names in names for key, name in part_names.items() if counts[key] > 1}):
        raise LAA3DError(f"Several of the datasets have these sequences: {format_list(clashing)}. {hint}")


def _copy_images(parts: Sequence[Labels], names: Sequence[str], out: Path, force: bool) -> list[Labels]:
    """Copy each part's images to `out/images/<name>/`, and return the parts with the copies' paths."""
    sources: dict[str, str] = {}
    copied = []
    for part, name in zip(parts, names, strict=True):
        if "image" in part.frame.schema.names and part.frame["image"].null_count < len(part.frame):
            paths = part.frame["image"].cast(pa.string())
            shared = posixpath.commonpath([*map(posixpath.dirname, pc.min_max(paths).as_py().values())])
            directory = f"images/{name}/" if name else "images/"
            targets = pc.utf8_replace_slice(paths, 0, len(shared) + bool(shared), directory)
            for target, path in zip(targets.drop_null().to_pylist(), paths.drop_null().to_pylist(), strict=True):
                source = os.path.join(part.image_root or out, path)
                if sources.setdefault(target, source) != source:
                    raise LAA3DError(f"{source} and {sources[target]} would both be {target}. Save each part first.")
            part = replace(part, frame=replace_columns(part.frame, image=targets))
        copied.append(replace(part, image_root=out))
    originals = set(sources.values())
    for target, source in sources.items():
        if not os.path.isfile(source):
            raise NotFoundError(f"{source} is missing. Run `laa3d relocate`, or pass --images link (images='link').")
        if (path := os.path.join(out, target)) != source and path in originals:
            raise LAA3DError(f"Copying {source} would overwrite the source image {path}. Choose another directory.")
    check_output_directory(out, sources, force=force)
    with write_directory_atomically(out) as staging:
        for directory in {os.path.dirname(target) for target in sources}:
            (staging / directory).mkdir(parents=True, exist_ok=True)
        batches = np.array_split(np.array([*sources], object), 8)
        map_in_threads(lambda batch: [shutil.copyfile(sources[target], staging / target) for target in batch], batches)
    return copied
