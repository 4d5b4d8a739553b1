import pyarrow as pa
import pytest

from laa3d_devkit.tables.arrow import to_list

COLUMNS = [
    pa.array([1.5, None, -1.0, 0.0]),
    pa.array([3, -1, None, 2**60]),
    pa.array([3, -1, None, 7], pa.int32()),
    pa.array([True, None, False, True]),
    pa.array(["a", None, "", "a"]),
    pa.array(["a", None, "b", "a"]).dictionary_encode(),
    pa.array([[1.0, 2.0], None, [3.0, 4.0], [5.0, 6.0]], pa.list_(pa.float64(), 2)),
    pa.array([[("nose", 1.0)], None, [], [("tail", 2.0)]], pa.map_(pa.string(), pa.float64())),
    pa.nulls(4, pa.list_(pa.float64(), 3)),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_to_list_matches_to_pylist_for_slices_and_chunks(column):
    for part in (column, column[1:], column[2:3], column[:0], pa.chunked_array([column[2:], column])):
        assert repr(to_list(part)) == repr(part.to_pylist())
