import numpy as np
import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.formats.common.box_columns import matrices_to_quaternions
from laa3d_devkit.formats.common.text_reader import read_lines
from laa3d_devkit.utils.parallel import BLOCK_ROWS


def test_many_files_are_read_in_order_and_a_missing_one_is_named(tmp_path):
    names = [f"{number}.txt" for number in range(600)]
    for number, name in enumerate(names):
        (tmp_path / name).write_bytes(f"\ufeff# é\r\n\r{number}\n".encode())
    lines = read_lines(tmp_path, names)
    assert lines.parse_integers("n", 0).tolist() == list(range(600)) and set(lines.number) == {3}
    (tmp_path / "300.txt").unlink()
    with pytest.raises(LAA3DError, match=r"300\.txt does not exist"):
        read_lines(tmp_path, names)


def test_matrices_beyond_the_first_block_keep_their_rows():
    matrices = np.tile(np.eye(3), (BLOCK_ROWS + 3, 1, 1))
    matrices[-3], matrices[-1] = np.nan, np.diag([1, -1, -1])
    np.testing.assert_array_equal(
        matrices_to_quaternions(matrices, str, "R")[-3:], [[np.nan] * 4, [1, 0, 0, 0], [0, 1, 0, 0]]
    )
    matrices[-1] *= 2
    with pytest.raises(LAA3DError, match=f"^{BLOCK_ROWS + 2}: R is"):
        matrices_to_quaternions(matrices, str, "R")
