"""Atomic file and directory writes under kills, interrupts and I/O errors."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.utils.atomic import write_directory_atomically, write_file_atomically
from tests.fault_injection import raise_disk_full, read_directory_files, snapshot_after_each_rename
from tests.scenes import make_box_row

KILLED_WRITER_SCRIPT = """
import os, pathlib, sys
from laa3d_devkit.utils.atomic import write_file_atomically
with write_file_atomically(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("dead")
    os._exit(9)
"""


def test_atomic_file_succeeds_beside_killed_and_concurrent_writers(tmp_path):
    (tmp_path / ".partial-notes").write_text("mine")
    with write_file_atomically(tmp_path / "a.mp4") as active_path:
        active_path.write_text("living")
        subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path / "a.mp4"])
        assert b"dead" in read_directory_files(tmp_path).values()
        with write_file_atomically(tmp_path / "a.mp4") as temporary_path:
            temporary_path.write_text("next")
    assert sorted(read_directory_files(tmp_path).values()) == [b"dead", b"living", b"mine"]
    assert (tmp_path / "a.mp4").read_text() == "living"


def test_atomic_file_works_without_file_locks(tmp_path, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_no_locks)
    with write_file_atomically(tmp_path / "a") as first:
        first.write_text("first")
        with write_file_atomically(tmp_path / "a") as second:
            second.write_text("second")
    assert read_directory_files(tmp_path) == {"a": b"first"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_write_table_accepts_non_utf8_file_name(tmp_path):
    write_table(tmp_path / (name := os.fsdecode(b"caf\xe9.parquet")), [make_box_row()])
    assert os.listdir(tmp_path) == [name]


def test_atomic_directory_rolls_back_failed_rename(tmp_path, monkeypatch):
    for name in ("a", "b", "stale", "mine"):
        (tmp_path / name).write_text("mine" if name == "mine" else "old")
    before, rename, calls = read_directory_files(tmp_path), Path.rename, []

    def rename_or_fail(source, target):
        assert not {"old", "new"} <= {path.read_text() for path in tmp_path.glob("[!.]*") if path.is_file()}
        calls.append(source)
        return raise_disk_full() if len(calls) == step else rename(source, target)

    def write():
        calls.clear()
        with write_directory_atomically(tmp_path, ["stale"]) as new:
            for name in "abc":
                (new / name).write_text("new")

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    for step in range(1, 9):
        with pytest.raises(LAA3DError, match="cannot be written"):
            write()
        assert len(calls) == 2 * step - 1
        assert read_directory_files(tmp_path) == before
        assert set(os.listdir(tmp_path)) == set(before)
    step = 0
    write()
    assert read_directory_files(tmp_path) == {"a": b"new", "b": b"new", "c": b"new", "mine": b"mine"}


def test_interrupted_directory_replacement_keeps_both_versions(tmp_path, monkeypatch):
    def write(out, text="new", names=("index", "sub/a", "sub/b", "whole/c")):
        with write_directory_atomically(out) as new:
            for name in names:
                (new / name).parent.mkdir(exist_ok=True)
                (new / name).write_text(text)

    write(out := tmp_path / "out", "old")
    (out / "sub/mine").write_text("mine")
    old = read_directory_files(out)
    *snapshots, _ = snapshot_after_each_rename(write, out, monkeypatch)
    assert len(snapshots) == 9
    for snapshot in snapshots:
        write(snapshot, names=["other"])  # an unrelated write must preserve the unfinished one
        (snapshot / "other").unlink()
        (transaction_directory,) = snapshot.glob("UNFINISHED-*/*")
        present = {
            name: data for name, data in read_directory_files(snapshot).items() if not name.startswith("UNFINISHED")
        }
        assert present | read_directory_files(transaction_directory / "old") == old
        assert present | read_directory_files(transaction_directory / "new") == read_directory_files(out)
        assert present["sub/mine"] == b"mine"
        assert "index" not in present or len(present) == len(old)
        write(snapshot)
        assert read_directory_files(snapshot) == read_directory_files(out)
        assert set(os.listdir(snapshot)) == set(os.listdir(out))


@pytest.mark.parametrize("step", range(4))
def test_atomic_directory_rolls_back_on_keyboard_interrupt(tmp_path, monkeypatch, step):
    (tmp_path / "a").write_text("old")
    rename, calls = Path.rename, []

    def rename_and_interrupt(source, target):
        calls.append(rename(source, target))
        if len(calls) == step + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_and_interrupt)
    with pytest.raises(KeyboardInterrupt), write_directory_atomically(tmp_path) as new:
        (new / "a").write_text("new")
    assert os.listdir(tmp_path) == ["a"]
    assert (tmp_path / "a").read_text() == "old"
