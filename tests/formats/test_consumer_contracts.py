"""Exports, read in the way that their consumers' loaders read them."""

import ast
import json
import pickle
import re
import shutil

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset
from tests.formats.laa3d.test_laa3d_layout import make_records, save


def write_frames(root, sizes_px, category="MAV"):
    with DatasetWriter(root) as writer:
        for number, (width, height) in enumerate(sizes_px):
            boxes = Boxes([[0, 0, 9]], (1, 2, 3), category=category)
            writer.add_frame("a", number, boxes, Camera(900, 900, width / 2, height / 2, width, height), split="val")
    return LAA3D(root)


def test_laa3d_export_has_the_keys_of_both_loaders(flights, tmp_path):
    export_dataset("laa3d", flights, root := tmp_path / "out")
    box_count = 0
    for record in pickle.loads((root / "train_info.pkl").read_bytes()):
        real_image_path = root / "train/images" / record["seq_id"] / record["frame_id"]
        assert real_image_path.is_file()
        assert root / record["relative_im_path"] == real_image_path
        assert isinstance(record["setting_id"], str)
        assert 0 < record["brightness"] < 250
        box_count += len(record["annos"]["box"][record["annos"]["diff"] < 6])
    assert box_count == len(flights.select(split="train").annotation) == 27

    shutil.rmtree(root / "laa3d_sidecar")
    for sequence in LAA3D(root).sequence:
        assert (sequence.domain, set(sequence.tags)) == ("real", {"nose_axis"})


@pytest.mark.parametrize(
    ("sizes_px", "category", "expected_pattern"),
    [
        ([(1920, 1080)], "MAV", r"IM_SIZE: \[1920, 1080\] for the first.*IM_SIZE: \[1280, 720\] for the second\.$"),
        ([(960, 600)], "bird", r"IM_SIZE: \[640, 400\] for the second. Set CLASS_NAMES: \['bird'\]"),
        ([(640, 480), (1280, 720)], "eVTOL", r"640x480, 1280x720, but IM_SIZE holds one size"),
    ],
)
def test_laa3d_export_reports_the_loader_settings(sizes_px, category, expected_pattern, tmp_path):
    notes = export_dataset("laa3d", write_frames(tmp_path / "ds", sizes_px, category), tmp_path / "out")
    (note,) = (note for note in notes if "assumes 1920x1080" in note)
    assert re.search(expected_pattern, note)


def test_omni3d_stats_resolve_every_annotation(flights, tmp_path):
    (note,) = (note for note in export_dataset("omni3d", flights, tmp_path / "out") if "CATEGORY_NAMES" in note)
    names = ast.literal_eval(re.search(r"CATEGORY_NAMES: (\[.*?\])", note)[1])
    stats = json.loads((tmp_path / "out/Omni3D/stats.json").read_text())
    name_by_id = {stats["categories"][stats["category_names"].index(name)]["id"]: name for name in names}
    annotations = json.loads((tmp_path / "out/Omni3D/LAA3D_train.json").read_text())["annotations"]
    assert len(annotations) == 27
    assert [name_by_id[each["category_id"]] for each in annotations] == [each["category_name"] for each in annotations]
    namespace = {}
    exec(f"def get_categories(dataset):\n    {re.search('`(if .*)`', note)[1]}", namespace)
    assert namespace["get_categories"]("LAA3D_val") == {"MAV", "eVTOL", "Helicopter"}


@pytest.mark.parametrize("directory", ["models", "models_eval"])
def test_bop_meshes_have_outward_vertex_normals(directory, tmp_path):
    export_dataset("bop", write_frames(tmp_path / "ds", [(640, 480)]), root := tmp_path / "out")
    header, body = (root / directory / "obj_000001.ply").read_text().split("end_header\n")
    assert re.findall(r"property float (\w+)", header) == ["x", "y", "z", "nx", "ny", "nz"]
    vertex_count, lines = int(re.search(r"element vertex (\d+)", header)[1]), body.splitlines()
    points_mm, normals = np.hsplit(np.loadtxt(lines[:vertex_count]), 2)
    faces = np.loadtxt(lines[vertex_count:], int)[:, 1:]
    first, second, third = points_mm[faces].swapaxes(0, 1)
    areas = np.cross(second - first, third - first) / 2
    assert (areas * first).sum() / 3 == pytest.approx(1000 * 2000 * 3000)  # the volume, positive if wound outward
    for corner in range(3):
        np.testing.assert_allclose(normals[faces[:, corner]], areas / np.linalg.norm(areas, axis=1, keepdims=True))
    assert json.loads((root / directory / "models_info.json").read_text())["1"]["size_y"] == 2000
    expected_camera = {"fx": 900, "fy": 900, "cx": 320, "cy": 240, "width": 640, "height": 480, "depth_scale": 1}
    assert json.loads((root / "camera.json").read_text()) == expected_camera


def append_earlier_sequence(root):
    with DatasetWriter(root, append=True) as writer:
        boxes = Boxes([[0, 0, 9], [3, 0, 9]], (0.1, 0.1, 0.1), category=["MAV", "Airship"], track_id=["1", None])
        writer.add_frame("!first", 0, boxes, Camera(100, 100, 32, 24, 64, 48), split="train")


@pytest.mark.parametrize(
    ("format", "pattern"),
    [("coco", "annotations/*.json"), ("omni3d", "Omni3D/*.json"), ("nuscenes", "v1.0-laa3d/*.json")],
)
def test_exported_records_are_unchanged_by_an_append(flights, format, pattern, tmp_path):
    def export_records(name):
        export_dataset(format, LAA3D(tmp_path / "ds", split="val"), tmp_path / name, images="none")
        documents = {path.name: json.loads(path.read_text()) for path in (tmp_path / name).glob(pattern)}
        return {
            (file_name, json.dumps(record))
            for file_name, document in documents.items()
            for table in ([document] if isinstance(document, list) else document.values())
            if isinstance(table, list)
            for record in table
        }

    shutil.copytree(flights.root, tmp_path / "ds")
    records_before = export_records("before")
    append_earlier_sequence(tmp_path / "ds")
    records_after = export_records("after")
    assert len(records_before) > 30
    assert records_before == {record for record in records_after if "Airship" not in record[1]}


def test_nuscenes_export_interpolates_missing_timestamps(tmp_path):
    with DatasetWriter(tmp_path / "ds") as writer:
        for number, timestamp in enumerate([None, 1000.0, None, 1000.08, None]):
            writer.add_frame("a", number, [], Camera(900, 900, 320, 240, 640, 480), timestamp=timestamp)
    export_dataset("nuscenes", LAA3D(tmp_path / "ds"), tmp_path / "out")
    samples = json.loads((tmp_path / "out/v1.0-laa3d/sample.json").read_text())
    assert [sample["timestamp"] - 10**9 for sample in samples] == [-100_000, 0, 40_000, 80_000, 180_000]


@pytest.mark.parametrize("format", ["coco", "nuscenes", "bop"])
def test_exported_ids_survive_a_pickle_added_to_a_cached_layout(format, tmp_path):
    root = save(tmp_path / "src", val=make_records("v"))
    export_dataset(format, LAA3D(root, split="val", image_size="64x48"), tmp_path / "out")
    save(root, train=make_records("a", seed=1))
    dataset = LAA3D(root, split="val", image_size="64x48")
    assert evaluate_detection(dataset, tmp_path / "out", format=format).ads == pytest.approx(100, abs=0.01)


def test_bop_obj_ids_are_unchanged_by_an_append(flights, tmp_path):
    shutil.copytree(flights.root, tmp_path / "ds")
    export_dataset("bop", LAA3D(tmp_path / "ds", split="test"), tmp_path / "out", images="none")
    append_earlier_sequence(tmp_path / "ds")
    dataset = LAA3D(tmp_path / "ds", split="test")
    results = dataset.read_results(tmp_path / "out/test", "bop")
    assert results.to_arrow()["category"].to_pylist() == [each.category for each in dataset.annotation]
    np.testing.assert_allclose(results.boxes.size, [each.size for each in dataset.annotation])
