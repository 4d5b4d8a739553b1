"""Load, query, render, convert and evaluate LAA3D, a benchmark for monocular 3D detection of aircraft."""

from typing import TYPE_CHECKING

from laa3d_devkit.errors import LAA3DError, MissingFieldError, NotFoundError
from laa3d_devkit.utils.imports import make_lazy_importers
from laa3d_devkit.version import __version__

__all__ = [
    "LAA3D",
    "Box",
    "Boxes",
    "Boxes2D",
    "Camera",
    "CheckReport",
    "DatasetWriter",
    "LAA3DError",
    "MissingFieldError",
    "NotFoundError",
    "RecordTable",
    "Results",
    "Results2D",
    "Sample",
    "Trajectory",
    "Transform",
    "__version__",
    "boxes_to_table",
    "check_table_path",
    "export_results",
    "is_dataset",
    "merge_datasets",
    "write_table",
]

if TYPE_CHECKING:
    from laa3d_devkit.eval.submission import export_results
    from laa3d_devkit.facade import LAA3D, merge_datasets
    from laa3d_devkit.geometry import Box, Boxes, Boxes2D, Camera, Transform
    from laa3d_devkit.tables.checks import CheckReport
    from laa3d_devkit.tables.query.record_table import RecordTable
    from laa3d_devkit.tables.query.sample import Sample
    from laa3d_devkit.tables.query.trajectory import Trajectory
    from laa3d_devkit.tables.results import Results, boxes_to_table
    from laa3d_devkit.tables.results2d import Results2D
    from laa3d_devkit.tables.storage.manifest import is_dataset
    from laa3d_devkit.tables.table_files import check_table_path, write_table
    from laa3d_devkit.tables.writer import DatasetWriter
else:
    _MODULE_BY_NAME = {
        "LAA3D": "facade",
        "merge_datasets": "facade",
        "export_results": "eval.submission",
        "Box": "geometry",
        "Boxes": "geometry",
        "Boxes2D": "geometry",
        "Camera": "geometry",
        "Transform": "geometry",
        "CheckReport": "tables.checks",
        "RecordTable": "tables.query.record_table",
        "Sample": "tables.query.sample",
        "Trajectory": "tables.query.trajectory",
        "Results": "tables.results",
        "Results2D": "tables.results2d",
        "boxes_to_table": "tables.results",
        "is_dataset": "tables.storage.manifest",
        "check_table_path": "tables.table_files",
        "write_table": "tables.table_files",
        "DatasetWriter": "tables.writer",
    }
    __getattr__, __dir__ = make_lazy_importers(__name__, _MODULE_BY_NAME)
