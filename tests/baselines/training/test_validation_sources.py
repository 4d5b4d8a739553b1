"""Validation does not use sequences whose source is trained on."""

import pytest

from laa3d_baselines.training.splits import exclude_training_sources
from laa3d_devkit import LAA3D
from laa3d_devkit.errors import LAA3DError
from tests.analysis.test_source_groups import write_shots


def test_exclude_training_sources_keeps_only_independent_sequences(tmp_path):
    write_shots(tmp_path, "source_video", get_split=lambda video, shot: "val" if (video, shot) >= (2, 2) else "train")
    ds = LAA3D(tmp_path)
    independent = exclude_training_sources(ds.select(split="val"), ds.select(split="train"))
    assert [sequence.name for sequence in independent.sequence] == ["v3-0", "v3-1", "v3-2"]


def test_exclude_training_sources_raises_when_no_sequence_is_independent(tmp_path):
    ds = LAA3D(write_shots(tmp_path, "source_video", get_split=lambda _, shot: "val" if shot else "train"))
    with pytest.raises(LAA3DError, match="laa3d split --force"):
        exclude_training_sources(ds.select(split="val"), ds.select(split="train"))
