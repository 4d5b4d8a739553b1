"""MOTChallenge: a file of 2D tracks for each sequence."""

from laa3d_devkit.formats.mot.reader import read_labels, read_results2d
from laa3d_devkit.formats.mot.writer import write_export

__all__ = ["read_labels", "read_results2d", "write_export"]
