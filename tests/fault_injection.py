"""Helpers that simulate a full disk or a killed process."""

import errno
import shutil
from pathlib import Path

from laa3d_devkit.utils.atomic import list_relative_paths

IGNORE_TEMPORARY = shutil.ignore_patterns(".partial-*")  # users may delete these, so recovery must not need them


def read_directory_files(directory):
    return {
        name: (directory / name).read_bytes() for name in list_relative_paths(directory) if (directory / name).is_file()
    }


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, "Error writing bytes")


def snapshot_after_each_rename(write, out, monkeypatch):
    """Return a copy of `out` after each rename, as a killed process leaves it, minus `.partial-*`."""
    snapshots, rename = [], Path.rename

    def rename_with_snapshot(source, target):
        rename(source, target)
        snapshots.append(
            shutil.copytree(out, out.with_name(f"moment-{len(snapshots)}"), symlinks=True, ignore=IGNORE_TEMPORARY)
        )

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_with_snapshot)
        write(out)
    return snapshots
