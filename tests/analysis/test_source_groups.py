"""Sequences of one source stay in one split."""

import shutil

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from laa3d_devkit import LAA3D, DatasetWriter
from laa3d_devkit.analysis import split_balance, split_dataset
from laa3d_devkit.analysis.source_groups import group_sequences_by_source
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.labeling import ingest
from laa3d_devkit.media import write_video


def write_shots(root, field, video_count=4, get_split=lambda video, shot: None):
    """Write three sequences for each video, linked by `field`."""
    with DatasetWriter(root) as writer:
        for video, shot in np.ndindex(video_count, 3):
            name = f"v{video}-{shot}"
            writer.add_sequence(name, **({} if field == "image" else {field: f"v{video}.MP4"}))
            images = [f"v{video}/{shot}.jpg", f"v{video}/{shot + 1}.jpg" if field == "image" else None]
            for number, image in enumerate(images):
                writer.add_frame(name, number, [], image=image, split=get_split(video, shot))
    return root


@pytest.mark.parametrize("field", ["source_video", "source_id", "image"])
def test_split_keeps_the_sequences_of_a_source_together(tmp_path, field):
    splits = split_dataset(write_shots(tmp_path, field)).sequences
    assert sorted(map(len, splits.values())) == [3, 3, 6]
    assert sum(len({name[:2] for name in names}) for names in splits.values()) == 4
    assert not split_balance(LAA3D(tmp_path)).overlaps


@pytest.mark.parametrize("field", ["source_video", "source_id", "image"])
def test_split_balance_finds_a_source_in_two_splits(tmp_path, field):
    write_shots(tmp_path, field, get_split=lambda video, shot: "test" if (video, shot) >= (2, 2) else "train")
    (overlap,) = split_balance(LAA3D(tmp_path)).overlaps
    assert overlap.related_sequences == ["v2-0", "v2-1", "v2-2"]
    assert "source video" in str(overlap)


def test_split_rejects_fewer_sources_than_splits(tmp_path):
    with pytest.raises(LAA3DError, match="2 sources, too few for 3 splits"):
        split_dataset(write_shots(tmp_path, "source_video", 2))


def test_group_sequences_by_source_matches_connected_components(tmp_path):
    images = np.random.default_rng(0).integers(0, 250, (80, 2))
    with DatasetWriter(tmp_path) as writer:
        for (sequence, number), image in np.ndenumerate(images):
            writer.add_sequence(f"s{sequence:02d}", source_id="not a video")
            writer.add_frame(f"s{sequence:02d}", number, [], image=f"{image}.jpg")
    _, expected = connected_components((images[:, None, :, None] == images[None, :, None, :]).any(axis=(2, 3)))
    assert group_sequences_by_source(LAA3D(tmp_path).selection.store).tolist() == expected.tolist()


def test_ingest_gives_copies_of_a_video_one_source(tmp_path):
    for name, level in (("a", 0), ("c", 200)):
        write_video(tmp_path / f"{name}.mp4", [np.full((32, 32, 3), level, np.uint8)] * 2, 10)
    shutil.copy(tmp_path / "a.mp4", tmp_path / "b.mp4")
    ds = ingest(tmp_path, tmp_path / "out", hfov_deg=40, cut_threshold=None)
    assert group_sequences_by_source(ds.selection.store).tolist() == [0, 0, 1]
