"""Tables in .xlsx workbooks."""

import datetime

import openpyxl
import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.tables.parsing.parsed_table import TableSpec, read_parsed_table
from laa3d_devkit.tables.table_files import write_table
from tests.scenes import CAMERA, make_box_row, make_dataset
from tests.tables.test_box_table import import_table

RECORDS = [
    CAMERA | make_box_row(0.1 + 0.2, sequence="0001", track_id=7),
    CAMERA | make_box_row(1.25, sequence=12, track_id="a"),
]
ROWS = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]


def write_workbook(path, **worksheets):
    workbook = openpyxl.Workbook()
    for name, rows in worksheets.items():
        worksheet = workbook.create_sheet(name)
        for row in rows:
            worksheet.append(row)
    workbook.save(path)
    return path


def test_workbook_gives_same_labels_and_scores_as_records(tmp_path):
    rows = [["Flights, spring"], [], ROWS[0], ROWS[1], [], ROWS[0], ROWS[2]]
    path = write_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], boxes=[[None, *row] for row in rows])
    expected = make_dataset(tmp_path / "expected", RECORDS)
    actual = import_table(tmp_path / "actual", path)
    assert [instance.token for instance in actual.instance] == ["0001#7", "12#a"]
    assert actual.to_arrow()["x"].to_pylist() == pytest.approx([0.3, 1.25], abs=1e-15)
    assert evaluate_detection(expected, path).ads == pytest.approx(100)


def test_workbook_converts_dates_to_seconds(tmp_path):
    rows = [["time", "x", "y"], [datetime.datetime(1970, 1, 2, 0, 0, 1, 250_000), 1, 2]]
    layout = TableSpec({"time": "time", "x": "number", "y": "number"})
    sheet = read_parsed_table(write_workbook(tmp_path / "log.xlsx", log=rows), layout.column_types, layout)
    assert sheet["time"].to_pylist() == [86_401.25]


@pytest.mark.parametrize(
    ("worksheets", "message"),
    [
        ({"a": ROWS, "b": ROWS}, "worksheets a, b"),
        ({"a": [["seq", "east", "x"], [1, 2, 3]]}, "no header.*'seq', 'east', 'x'"),
        ({"a": [[], *ROWS, [], ["wide", *ROWS[1][1:]]]}, "worksheet 'a', row 6: fx is 'wide'"),
    ],
)
def test_workbook_error_names_cause(tmp_path, worksheets, message):
    with pytest.raises(LAA3DError, match=message):
        import_table(tmp_path, write_workbook(tmp_path / "a.xlsx", **worksheets))


def test_write_table_rejects_workbook_path(tmp_path):
    with pytest.raises(LAA3DError, match="Cannot write a table"):
        write_table(tmp_path / "a.xlsx", RECORDS)
