"""Look up formats by name, open dataset directories and read results."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from laa3d_devkit.errors import LAA3DError, NotFoundError, log_warning
from laa3d_devkit.formats.common.directories import check_export_complete
from laa3d_devkit.formats.common.image_size import ImageSize, parse_image_size
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.files import resolve_path, translate_read_errors
from laa3d_devkit.utils.text import format_list, format_suggestion
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    from laa3d_devkit.tables.query.selection import Selection
    from laa3d_devkit.tables.results import Results
    from laa3d_devkit.tables.results2d import Results2D


@dataclass(frozen=True)
class Format:
    """An external format and the module that implements it.

    Attributes:
        module_name: Module path relative to this package.
        operations: "import" calls `read_labels`, "results" `read_results` and "export" `write_export`.
        options: Format-specific parameters of `import_dataset` and `export_dataset`.
        marks_ignored: Whether an export marks ignored boxes instead of omitting them.
        supports_2d: Whether it can store boxes that have no 3D position. It then also has `read_results2d`.
        file_suffixes: Destination suffixes for which an export calls `write_file` to write a single file.
    """

    module_name: str
    operations: tuple[str, ...] = ("import", "results", "export")
    options: tuple[str, ...] = ()
    marks_ignored: bool = False
    supports_2d: bool = False
    file_suffixes: tuple[str, ...] = ()

    def load_module(self) -> ModuleType:
        """Import the implementation. It is loaded on demand so that opening a dataset stays fast."""
        return import_module(f"{__package__}.{self.module_name}")


_SPLIT_OPTIONS = ("train_split", "val_split", "test_split")
_CAMERA_OPTIONS = ("hfov_deg", "dfov_deg", "camera")
FORMATS = {
    "table": Format(
        "table",
        options=_CAMERA_OPTIONS,
        supports_2d=True,
        file_suffixes=(".parquet", ".pq", ".arrow", ".feather", ".csv", ".json", ".jsonl"),
    ),
    "laa3d": Format("laa3d.convert", options=("nose_axis",)),
    "kitti": Format("kitti.object_detection", options=("lidar_placeholders", *_SPLIT_OPTIONS), marks_ignored=True),
    "kitti-tracking": Format("kitti.tracking", marks_ignored=True),
    "coco": Format("coco.coco", options=_CAMERA_OPTIONS, marks_ignored=True, supports_2d=True),
    "omni3d": Format("coco.omni3d", marks_ignored=True),
    "nuscenes": Format("nuscenes.reader"),
    "bop": Format("bop.results"),
    "mav6d": Format("mav6d", operations=("import",)),
    "yolo": Format("yolo", options=(*_SPLIT_OPTIONS, *_CAMERA_OPTIONS), supports_2d=True),
    "mot": Format("mot", options=_CAMERA_OPTIONS, marks_ignored=True, supports_2d=True),
}
_PARTICIPLE_BY_OPERATION = {"import": "imported", "results": "read as results", "export": "exported"}


def _list_format_names(operation: str) -> tuple[str, ...]:
    return tuple(name for name, spec in FORMATS.items() if operation in spec.operations)


IMPORT_FORMATS = _list_format_names("import")
RESULT_FORMATS = _list_format_names("results")
EXPORT_FORMATS = _list_format_names("export")


def get_format(format: str, operation: str) -> Format:
    """Return the entry of `FORMATS` named `format`, ignoring case. Raise if it does not support `operation`."""
    name, valid_names = str(format).strip().casefold().replace("_", "-"), _list_format_names(operation)
    if name in valid_names:
        return FORMATS[name]
    if name == "flight-log":
        raise LAA3DError(
            "A flight log only labels a video: use `laa3d import flight-log` (laa3d_devkit.labeling.import_flight_log)."
        )
    if name in FORMATS:
        participle = _PARTICIPLE_BY_OPERATION[operation]
        raise LAA3DError(f"The format {name} cannot be {participle}. Choose from: {format_list(valid_names)}.")
    raise NotFoundError(f"There is no format {format!r}. {format_suggestion(name, valid_names)}")


def select_format_options(spec: Format, **options: Any) -> dict[str, Any]:
    """Return the `options` that are not None. Raise if the format `spec` does not accept one of them."""
    selected = {option: value for option, value in options.items() if value is not None}
    for option in selected:
        if option not in spec.options:
            names = [name for name, other in FORMATS.items() if option in other.options]
            noun = "format" if len(names) == 1 else "formats"
            raise LAA3DError(
                f"--{option.replace('_', '-')} ({option}=) is for the {noun} {' and '.join(names)} only. Leave it out."
            )
    return selected


def open_store(
    root: PathLike,
    image_root: PathLike | None = None,
    *,
    image_size: ImageSize | str | None = None,
    nose_axis: str | None = None,
) -> Store:
    """Open the dataset in `root`. A directory in the original LAA3D layout is opened through a cache."""
    directory, image_directory = resolve_path(root), None if image_root is None else resolve_path(image_root)
    if is_dataset(directory):
        store = load_store(directory, image_directory)
        if nose_axis is not None:
            from laa3d_devkit.formats.laa3d.nose_axis import require_imported_nose_axis

            require_imported_nose_axis(store, nose_axis)
        if image_size is not None:
            log_warning(f"{directory} is already imported, so image_size is ignored. Pass it to the import.")
        return store
    from laa3d_devkit.formats.laa3d import cache, discovery

    check_export_complete(directory)
    if not discovery.find_info_files(directory):
        raise discovery.make_no_dataset_error(directory)
    return cache.open_cached(directory, image_directory, parse_image_size(image_size), nose_axis)


def read_results(format: str, source: Any, selection: Selection) -> Results:
    """Read the predictions in `source`, in the named `format`, and resolve their frames in `selection`."""
    from laa3d_devkit.formats.common.result_builder import add_yaw_warning
    from laa3d_devkit.tables.results import Results, make_2d_results_error
    from laa3d_devkit.tables.results2d import Results2D

    if isinstance(source, Results2D):
        raise make_2d_results_error(source.name)
    if isinstance(source, Results):
        if source.store.manifest.generation != selection.store.manifest.generation:
            raise LAA3DError(f"{source.name} was read for another dataset. Read it again for this one.")
        return source if source.selection is selection else replace(source, selection=selection)
    spec = get_format(format, "results")
    module, path = spec.load_module(), resolve_source(source, spec)
    if not hasattr(module, "read_results"):
        raise make_2d_results_error(path)
    return add_yaw_warning(module.read_results(path, selection))


def read_results2d(format: str, source: Any, selection: Selection) -> Results2D:
    """Read the 2D predictions in `source`, in the named `format`, for `selection`. 3D predictions are projected."""
    from laa3d_devkit.tables.results import Results
    from laa3d_devkit.tables.results2d import Results2D, project_results

    if isinstance(source, Results2D):
        if source.store.manifest.generation != selection.store.manifest.generation:
            raise LAA3DError(f"{source.name} was read for another dataset. Read it again for this one.")
        return replace(source, selection=selection)
    if isinstance(source, Results) or not (spec := get_format(format, "results")).supports_2d:
        return project_results(read_results(format, source, selection))
    results: Results2D = spec.load_module().read_results2d(resolve_source(source, spec), selection)
    return results


def resolve_source(source: Any, spec: Format) -> Any:
    """Return `source` as an absolute, existing path. A box table is returned unchanged, as it may be in memory."""
    if spec is FORMATS["table"]:
        return source
    if not (isinstance(source, str) or hasattr(source, "__fspath__")):
        raise LAA3DError(f"This format is read from a path, not from a {type(source).__name__}. Save it first.")
    path = resolve_path(source)
    with translate_read_errors(path):
        path.stat()
    check_export_complete(path)
    return path
