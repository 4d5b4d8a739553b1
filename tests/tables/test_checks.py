import json

import numpy as np
import pyarrow as pa
import pytest

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.media import write_image
from laa3d_devkit.tables.arrow import to_arrow
from tests.scenes import make_box_row, make_dataset


def get_findings(ds):
    return {finding.rule: finding.tokens for finding in ds.check().findings}


def make_flight(**changes):
    return [
        make_box_row(frame=n, **{"x": n, "track_id": 1, "timestamp": n / 10} | changes.get(f"at{n}", {}))
        for n in range(9)
    ]


def test_check_accepts_steady_track_with_gap(tmp_path):
    rows = [*make_flight(), *(make_box_row(n, frame=n, track_id=1) for n in (30, 31, 32))]
    assert get_findings(make_dataset(tmp_path, rows)) == {}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (make_flight(at4={"z": 80}), {"jump": ["s/4@0", "s/5@0"]}),
        (make_flight(at8={"z": 80}), {"jump": ["s/8@0"]}),
        (make_flight(at8={"size": (2, 3, 2)}), {"size-change": ["s/8@0"]}),
        (make_flight(at3={"timestamp": 0.2}), {"time-order": ["s/3"]}),
        ([*make_flight(), make_box_row(2.5, frame=2, track_id=1)], {"track-twice": ["s/2@1"]}),
        ([make_box_row(z=-9), make_box_row(x1=5, y1=0, x2=1, y2=9)], {"unseen": ["s/0@0"], "box2d": ["s/0@1"]}),
        ([make_box_row(image_width=None, image_height=None)], {"no-camera": ["s/0"]}),
    ],
)
def test_check_reports_tokens_for_each_rule(tmp_path, rows, expected):
    assert get_findings(make_dataset(tmp_path, rows)) == expected


def test_check_ignores_camera_motion_in_jump_rule(tmp_path):
    pose = {"camera_y": 0, "camera_z": 0, "camera_qw": 1, "camera_qx": 0, "camera_qy": 0, "camera_qz": 0}
    rows = [make_box_row(n - 20 * (n > 4), frame=n, track_id=1, camera_x=20 * (n > 4), **pose) for n in range(9)]
    assert get_findings(make_dataset(tmp_path, rows)) == {}


def test_check_reports_invalid_images(tmp_path):
    write_image(tmp_path / "0.png", np.zeros((1280, 1920, 3), np.uint8))
    write_image(tmp_path / "1.png", np.zeros((64, 96, 3), np.uint8))
    (tmp_path / "2.png").write_text("no image")
    ds = make_dataset(tmp_path, [make_box_row(frame=n, image=f"{n}.png") for n in range(4)])
    assert get_findings(ds) == {"image-size": ["s/1"], "image-unreadable": ["s/2"], "image-missing": ["s/3"]}
    assert not ds.check().ok
    assert ds.check(images=False).ok
    assert ds.select(frame=0).check().ok


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("frame", np.array([5]), {"reference": ["row 0"]}),
        ("size", np.array([[1.0, -1, 1]]), {"value": ["s/0@0"]}),
        ("rotation", np.array([[2.0, 0, 0, 0]]), {"value": ["s/0@0"]}),
    ],
)
def test_check_detects_externally_modified_tables(tmp_path, column, values, expected):
    make_dataset(tmp_path, [make_box_row()])
    path = next(tmp_path.glob("tables/*/annotation.arrow"))
    table = pa.ipc.open_file(path.read_bytes()).read_all()
    table = table.set_column(table.schema.get_field_index(column), column, to_arrow(values))
    path.unlink()
    with pa.ipc.new_file(str(path), table.schema) as file:
        file.write_table(table)
    with pytest.raises(LAA3DError, match=r"annotation\.arrow is corrupt: it has changed"):
        get_findings(LAA3D(tmp_path))
    manifest = json.loads((tmp_path / "laa3d.json").read_text())
    del manifest["checksums"]
    (tmp_path / "laa3d.json").write_text(json.dumps(manifest))
    assert get_findings(LAA3D(tmp_path)) == expected
