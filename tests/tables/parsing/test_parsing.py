"""Box tables as other programs write them, and as slips of the hand leave them."""

import json
import random
import re
import unicodedata

import numpy as np
import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.formats.registry import read_results
from laa3d_devkit.tables.arrow import to_numpy
from laa3d_devkit.tables.box_table import read_label_table
from laa3d_devkit.tables.storage.builder import build_tables
from laa3d_devkit.tables.table_files import write_table
from tests.scenes import BOX_COLUMNS, make_box_row, make_dataset
from tests.tables.test_box_table import CLEAN, HEADER, import_table

ROWS = CLEAN.splitlines()[1:]


def replace_column(name, *cells):
    return "".join(f"{line},{cell}\n" for line, cell in zip([HEADER, *ROWS], [name, *cells], strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"\ufeff{HEADER}\r\n{row}\r\n" for row in ROWS),
        CLEAN.replace(",", ", ").replace("MAV", '"MAV"'),
        CLEAN.replace("MAV", "MAV\u200b"),
        CLEAN.replace(",,,,,,,,,,,,", "," + "NA," * 11),
        CLEAN.replace("Zürich,7", "Zürich,7.000000000000000000e+00"),
        replace_column("track_id", "nan", "#N/A", "None"),
        replace_column("keyframe", "NA", "NA", "NA"),
        replace_column("note", '"two\nlines, ""quoted"""', '5" wide', ""),
    ],
    ids=range(8),
)
def test_import_accepts_alternative_cell_formats(tmp_path, text):
    assert import_table(tmp_path / "a", text).to_arrow().equals(import_table(tmp_path / "b", CLEAN).to_arrow())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", replace_column("note", '"5 inch', "", ""), "line 2: a quote is not closed"),
        ("a.csv", replace_column("note", "", '"5 inch', '"7 inch'), "line 3: a quote is not closed"),
        ("a.csv", CLEAN.replace("MAV", '"MAV'), "line 2: a quote is not closed"),
        ("a.csv", CLEAN + CLEAN.replace(",80,", ",far,"), "line 8: z is 'far'"),
        ("a.csv", CLEAN + "Total", "line 5: it has 1 cell,.*'Total'"),
        ("a.csv", CLEAN.replace("Zürich,7", "Zürich,1.69E+18"), "line 4: frame is 1.69E"),
        ("a.csv", CLEAN.replace("Zürich,7", "Zürich,1 002"), "line 4: frame is 1 002"),
        ("a.csv", CLEAN + "a" * 9_000_000, "line 5.*too long"),
        ("a.xlsx", "", "cannot be read as a workbook"),
        ("a.json", '[\n{"x": 1},\n{"x": 2,}\n]', "line 3"),
        ("a.jsonl", '{"x": 1}\n{"x": 2}\n{"x"', "line 3"),
        ("a.json", '{"x": {"0": 1}}', "orient='records'"),
        ("a.json", json.dumps([{str(frame): 1} for frame in range(1001)]), "limit is 1,000"),
    ],
    ids=lambda value: value[:12],
)
def test_import_reports_malformed_cells(tmp_path, name, text, message):
    with pytest.raises(LAA3DError, match=f"{name}.*{message}"):
        import_table(tmp_path, text, name)


def test_track_id_normalizes_numeric_formats(tmp_path):
    ds = import_table(tmp_path, replace_column("track_id", '"12,0"', "", "1.200000e+01"))
    assert [annotation.track_id for annotation in ds.annotation] == ["12", "12"]


def test_csv_round_trips_names_equal_to_null_strings(tmp_path):
    write_table(tmp_path / "a.csv", [make_box_row(track_id="NA", weather="None")])
    ds = import_table(tmp_path, tmp_path / "a.csv")
    assert (ds.annotation[0].track_id, ds.sequence[0].weather) == ("NA", "None")


def test_json_import_accepts_tag_objects_and_split_lists(tmp_path):
    rows = [make_box_row(tags={"site": "a"}, split=["train", "val"]), make_box_row(sequence="t", tags={"take": 2})]
    ds = import_table(tmp_path, json.dumps(rows), "a.json")
    assert [each.tags for each in ds.sequence] == [{"site": "a"}, {"take": "2"}]
    assert [frame.splits for frame in ds.frame] == [("train", "val"), ()]


@pytest.mark.parametrize(("stored", "input_value"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_results_match_sequence_name_in_decomposed_unicode(tmp_path, stored, input_value):
    ds = make_dataset(tmp_path, [make_box_row(sequence=unicodedata.normalize(stored, "Zürich"))])
    assert (
        len(read_results("table", [make_box_row(sequence=unicodedata.normalize(input_value, "Zürich"))], ds.selection))
        == 1
    )


CORRUPT_TOKENS = ["", *'",;\n\r\0²', "-1", "1e999", "nan", "9" * 25, "null", "[]", "{}", "1,5", "1.000"]


@pytest.mark.parametrize("suffix", [".csv", ".json"])
def test_corrupted_file_is_rejected_or_keeps_unchanged_rows(tmp_path, suffix):
    records = [make_box_row(n + 0.25, -1.5, 50.125 + n, frame=n, size=(1.5, 2.25, 1 + n)) for n in range(4)]
    if suffix == ".csv":
        lines = [",".join(map(str, cells)) + "\n" for cells in (records[0], *(record.values() for record in records))]
    else:
        lines = ["[", *(json.dumps(record) + end for record, end in zip(records, ",,,]", strict=True))]
    rng, path, read_count = random.Random(0), tmp_path / f"labels{suffix}", 0
    for _ in range(200):
        tokens = [re.findall(r"[\w.-]+|\W", line) for line in lines]
        changed_lines = rng.choices(range(len(lines)), k=rng.choice([1, 1, 2, 3]))
        for line in changed_lines:
            tokens[line][rng.randrange(len(tokens[line]))] = rng.choice(CORRUPT_TOKENS)
        path.write_bytes("".join(map("".join, tokens)).encode())
        try:
            labels = read_label_table(path)
            build_tables(labels)
        except LAA3DError:
            continue
        read_count += 1
        numbers = to_numpy(labels.frame["number"])[to_numpy(labels.annotation["frame"])]
        shapes = [to_numpy(labels.annotation[name]) for name in ("center", "size", "rotation")]
        actual = np.column_stack([numbers, *shapes]).tolist()
        assert len(actual) == len(records)
        for line, record in enumerate(records, 1):
            if line not in changed_lines:
                assert actual[line - 1] == [record[name] for name in ("frame", *BOX_COLUMNS)]
    assert 5 <= read_count < 200


def test_csv_import_keeps_all_rows_after_long_preamble(tmp_path):
    clean = import_table(tmp_path / "clean", CLEAN).to_arrow()
    assert import_table(tmp_path / "fits", f"{'#' * 65_536}\r\n{CLEAN}").to_arrow().equals(clean)
    with pytest.raises(LAA3DError, match="line 1 is over 65,536 characters"):
        import_table(tmp_path / "over", f"{'#' * 140_000}\n{CLEAN}")
