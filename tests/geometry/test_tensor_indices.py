"""PyTorch tensors as indices."""

import numpy as np
import pytest

from laa3d_devkit import Box, Boxes
from laa3d_devkit.geometry import LEVEL
from tests.scenes import make_box_row, make_dataset

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("count", "index", "expected_x"),
    [(1, [True], [0]), (1, [False], []), (1, [0], [0]), (3, [2], [2]), (3, [True, False, True], [0, 2])],
)
def test_tensor_index_selects_batch(count, index, expected_x):
    boxes = Boxes(np.outer(range(count), [1, 0, 0]), (1, 1, 1), LEVEL, category="MAV")
    assert boxes[torch.tensor(index)].center[:, 0].tolist() == expected_x
    assert boxes.pose[torch.tensor(index)].translation[:, 0].tolist() == expected_x


def test_scalar_tensor_index_selects_one_item(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(0), make_box_row(5, frame=1), make_box_row(7, frame=1)])
    sample = ds.get_sample(torch.tensor(1))
    selected = sample.boxes[torch.tensor([0.1, 0.9]).argmax()]
    assert isinstance(selected, Box)
    assert selected.center[0] == 7
    assert ds.frame[torch.tensor(1)].token == "s/1"
