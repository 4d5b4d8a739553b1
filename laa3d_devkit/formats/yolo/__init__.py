"""Ultralytics' YOLO: a file of normalized 2D boxes for each image."""

from laa3d_devkit.formats.yolo.reader import read_labels
from laa3d_devkit.formats.yolo.results import read_results2d
from laa3d_devkit.formats.yolo.writer import write_export

__all__ = ["read_labels", "read_results2d", "write_export"]
