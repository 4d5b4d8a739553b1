import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, DatasetWriter, LAA3DError
from laa3d_devkit.formats import import_dataset
from laa3d_devkit.media import write_image
from laa3d_devkit.tables.editor import DatasetEditor
from laa3d_devkit.tables.storage.edits import AnnotationEdit, Edit
from tests.scenes import CAMERA, make_box_row, make_dataset, make_empty_frame


def make_flight(z=50.0, size=(0.35, 0.35, 0.1), **fields):
    return [make_box_row(n, z=z, frame=n, size=size, **fields) for n in range(12)]


FAULTS = [
    (make_flight() * 2, "duplicate", "twice"),
    (make_flight(track_id=1) + make_flight(track_id=2), "duplicate", "twice"),
    ([*make_flight(), make_flight()[3]], "duplicate", "twice"),
    (make_flight(size=(350, 350, 100)), "unit", "millimeters"),
    (make_flight(size=(35, 35, 10)), "unit", "centimeters"),
    (make_flight(size=(1200, 1000, 400), category="Helicopter"), "unit", "centimeters"),
    (make_flight(z=50_000, size=(350, 350, 100), category="other"), "unit", "millimeters"),
    (make_flight(z=5000), "unit", "centimeters"),
    ([*make_flight(), make_box_row(z=50_000, frame=99)], "unit", "millimeters"),
    ([*make_flight(z=5000), *make_flight(sequence="t"), *make_flight(sequence="u")], "unit", "centimeters"),
    (make_flight(size=(0.0004, 0.0004, 0.0001)), "unit", "format has millimeters"),
    ([make_box_row(z=0.05)], "unit", "kilometers"),
    (make_flight(fx=24, fy=24), "unit", "millimeters"),
    (make_flight(fx=200, fy=200), "unit", "millimeters"),
    (make_flight(fx=0.52, fy=0.78, cx=0.5, cy=0.5), "unit", "normalized"),
]


@pytest.mark.parametrize(("rows", "rule", "message"), FAULTS)
def test_import_and_check_reject_implausible_labels(tmp_path, rows, rule, message):
    rows = [CAMERA | row for row in rows]
    with pytest.raises(LAA3DError, match=f"{message}.*--no-check-labels"):
        import_dataset("table", rows, tmp_path / "ds")
    assert not (tmp_path / "ds").exists()
    report = make_dataset(tmp_path / "ds", rows, check_labels=False).check()
    assert not report.ok
    assert any(each.rule == rule and message in each.message for each in report.findings)
    assert (
        len(
            make_dataset(tmp_path / "ds", [make_box_row(sequence="new")], append=True).select(sequence="new").annotation
        )
        == 1
    )


@pytest.mark.parametrize(
    "rows",
    [
        make_flight(z=20_000, size=(73, 80, 24), category="airliner"),
        make_flight(z=15_000, size=(12, 10, 4), category="Helicopter", fx=20_000, fy=20_000),
        make_flight(z=900),
        [*make_flight(), make_box_row(z=1500, frame=99, size=(0.35, 0.35, 0.1))],
        make_flight(z=0.4, size=(0.02, 0.02, 0.01), category="screw"),
        make_flight(fx=300, fy=300),
        make_flight() + make_flight(z=50.01),
    ],
)
def test_writer_accepts_extreme_but_real_labels(tmp_path, rows):
    assert make_dataset(tmp_path, rows).check().ok


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(
    ("field", "first", "second"),
    [
        ("sequence", "harbor", "Harbor"),
        ("sequence", "old harbor", "old\u00a0harbor"),
        ("sequence", "Zürich", "Zu\u0308rich"),
        ("track_id", "drone", "Drone"),
    ],
)
def test_writer_rejects_variant_of_identifier(tmp_path, append, field, first, second):
    rows = [make_box_row(frame=n, **{field: name}) for n, name in enumerate((first, first, second))]
    if append:
        make_dataset(tmp_path, rows[:2])
    with pytest.raises(LAA3DError, match="only in letter case") as error:
        make_dataset(tmp_path, rows[2:] if append else rows, append=append)
    assert repr(second) in str(error.value)


def test_check_reports_variant_of_sequence_name(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(sequence="harbor"), make_box_row(sequence="Harbor")], check_labels=False)
    assert [finding.rule for finding in ds.check().findings] == ["spelling"]
    assert len(make_dataset(tmp_path, [make_box_row(sequence="Harbor", frame=1)], append=True).sequence) == 2


@pytest.mark.parametrize("append", [False, True])
def test_writer_unifies_name_variants(tmp_path, append):
    def add_sequence(writer, name, split, weather, **names):
        writer.add_sequence(name, weather=weather)
        writer.add_frame(name, 0, Boxes((0, 0, 50), (1, 1, 1), **names), split=split)

    writer = DatasetWriter(tmp_path)
    add_sequence(writer, "a", "hold out", "rain", category="MAV", aircraft_type="quad")
    if append:
        writer.close()
        writer = DatasetWriter(tmp_path, append=True)
    add_sequence(writer, "b", "Hold  Out", "Rain ", category=" mav", aircraft_type="Quad ")
    writer.close()
    ds = LAA3D(tmp_path)
    assert (ds.splits, [each.name for each in ds.aircraft_type]) == (["hold out"], ["quad"])
    assert len(ds.select(split="hold out", weather="rain", category="MAV", aircraft_type="quad").annotation) == 2


def test_editor_applies_label_checks(tmp_path):
    make_dataset(tmp_path, [make_box_row(track_id="a", aircraft_type="quad"), make_empty_frame(1)])
    editor, label = (
        DatasetEditor(tmp_path),
        AnnotationEdit("mav ", (0, 0, 50), (1, 1, 1), track_id="a ", aircraft_type="Quad"),
    )
    for labels, message in (
        ((label, label), "duplicate"),
        ((AnnotationEdit("MAV", (0, 0, 50), (350, 350, 100)),), "millimeters"),
        ((AnnotationEdit("MAV", (0, 0, 50), (1, 1, 1), track_id="A"),), "letter case"),
    ):
        with pytest.raises(LAA3DError, match=message):
            editor.save(Edit("s", {1: labels}), editor.read("s").revision)
    editor.save(Edit("s", {1: (label,)}), editor.read("s").revision)
    assert {(a.category, a.track_id, a.aircraft_type) for a in LAA3D(tmp_path).annotation} == {("MAV", "a", "quad")}


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp"])
def test_check_finds_truncated_image(tmp_path, suffix):
    write_image(tmp_path / f"0{suffix}", np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8))
    content = (tmp_path / f"0{suffix}").read_bytes()
    (tmp_path / f"1{suffix}").write_bytes(content[: len(content) * 3 // 4])
    (tmp_path / f"2{suffix}").write_bytes(content + b"trailing data of a phone")
    rows = [make_box_row(-45, -30, frame=n, image=f"{n}{suffix}", image_width=96, image_height=64) for n in range(3)]
    assert {each.rule: each.tokens for each in make_dataset(tmp_path, rows).check().findings} == {
        "image-unreadable": ["s/1"]
    }


def test_append_rejects_redefined_aircraft_type(tmp_path):
    def append_type(size, **options):
        with DatasetWriter(tmp_path, append=True, **options) as writer:
            writer.add_aircraft_type("quad", "MAV", size=size, keypoints={"nose": (1, 0, 0)})

    for size in ((1, 1, 1), (1, 1, 1), None):
        append_type(size)
    with pytest.raises(LAA3DError, match=r"'quad' has the size.*--no-check-labels"):
        append_type((2, 2, 2))
    assert LAA3D(tmp_path).aircraft_type["quad"].size.tolist() == [1, 1, 1]
    append_type((2, 2, 2), check_labels=False)
    assert LAA3D(tmp_path).aircraft_type["quad"].size.tolist() == [2, 2, 2]
