"""Import and export datasets in external formats, and load camera calibrations.

A format's module implements some of `read_labels(source, **options)`, `read_results(source, selection)` and
`write_export(export)`. `registry.FORMATS` lists the modules.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from laa3d_devkit.errors import log_warning
from laa3d_devkit.formats.common.image_size import ImageSize, parse_image_size
from laa3d_devkit.formats.registry import (
    FORMATS,
    get_format,
    resolve_source,
    select_format_options,
)
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    from laa3d_devkit.formats.calibration.loader import CalibrationSource, load_calibration
    from laa3d_devkit.formats.laa3d.nose_axis import require_same_nose_axes
    from laa3d_devkit.geometry import Camera
    from laa3d_devkit.tables.query.selection import HasSelection

__all__ = ["CalibrationSource", "export_dataset", "import_dataset", "load_calibration", "require_same_nose_axes"]

_MODULE_BY_NAME = {
    "CalibrationSource": "calibration.loader",
    "load_calibration": "calibration.loader",
    "require_same_nose_axes": "laa3d.nose_axis",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, because opening a dataset imports this package."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def import_dataset(
    format: str,
    src: Any,
    root: PathLike,
    *,
    image_size: ImageSize | str | None = None,
    append: bool = False,
    force: bool = False,
    nose_axis: str | None = None,
    check_labels: bool = True,
    hfov_deg: float | None = None,
    dfov_deg: float | None = None,
    camera: Camera | PathLike | None = None,
) -> None:
    """Import annotations from an external format. The images are not copied.

    Args:
        format: Format name, such as "kitti", "coco" or "table".
        src: Source file or directory. For "table", also an in-memory table.
        root: Directory of the dataset to write.
        image_size: (width, height) or "WxH" in pixels, for frames that have neither a size nor an image.
        append: Add to the dataset in `root`.
        force: Replace the dataset in `root`.
        nose_axis: For "laa3d": the source's forward axis ("x", "y", "-x" or "-y"). By default it is inferred.
        check_labels: If False, accept duplicate boxes, implausible units and names that differ only in letter case.
        hfov_deg: The horizontal field of view in degrees, for a source without intrinsics.
        dfov_deg: The diagonal field of view, instead of `hfov_deg`.
        camera: A `Camera` or a calibration file, instead of `hfov_deg`.
    """
    from laa3d_devkit.formats.calibration import frame_cameras, loader
    from laa3d_devkit.formats.common.import_warnings import log_import_warnings
    from laa3d_devkit.formats.laa3d.nose_axis import require_stored_nose_axes
    from laa3d_devkit.tables.storage.type_metadata import restore_aircraft_types
    from laa3d_devkit.tables.writer import check_dataset_writable, check_not_laa3d_layout, write_dataset

    spec = get_format(format, "import")
    options = {"image_size": parse_image_size(image_size)} | select_format_options(spec, nose_axis=nose_axis)
    has_camera = bool(select_format_options(spec, hfov_deg=hfov_deg, dfov_deg=dfov_deg, camera=camera))
    calibration = loader.load_calibration(hfov_deg, dfov_deg, camera) if has_camera else None
    check_dataset_writable(resolve_path(root), append=append, force=force)
    source = resolve_source(src, spec)
    if not (force or (spec is FORMATS["laa3d"] and source == resolve_path(root))):
        check_not_laa3d_layout(resolve_path(root))
    labels = spec.load_module().read_labels(source, **options)
    if calibration is not None:
        labels = frame_cameras.add_cameras(labels, calibration)
    if append and is_dataset(resolve_path(root)):
        require_stored_nose_axes(labels.sequence, load_store(resolve_path(root)))
    if spec is FORMATS["table"]:
        labels = restore_aircraft_types(labels, source)
    write_dataset(root, labels, append=append, force=force, check_labels=check_labels)
    log_import_warnings(labels)


def export_dataset(
    format: str,
    ds: HasSelection,
    dst: PathLike,
    *,
    images: str = "link",
    force: bool = False,
    lidar_placeholders: bool = False,
    train_split: str | None = None,
    val_split: str | None = None,
    test_split: str | None = None,
) -> list[str]:
    """Export a dataset or a selection atomically.

    Args:
        format: Format name, such as "kitti", "coco" or "yolo".
        ds: Dataset or selection to export.
        dst: Output directory. For "table", also a file path.
        images: "link", "copy" or "none".
        force: Write to a non-empty `dst`, replacing a previous export.
        lidar_placeholders: For "kitti": write placeholder point clouds, which some loaders require.
        train_split: For "kitti" and "yolo": the training split, if the split names are ambiguous.
        val_split: The validation split, as for `train_split`.
        test_split: The test split, as for `train_split`.

    Returns:
        Warnings about the data that the format or its loaders omit.
    """
    from laa3d_devkit.formats.export.context import run_export
    from laa3d_devkit.formats.laa3d.cache import list_source_pickles, mark_exported
    from laa3d_devkit.formats.laa3d.discovery import find_info_files

    spec, store = get_format(format, "export"), ds.selection.store
    if not spec.supports_2d:
        store.require_3d(f"The format {format}")
    options = select_format_options(spec, lidar_placeholders=lidar_placeholders or None)
    split_options = select_format_options(spec, train_split=train_split, val_split=val_split, test_split=test_split)
    if "train_split" in spec.options:
        options["stated_roles"] = {option.removesuffix("_split"): name for option, name in split_options.items()}
    notes = run_export(
        spec.load_module(),
        ds.selection,
        resolve_path(dst),
        images,
        force,
        protected_paths=[*list_source_pickles(store), *find_info_files(store.image_root).values()],
        marks_ignored=spec.marks_ignored,
        file_suffixes=spec.file_suffixes,
        **options,
    )
    mark_exported(store)
    for note in notes:
        log_warning(note)
    return notes
