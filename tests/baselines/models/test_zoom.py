import cv2
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from laa3d_baselines import Detector, load_recipe, predict, train
from laa3d_baselines.data.catalog import Catalog, CatalogType
from laa3d_baselines.data.image_ops import PAD_VALUE
from laa3d_baselines.models import build_model
from laa3d_baselines.models.zoom import coding
from laa3d_baselines.models.zoom.estimate import Estimate
from laa3d_baselines.models.zoom.virtual_cameras import ImagePyramid, VirtualCameras, offsets_to_px
from laa3d_baselines.training.detection import build_detection_job
from laa3d_baselines.training.muon import orthogonalize_matrices
from laa3d_devkit import Boxes, Camera, sim
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.geometry import angle_between_deg, yaw_pitch_roll_deg_to_quaternion
from tests.baselines import toys, zooms

RANGES_M = {"MAV": 100.0, "eVTOL": 150.0, "Helicopter": 300.0}
TYPES = coding.TypeTable(Catalog(RANGES_M, tuple(CatalogType(name, None, toys.SIZES_M[name]) for name in toys.CLASSES)))
AMBIGUOUS_TYPES = coding.TypeTable(
    Catalog(RANGES_M, (CatalogType("MAV", "small", (0.4, 0.3, 0.1)), CatalogType("MAV", "large", (0.8, 0.6, 0.2))))
)
WIDE_CAMERA = Camera(300, 320, 330, 170, 640, 360, (-0.1, 0.02, 0.001, 0, 0))


def make_perfect_outputs(code, types):
    count = len(code["type"])
    return code | {
        "presence": np.full(count, 20.0),
        "type": 40.0 * np.eye(types)[code["type"]],
        "log_span": code["log_span"][:, None].repeat(types, 1),
        "log_size": code["log_size"][:, None].repeat(types, 1),
        "log_spread": np.full(count, -5.0),
    }


@pytest.mark.parametrize("mirrored", [False, True])
def test_crop_targets_round_trip(mirrored):
    rng = np.random.default_rng(0)
    boxes = toys.sample_boxes(rng, WIDE_CAMERA)
    boxes = boxes.replace(rotation=rng.normal(size=(3, 4)), size=boxes.size * rng.uniform(0.9, 1.1, (3, 3)))
    virtual_cameras = VirtualCameras.from_centers(boxes.center + 0.03 * boxes.size, 1.3 * boxes.size.max(axis=1))
    encoder_inputs = (boxes.mirror(), virtual_cameras.mirror()) if mirrored else (boxes, virtual_cameras)
    code = coding.encode_crop_targets(*encoder_inputs, TYPES, (96, 64))
    decoded = Estimate.from_outputs(make_perfect_outputs(code, 3), virtual_cameras, is_mirrored=mirrored).to_boxes(
        TYPES
    )
    assert list(decoded.category) == list(boxes.category) and decoded.score.min() > 0.9
    np.testing.assert_allclose(decoded.center, boxes.center, atol=1e-6)
    np.testing.assert_allclose(decoded.size, boxes.size)
    # The rotation is encoded relative to the virtual camera and decoded relative to the ray.
    off_deg = angle_between_deg(
        virtual_cameras.camera_R_virtual, VirtualCameras.from_centers(boxes.center, 1.0).camera_R_virtual
    )
    assert angle_between_deg(decoded.rotation, boxes.rotation) == pytest.approx(off_deg, abs=1e-3)


def test_rotation_code_keeps_axis_under_heading_ambiguity():
    headings = Rotation.from_rotvec([0.3, -0.8, 0.2]) * Rotation.from_euler("z", [[0], [180]], degrees=True)
    both = np.roll(headings.as_quat(), 1, axis=1)
    decoded = coding.decode_rotation(coding.encode_rotation(both).mean(axis=0, keepdims=True))
    assert angle_between_deg(decoded.repeat(2, 0), both).min() < 1e-3


@pytest.mark.parametrize("span_px", [20, 150])
def test_render_crops_matches_projected_offsets(span_px):
    """Near the corner of a lens that distorts."""
    image = np.full((360, 640, 3), PAD_VALUE, np.uint8)
    cv2.circle(image, (500, 270), span_px // 20, (255, 255, 255), -1)
    point_cam = WIDE_CAMERA.back_project([[500.5, 270.5]])
    virtual_cameras = VirtualCameras.from_centers(
        WIDE_CAMERA.back_project([[500 - 0.2 * span_px, 270 + 0.1 * span_px]]), span_px / 300
    )
    crop = ImagePyramid(image, WIDE_CAMERA).render_crops(virtual_cameras, (96, 64))[0, ..., 0] - float(PAD_VALUE)
    centroid_px = np.array([(crop * axis).sum() / crop.sum() + 0.5 for axis in np.mgrid[:64, :96][::-1]])
    assert centroid_px == pytest.approx(
        offsets_to_px(virtual_cameras.points_to_offsets(point_cam[:, None]), (96, 64))[0, 0], abs=0.6
    )


def decode_ambiguous_estimate(small_probability):
    """Decode an aircraft that spans 0.01 rad: a small drone at 40 m or a large one at 80 m."""
    return Estimate(
        np.array([20.0]),
        np.log([[small_probability, 1 - small_probability]]),
        np.array([[0.0, 0, 1]]),
        np.log([[0.01, 0.01]]),
        np.zeros((1, 2, 3)),
        np.log([0.003]),
        coding.encode_rotation(np.array([[1.0, 0, 0, 0]])),
    ).to_boxes(AMBIGUOUS_TYPES)


def test_type_ambiguity_lowers_score_and_increases_range_std():
    certain, ambiguous = decode_ambiguous_estimate(1 - 1e-9), decode_ambiguous_estimate(0.7)
    assert list(ambiguous.aircraft_type) == ["small"] and ambiguous.range_m == pytest.approx([40])
    assert decode_ambiguous_estimate(0.3).range_m == pytest.approx([80])
    assert certain.range_std_m == pytest.approx([2**0.5 * 0.003 * 40], rel=1e-3)
    assert ambiguous.range_std_m == pytest.approx([(0.3 * 40**2) ** 0.5], rel=1e-3)
    assert certain.score > 0.99 and ambiguous.score == pytest.approx([0.4 + 0.6 * 0.7], abs=0.01)


def test_orthogonalize_matrices_equalizes_singular_values():
    matrices = torch.randn(2, 40, 12, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.2, 1, 12)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalize_matrices(matrices) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    assert diagonal.min() > 0.6 and diagonal.max() < 1.25
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=1e-4, rtol=0)


def test_zoom_resumes_exactly_and_detects_without_types_or_keypoints(toy, tmp_path):
    recipe = zooms.make_tiny_recipe({"mosaic.frames": 2, "mosaic.size": [96, 64]})
    train(recipe, toy, tmp_path / "whole")
    train(recipe, toy, tmp_path / "broken", max_steps=1)
    train(recipe, toy, tmp_path / "broken", resume=True)
    toys.assert_same_weights(tmp_path / "whole/last.pt", tmp_path / "broken/last.pt")
    detector, tall = Detector.load(tmp_path / "whole", "cpu", "bf16"), WIDE_CAMERA.crop(0, 0, 21, 77)
    image = np.zeros((77, 21, 3), np.uint8)
    assert not len(detector(image, tall, min_score=0))
    detector.model.finder.network.by_class["heat"].bias.data += 5
    boxes = detector(image, tall, min_score=0)
    assert len(boxes) and np.all(np.diff(boxes.score) <= 0) and np.all(boxes.range_std_m > 0)


def test_zoom_with_keypoints_updates_all_heads_and_outputs_types(tmp_path):
    splits = [{"name": "train", "sequences": 2, "frames": 1}]
    ds = sim.simulate(tmp_path / "sim", "mini", splits=splits, image_size=(320, 180), workers=1)
    recipe = zooms.make_tiny_recipe({"model.keypoints": True, "train.weight_decay": 0.0, "data.val_split": "none"})
    first = toys.load_weights(train(recipe, ds, tmp_path / "run", max_steps=1).folder / "last.pt")
    last = toys.load_weights(train(recipe, ds, tmp_path / "run", resume=True).folder / "last.pt")
    heads = [name for name in last if name.startswith("inspector") and "backbone" not in name]
    assert any("keypoints" in name for name in heads) and not any(first[name].equal(last[name]) for name in heads)
    detector = Detector.load(tmp_path / "run")
    detector.model.finder.network.by_class["heat"].bias.data += 5
    results = predict(detector, ds, min_score=0)
    assert set(results["aircraft_type"].to_pylist()) <= set(sim.type_names()) and len(results)
    assert min(results["range_std_m"].to_pylist()) > 0


def test_zoom_trains_on_empty_frames(tmp_path):
    frames = [frame | {"boxes": Boxes([], [])} for frame in toys.generate_frames(["train"] * 3)]
    ds = toys.write_dataset(tmp_path / "empty", [*frames, *toys.generate_frames(["train"])])
    assert train(zooms.make_tiny_recipe({"train.batch_size": 1, "train.samples": 4}), ds, tmp_path / "run").step == 4


def test_flipped_crop_matches_its_targets(tmp_path):
    """The nose face is red, so the red pixels lie on the side that the encoded nose axis points to."""
    camera = Camera(300, 300, 96, 64, 192, 128)
    boxes = Boxes((0, 0, 8), (2, 1, 1), yaw_pitch_roll_deg_to_quaternion((140, 0, 0)), category="MAV")
    ds = toys.write_dataset(tmp_path / "one", [{"boxes": boxes, "camera": camera, "split": "train"}])
    recipe = zooms.make_tiny_recipe({"augment.photometric": False, "model.crops": 30, "model.clutter_share": 0})
    batch = build_detection_job(recipe, ds, pretrained=False).examples[[([0], np.random.default_rng(0))]]
    nose_x, crops = batch.code["rotation"][:, 3], batch.crops[: len(batch.code["type"])].float()
    red = (crops - torch.tensor(toys.COLORS[0])).abs().sum(-1).lt(30).sum(1)
    red_x = (red * torch.arange(64)).sum(1) / red.sum(1) + 0.5 - 64 * (0.5 + batch.code["offset"][:, 0])
    assert set(nose_x.sign().tolist()) == {-1, 1} and red_x.sign().equal(nose_x.sign())


def test_fine_tuning_on_type_subset_keeps_all_types(toy, tmp_path, caplog):
    first = train(zooms.make_tiny_recipe(), toy, tmp_path / "first", max_steps=2).folder
    frames = [item | {"boxes": item["boxes"][1:]} for item in toys.generate_frames(["train", "train", "val"])]
    subset, frozen_recipe = toys.write_dataset(tmp_path / "fewer", frames), zooms.make_tiny_recipe({"train.lr": 1e-12})
    assert {item.category for item in subset.annotation} == {"eVTOL", "Helicopter"}
    for max_steps in (1, 2):
        tuned = train(frozen_recipe, subset, tmp_path / "tuned", init=first, resume=True, max_steps=max_steps).folder
    assert list(Detector.load(tuned).model.types.category) == list(Detector.load(first).model.types.category)
    before, after = (toys.load_weights(item / "last.pt")["inspector.by_class.weight"] for item in (first, tuned))
    torch.testing.assert_close(after, before, atol=1e-9, rtol=0)
    assert before.abs().max() > 1e-6 and "reinitialized" not in caplog.text


def test_merge_checkpoint_types_ignores_class_name_case():
    large = CatalogType("mav", "large", (0.9, 0.6, 0.2))
    checkpoint_catalog = Catalog({"MAV": 100.0}, AMBIGUOUS_TYPES.catalog_types)
    tuned = Catalog({"mav": 100.0}, (large,)).merge_checkpoint_types(checkpoint_catalog)
    assert tuned.aircraft_types == (CatalogType("mav", "small", (0.4, 0.3, 0.1)), large)
    assert not build_model(zooms.make_tiny_recipe(), tuned, pretrained=False).get_incompatible_keys(checkpoint_catalog)


def test_fine_tuning_on_new_types_resets_only_type_head():
    one, other = (Catalog({"MAV": 100.0}, (CatalogType("MAV", name, (1, 1, 1)),)) for name in ("a", "b"))
    model = build_model(zooms.make_tiny_recipe(), one, pretrained=False)
    assert model.get_incompatible_keys(other) == {
        "inspector.by_class.weight",
        "inspector.by_class.bias",
    } and not model.get_incompatible_keys(one)
    assert not build_model(toys.make_tiny_recipe(), one, pretrained=False).get_incompatible_keys(other)


@pytest.mark.slow
def test_zoom_overfits_four_frames(tmp_path):
    ds = toys.write_dataset(tmp_path / "few", toys.generate_frames(["train"] * 4))
    no_augmentation = {f"augment.{name}": False for name in ("scale", "flip", "photometric")}
    fast = {"train.samples": 4 * 600, "train.batch_size": 4, "train.lr": 5e-3, "data.input_size": [192, 128]}
    results = predict(train(zooms.make_tiny_recipe(no_augmentation | fast), ds, tmp_path / "run").folder, ds)
    assert evaluate_detection(ds, results).ads > 80


@pytest.mark.slow
def test_full_size_zoom_recipe_trains_one_step(tmp_path):
    ds = toys.write_dataset(tmp_path / "few", toys.generate_frames(["train", "val"], sizes=[(1920, 1280)]), ".jpg")
    recipe = load_recipe("zoomlaa", {"model.pretrained": False, "train.batch_size": 1, "train.workers": 0})
    assert train(recipe, ds, tmp_path / "run", max_steps=1).step == 1
