import pickle
from functools import partial

import numpy as np
import pytest

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.formats.laa3d import nose_inference
from laa3d_devkit.formats.laa3d.nose_axis import get_nose_axes, require_same_nose_axes
from tests.formats.laa3d.test_laa3d_layout import make_records, save


def open_split(root, split, **options):
    return LAA3D(root, split=split, image_size="64x48", **options)


def write_noisy_results(path, source):
    rng, results = np.random.default_rng(3), []
    for record in source:
        boxes = record["annos"]["box"].copy()
        boxes[:, 6:] += rng.normal(0, 0.2, (len(boxes), 3))
        results.append(
            {
                "seq_id": record["seq_id"],
                "frame_id": record["frame_id"],
                "pred_box9d": np.column_stack([boxes, np.zeros(len(boxes))]),
                "pred_name": record["annos"]["coarse_class"],
                "confidence": rng.uniform(size=len(boxes)),
            }
        )
    path.write_bytes(pickle.dumps(results))
    return path


@pytest.mark.parametrize("train_sequence", ["0", "v"])
@pytest.mark.parametrize(("val_options", "expected_axis"), [({"frames": 1}, "x"), ({"nose": "-y"}, "-y")])
def test_score_is_independent_of_other_splits(val_options, expected_axis, train_sequence, tmp_path):
    val, train = (
        make_records("v", **val_options),
        make_records(train_sequence, nose="y", tracks=40, frames=10, seed=1)[5:],
    )
    results = write_noisy_results(tmp_path / "result.pkl", val)
    alone = open_split(save(tmp_path / "alone", val=val), "val")
    combined = open_split(save(tmp_path / "combined", val=val, train=train), "val")
    import_dataset("laa3d", tmp_path / "alone", tmp_path / "appended", image_size="64x48")
    append = partial(import_dataset, "laa3d", save(tmp_path / "more", train=train), tmp_path / "appended", append=True)
    if train_sequence == "v":
        with pytest.raises(LAA3DError, match=f"sequence 'v'.*--nose-axis {expected_axis}"):
            append()
        append(nose_axis=expected_axis)
    else:
        append()
    expected_ads = evaluate_detection(alone, results, format="laa3d").ads
    assert 50 < expected_ads < 99
    for dataset in (combined, LAA3D(tmp_path / "appended", split="val")):
        assert get_nose_axes(dataset.selection) == [expected_axis]
        assert evaluate_detection(dataset, results, format="laa3d").ads == pytest.approx(expected_ads, abs=1e-9)


def test_sampling_is_independent_of_other_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(nose_inference, "_MAX_SAMPLED_BOXES", 40)
    val = make_records("b", nose="y") + make_records("c", nose="-x")
    for name, splits in {"alone": {}, "combined": {"train": make_records("a")}}.items():
        assert get_nose_axes(open_split(save(tmp_path / name, val=val, **splits), "val").selection) == ["y"]


def test_get_nose_axes_rejects_a_subset_split_with_another_axis(tmp_path):
    val = make_records(nose="y")
    root = save(tmp_path / "src", val=val, val2=val[::2], val4=val[::4])
    for split in ("val", "val2"):
        assert get_nose_axes(open_split(root, split).selection) == ["y"]
    with pytest.raises(LAA3DError, match=r"val4 shares the sequence 'a'.*--nose-axis"):
        get_nose_axes(open_split(root, "val4").selection)
    assert get_nose_axes(open_split(root, "val4", nose_axis="y").selection) == ["y"]


def test_require_same_nose_axes_rejects_only_differing_axes(tmp_path):
    root = save(
        tmp_path / "src",
        train=make_records(nose="y"),
        val=make_records("b", frames=1),
        test=make_records("c", nose="y"),
    )
    train, val, test = (open_split(root, split) for split in ("train", "val", "test"))
    require_same_nose_axes(train, test)
    with pytest.raises(LAA3DError, match="y in the training data, but x in the validation data"):
        require_same_nose_axes(train, val)


def test_exported_split_keeps_its_sidecar_beside_a_foreign_split(flights, tmp_path):
    export_dataset("laa3d", original := flights.select(split="val"), tmp_path / "out")
    combined = LAA3D(save(tmp_path / "out", train=make_records("new", nose="y")), image_size="64x48")
    val = combined.select(split="val")
    assert [(frame.token, frame.timestamp) for frame in val.frame] == [
        (frame.token, frame.timestamp) for frame in original.frame if frame.labelled
    ]
    assert evaluate_detection(val, original.to_arrow()).ads == pytest.approx(100, abs=1e-3)
    assert get_nose_axes(combined.select(split="train").selection) == ["y"]


def test_import_rejects_a_sidecar_that_matches_no_record(flights, tmp_path):
    export_dataset("laa3d", flights.select(split="test"), tmp_path / "out")
    with pytest.raises(LAA3DError, match="Keep export_id"):
        LAA3D(save(tmp_path / "out", test=make_records()))


def test_open_rejects_a_nose_axis_that_differs_from_the_imported_one(tmp_path):
    import_dataset("laa3d", save(tmp_path / "src", val=make_records(nose="y")), tmp_path / "ds")
    assert len(LAA3D(tmp_path / "ds", nose_axis="+Y").frame) == 4
    with pytest.raises(LAA3DError, match="imported with the nose axis y, so nose_axis='x'"):
        LAA3D(tmp_path / "ds", nose_axis="x")
