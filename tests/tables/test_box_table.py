import csv
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

from laa3d_devkit import LAA3D, DatasetWriter, LAA3DError
from laa3d_devkit.tables.arrow import dictionary_encode, to_arrow
from laa3d_devkit.tables.frame_lookup import find_frames_by_number
from laa3d_devkit.tables.parsing.frame_numbers import derive_frame_numbers
from laa3d_devkit.tables.table_files import write_table
from tests.scenes import CAMERA, make_box_row, make_dataset, make_empty_frame

HEADER = "sequence,frame,category,x,y,z,length,width,height,qw,qx,qy,qz,fx,fy,cx,cy,image_width,image_height"
CLEAN = f"""{HEADER}
0001,0,MAV,-1.25,2,50.5,1,1,0.5,0.5,0.5,-0.5,0.5,1000.5,1000,960,640,1920,1280
0001,1,,,,,,,,,,,,1000.5,1000,960,640,1920,1280
Zürich,7,eVTOL,3,2,80,6,8,2.5,1,0,0,0,1200,1200,960,640,1920,1280
"""


def import_table(directory, source, name="labels.csv"):
    directory.mkdir(exist_ok=True)
    if isinstance(source, str):
        (directory / name).write_bytes(source.encode())
        source = directory / name
    with DatasetWriter(directory / "ds", force=True) as writer:
        writer.add_table(source)
    return LAA3D(directory / "ds")


def quote_cells(text, change=str):
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_ALL).writerows([*map(change, row)] for row in csv.reader(io.StringIO(text)))
    return out.getvalue()


def test_import_reads_clean_csv(tmp_path):
    ds = import_table(tmp_path, CLEAN)
    assert [frame.token for frame in ds.frame] == ["0001/0", "0001/1", "Zürich/7"]
    assert ds.annotation[0].center.tolist() == [-1.25, 2, 50.5]
    assert (ds.frame[1].labelled, ds.frame[1].annotations, ds.frame[1].fx) == (True, (), 1000.5)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1920", "1.920"),
        CLEAN.replace(",", ";").replace("1920", "1,920"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n  \n") + "," * 18,
        "Flights, spring\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(HEADER, HEADER.title().replace("_", " ")).replace("eVTOL", "EVTOL"),
        CLEAN.replace("-", "\N{MINUS SIGN}").replace("Zürich,7", "Zürich,7.0"),
        CLEAN.replace(",,,,,,,,,,,,", ",," + "NaN," * 10),
        quote_cells(CLEAN),
        quote_cells(CLEAN, lambda cell: cell.replace(".", ",")),
    ],
)
def test_import_accepts_csv_dialects(tmp_path, text):
    assert import_table(tmp_path / "a", text).to_arrow().equals(import_table(tmp_path / "b", CLEAN).to_arrow())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace("\nZ", "\n\nZ").replace(",80,", ",80 m,"), "line 7: z is '80 m', which is not a"),
        (CLEAN.replace(",6,8,", ",6,-8,"), r"line 4: size \(length, width, height\) is \[6.0, -8.0, 2.5\]"),
        (CLEAN.replace(",3,2,80,", ",3,,80,"), "line 4: center"),
        (CLEAN.replace("eVTOL", ""), "line 4: category is missing"),
        (CLEAN.replace("2.5,1,0,0,0", "2.5,0,0,0,0"), "line 4: rotation"),
        (CLEAN.replace("2.5,1,0,0,0", "2.5,1,0,0"), "line 4: it has 18 cells"),
        (
            CLEAN.replace("0001,1,,,,,,,,,,,,1000.5", "0001,0,,,,,,,,,,,,900"),
            "line 3: fx is 900.0, but 1000.5 in line 2",
        ),
        (CLEAN.replace("1200,1200", "1200,"), "line 4: fy is missing"),
        (CLEAN.replace("Zürich,7", "Zürich,7.5"), "line 4: frame is 7.5"),
        (CLEAN.replace("Zürich,7", "Zürich,-7"), "line 4: frame is -7"),
        (CLEAN.replace("Zürich", ""), "line 4: sequence is empty"),
        (CLEAN.replace(",", ";").replace("2.5", "2,5"), "one decimal mark"),
        ("sequence;frame;category;x;y;z;length;width;height\ns;0;MAV;1,250;0;9;1;1;1", "decimals or thousands"),
        (CLEAN.replace("length", "l"), "needs the columns length"),
        (CLEAN.replace("fy", "FX"), "two columns named fx"),
        (HEADER, "has no rows"),
        ("", "no header"),
    ],
)
def test_import_reports_line_and_writes_nothing_on_invalid_file(tmp_path, text, message):
    with pytest.raises(LAA3DError, match=f"labels.csv.*{message}"):
        import_table(tmp_path, text)
    assert not (tmp_path / "ds").exists()


def test_import_rejects_other_encodings_and_corrupt_files(tmp_path):
    for name, data, message in [
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
        ("a.json", b'{"results": []}', "Expected `array`"),
        ("a.json", b'[{"a":' + b"[" * 100_000, "cannot be read as JSON"),
        ("a.xlsx", b"", "cannot be read as a workbook"),
    ]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(LAA3DError, match=message):
            import_table(tmp_path, tmp_path / name)


def test_import_warns_about_unused_columns(tmp_path, caplog):
    import_table(tmp_path, [CAMERA | make_box_row(confidence=0.5)])
    assert "not used: confidence" in caplog.text


RICH = [
    make_box_row(
        sequence="=1+1", track_id="007", split="train|val", weather="rain", tags='{"site":"a,b"}', keyframe=True
    ),
    make_box_row(0.1, 1 / 3, frame=2, sequence="=1+1", x1=1, y1=2, x2=3, y2=4, visibility=0.25, difficulty=2, k1=-0.1),
    make_empty_frame(3, "'-b", labelled=False, timestamp=1.7e9 + 0.001, image="a/b.jpg", source_id="x", reviewed=False),
    make_box_row(
        sequence="NA",
        aircraft_type="@quad",
        camera_x=1,
        camera_y=2,
        camera_z=3,
        camera_qw=1,
        camera_qx=0,
        camera_qy=0,
        camera_qz=0,
    ),
]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".arrow", ".json", ".jsonl"])
def test_all_fields_round_trip_through_each_file_format(tmp_path, suffix):
    ds = make_dataset(tmp_path / "first", RICH)
    write_table(tmp_path / f"t{suffix}", ds.to_arrow())
    again = import_table(tmp_path, tmp_path / f"t{suffix}")
    for table in ds.table_names:
        assert list(getattr(again, table)) == list(getattr(ds, table))
    assert again.get("frame", "=1+1/2").distortion.tolist() == [-0.1, 0, 0, 0, 0]
    assert again.get("frame", "=1+1/0").splits == ("train", "val")


def test_csv_export_escapes_formulas(tmp_path):
    write_table(tmp_path / "t.csv", make_dataset(tmp_path, RICH).to_arrow())
    with (tmp_path / "t.csv").open() as file:
        texts = [row[name] for row in csv.DictReader(file) for name in ("sequence", "aircraft_type")]
    assert "'=1+1" in texts
    assert not any(text.startswith(tuple("=@+-")) for text in texts)
    with pytest.raises(LAA3DError, match="exists already"):
        write_table(tmp_path / "t.csv", [make_box_row()])


def test_import_accepts_in_memory_tables(tmp_path):
    rows = [CAMERA | make_box_row(track_id=3), CAMERA | make_empty_frame(1), CAMERA | make_box_row(frame=2, track_id=4)]
    frame = pd.DataFrame(rows)
    expected = import_table(tmp_path, rows).to_arrow()
    assert expected["track_id"].to_pylist() == ["3", None, "4"]
    for source in (
        frame,
        frame.set_index(["sequence", "frame"]),
        frame.astype({"category": "category"}),
        pl.DataFrame(rows),
    ):
        assert import_table(tmp_path, source).to_arrow().equals(expected)


def test_import_resolves_images_relative_to_table_file(tmp_path):
    (tmp_path / "labels").mkdir()
    write_table(
        tmp_path / "labels/t.csv",
        [make_box_row(image="..\\pictures\\a.jpg"), make_box_row(frame=1, image=f"{tmp_path}/b.jpg")],
    )
    ds = import_table(tmp_path, tmp_path / "labels/t.csv")
    assert [sample.path for sample in ds.iter_frames()] == [f"{tmp_path}/pictures/a.jpg", f"{tmp_path}/b.jpg"]


def test_frame_numbers_use_last_digits_or_natural_order():
    names = ["cam2_0007.jpg", "cam2_0009.mp4", "cam2_0007.jpg", "b10_1.jpg", "b2_1.jpg", "cover.jpg", "1.jpg"]
    numbers = derive_frame_numbers(np.array([0, 0, 0, 1, 1, 2, 2]), *dictionary_encode(to_arrow(names)))
    assert numbers.tolist() == [7, 9, 7, 1, 0, 1, 0]
    unnumbered_first = dictionary_encode(to_arrow(["shot2.jpg", "shot.jpg", "shot10.jpg"]))  # as in a folder of footage
    assert derive_frame_numbers(np.zeros(3, np.int64), *unnumbered_first).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        (["1700000000.75.png", "1700000000.8.png", "1700000001.125.png"], [0, 1, 2]),
        (["12-00-58.jpg", "12-00-59.jpg", "12-01-00.jpg"], [0, 1, 2]),
        (["20240131_235958.jpg", "20240131_235959.jpg", "20240201_000000.jpg"], [0, 1, 2]),
        (["0.05.jpg", "0.1.jpg", "1.0.jpg"], [0, 1, 2]),
        (["shot1.9.exr", "shot1.10.exr", "shot1.12.exr"], [9, 10, 12]),
        (["drone_90m_000010.jpg", "drone_80m_000011.jpg", "drone_70m_000020.jpg"], [10, 11, 20]),
        (["img_1280x720_010.jpg", "img_640x360_020.jpg", "img_320x180_021.jpg"], [10, 20, 21]),
        (["vlcsnap-12h00m52s437.png", "vlcsnap-12h00m54s074.png", "vlcsnap-12h00m57s311.png"], [0, 1, 2]),
        (["1700000000.933367_rgb.png", "1700000001.033367_rgb.png", "1700000001.133367_rgb.png"], [0, 1, 2]),
        (["120050_000367.jpg", "120051_000112.jpg", "120052_000250.jpg"], [0, 1, 2]),
        (["clip_00m58s.jpg", "clip_00m59s.jpg", "clip_01m00s.jpg"], [0, 1, 2]),
        (["take2.1.png", "take2.6.png", "take2.11.png"], [1, 6, 11]),
        (["take_2.1.png", "take_2.6.png", "take_2.11.png"], [1, 6, 11]),
        (["part1_0007.jpg", "part2_0009.jpg", "part2_0012.jpg"], [7, 9, 12]),
        (["f93a-0007.jpg", "7be1-0009.jpg", "2c4d-0012.jpg"], [7, 9, 12]),
    ],
)
def test_frame_numbers_preserve_order_of_timestamp_ids(names, numbers):
    assert (
        derive_frame_numbers(np.zeros(3, np.int64), *dictionary_encode(to_arrow(names[::-1]))).tolist() == numbers[::-1]
    )


@pytest.mark.parametrize("formatted", [int, str])
def test_frame_lookup_reads_integers_consistently_per_sequence(tmp_path, formatted):
    ds = make_dataset(tmp_path, [make_box_row(frame=frame, source_id=str(frame + 1)) for frame in range(3)])

    def lookup_frames(*frames):
        return ds.read_results(
            pd.DataFrame([make_box_row(frame=formatted(frame)) for frame in frames])
        ).frame_indices.tolist()

    assert lookup_frames(0, 1, 2) == lookup_frames(1, 2, 3) == [0, 1, 2]
    with pytest.raises(LAA3DError, match="given by number, and others by source id"):
        lookup_frames(0, 1, 2, 3)


def test_frame_numbers_parse_fractional_seconds_per_sequence():
    names = ["0.05.jpg", "0.1.jpg", "0.15.jpg", "0.2.jpg", "0.10.jpg", "0.20.jpg"]
    assert derive_frame_numbers(np.array([0, 0, 0, 0, 1, 1]), *dictionary_encode(to_arrow(names)))[:4].tolist() == [
        0,
        1,
        2,
        3,
    ]


def test_frame_lookup_matches_source_ids_beyond_zero_padding(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(frame=frame, source_id=f"{frame + 1:02d}") for frame in range(12)])
    assert ds.read_results([make_box_row(frame=name) for name in ("09", "10", "11")]).frame_indices.tolist() == [
        8,
        9,
        10,
    ]


def test_frame_lookup_accepts_all_identifier_forms(tmp_path):
    rows = [
        make_box_row(sequence="0001", frame=f"{n:06d}.jpg", image=f"img/{n:06d}.jpg", sequence_source_id="A")
        for n in (3, 12)
    ]
    ds = make_dataset(tmp_path, rows)
    bare = {key: value for key, value in make_box_row().items() if key not in ("sequence", "frame")}
    for key in (
        {"sequence": "0001", "frame": 12},
        {"sequence": "0001", "frame": "000012"},
        {"sequence": "A", "frame": "000012.jpg"},
        {"frame": 12},
        {"image": "img\\000012.jpg"},
        {"image": "000012.jpg"},
        {"image": str(tmp_path / "img/000012.jpg")},
    ):
        assert ds.read_results([bare | key]).frame_indices.tolist() == [1]
    with pytest.raises(LAA3DError, match="'0001' without its zeros"):
        ds.read_results([make_box_row(sequence=1, frame=3)])
    with pytest.raises(LAA3DError, match="no frame has the image"):
        ds.read_results([bare | {"image": "other.jpg"}])


def test_frame_lookup_prefers_selected_split(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(sequence=f"{split}/a", split=split) for split in ("train", "val")])
    assert ds.select(split="val").read_results([make_box_row(sequence="a")]).frame_indices.tolist() == [1]
    with pytest.raises(LAA3DError, match="both train/a/0 and val/a/0"):
        ds.read_results([make_box_row(sequence="a")])


@pytest.mark.parametrize("seed", range(5))
def test_frame_lookup_handles_number_gaps(tmp_path, seed):
    rng = np.random.default_rng(seed)
    with DatasetWriter(tmp_path) as writer:
        for name in "abcde":
            writer.add_sequence(name)
            for number in rng.choice(30, rng.choice([0, 1, 9, 30]), replace=False).tolist():
                writer.add_frame(name, number, [])
    ds = LAA3D(tmp_path)
    row_of = {frame.token: row for row, frame in enumerate(ds.frame)}
    sequences, numbers = np.divmod(np.arange(5 * 32), 32)
    expected = [row_of.get(f"{'abcde'[s]}/{n - 1}", -1) for s, n in zip(sequences, numbers, strict=True)]
    assert find_frames_by_number(ds.selection.store, sequences, numbers - 1).tolist() == expected
