import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.nn import functional

from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.data.image_ops import fit_camera
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.models import build_model
from laa3d_baselines.models.base import ModelInputs
from laa3d_baselines.models.center.coding import BoxCoder
from laa3d_baselines.models.center.decoder import decode_boxes, encode_cameras, find_peaks
from laa3d_baselines.models.center.depth import DEPTH_HEADS
from laa3d_baselines.models.center.loss import compute_focal_loss
from laa3d_baselines.models.center.network import CenterNetwork, Centers
from laa3d_baselines.models.center.rotation import ROTATION_CODERS
from laa3d_baselines.models.center.targets import encode_targets
from laa3d_devkit import Boxes, Camera, LAA3DError, sim
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.geometry import LEVEL, angle_between_deg
from tests.baselines import toys

RANGES_M = {"MAV": 100.0, "eVTOL": 150.0, "Helicopter": 300.0}
CAMERA = Camera(300, 300, 48, 32, 96, 64)
CELL = np.zeros((1, 2), int)


def make_coder(stride=4, flu=True, rotation="sincos"):
    return BoxCoder(toys.CLASSES, stride, flu, ROTATION_CODERS[rotation])


def make_labeled_image(boxes, camera=CAMERA, ignored_px=()):
    image, box2d = np.zeros((camera.height, camera.width, 3), np.uint8), boxes.box2d(camera)
    is_visible = ~np.isnan(box2d[:, 0])
    return LabeledImage(image, camera, boxes[is_visible], box2d[is_visible], np.reshape(ignored_px, (-1, 4)))


def decode_targets(box_coder, labeled_image):
    """Decode the targets as if they were the network's outputs."""
    targets = encode_targets(box_coder, [labeled_image])
    peaks, scores = find_peaks(targets.heatmap, encode_cameras([labeled_image.camera]), box_coder.stride)
    peaks, scores = Centers(*(values[scores == 1] for values in peaks)), scores[scores == 1]
    is_same_cell = (peaks.cell[:, None] == targets.centers.cell).all(-1) & (
        peaks.category[:, None] == targets.centers.category
    )
    code = {name: values[is_same_cell.nonzero()[:, 1]] for name, values in targets.code.items()}
    return decode_boxes(box_coder, code | peaks._asdict() | {"score": scores}, [labeled_image.camera], 0.5)[0]


@pytest.mark.parametrize(("size", "unified"), [((1920, 1280), 20), ((960, 640), 40)])
def test_unified_depth_uses_resized_focal_length(size, unified):
    camera, boxes = Camera(3200, 3200, 960, 640, 1920, 1280).resize(*size), Boxes((1, 2, 100), (1, 1, 1), LEVEL)
    code = make_coder().encode(boxes, camera, CELL)
    assert np.exp(code["log_depth"]) == pytest.approx([unified])
    assert make_coder().decode(code, camera, CELL).center[0] == pytest.approx([1, 2, 100])
    assert np.exp(make_coder(flu=False).encode(boxes, camera, CELL)["log_depth"]) == pytest.approx([100])


@pytest.mark.parametrize("rotation", ROTATION_CODERS)
def test_box_coder_round_trips_with_distortion(rotation):
    rng = np.random.default_rng(0)
    camera = Camera(700, 720, 610, 380, 1280, 720, (-0.2, 0.05, 0.001, -0.002, 0), skew=2)
    center = camera.back_project(rng.uniform(0, 1, (200, 2)) * [1280, 720], rng.uniform(2, 300, 200))
    boxes = Boxes(center, rng.uniform(0.1, 20, (200, 3)), rng.normal(size=(200, 4)))
    box_coder, cells = make_coder(rotation=rotation), rng.integers(0, 90, (200, 2))
    decoded = box_coder.decode(box_coder.encode(boxes, camera, cells), camera, cells)
    np.testing.assert_allclose(np.hstack([decoded.center, decoded.size]), np.hstack([center, boxes.size]), atol=1e-4)
    assert angle_between_deg(decoded.rotation, boxes.rotation).max() < 1e-4


def test_box_coder_rotation_is_allocentric():
    rotation = Rotation.from_euler("y", 30, degrees=True)
    rotated = np.roll((rotation * Rotation.from_quat(np.roll(LEVEL, -1))).as_quat(), 1)
    boxes = Boxes([(0, 0, 50), rotation.apply((0, 0, 50))], (1, 1, 1), [LEVEL, rotated])
    code = make_coder().encode(boxes, CAMERA, CELL)["rotation"]
    np.testing.assert_allclose(code, [[0, 0, 0, 0, 1, 1, 1, 1]] * 2, atol=1e-9)


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    splits = [{"name": "test", "sequences": 60, "frames": 2}]
    return sim.simulate(tmp_path_factory.mktemp("simulated"), "small", images=False, splits=splits)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [("monolaa-resnet152", {}), ("centernet-cpu", {}), ("monolaa-cpu", {"model.rotation": "quaternion"})],
)
def test_decoded_targets_score_above_99(simulated, recipe, changes):
    settings = toys.load_recipe(recipe, changes)
    box_coder = make_coder(settings.model.stride, settings.model.flu, settings.model.rotation)
    labeled_images = {
        s.token: make_labeled_image(s.boxes, fit_camera(s.camera, settings.data.input_size))
        for s in simulated.iter_frames()
    }
    results = {token: decode_targets(box_coder, labeled_image) for token, labeled_image in labeled_images.items()}
    assert evaluate_detection(simulated, results).ads > 99


def test_decoder_recovers_box_with_center_outside_image():
    boxes = Boxes((2, 0, 10), (2, 2, 1), LEVEL, category="eVTOL")
    assert not CAMERA.sees(boxes.center[0])
    assert decode_targets(make_coder(), make_labeled_image(boxes)).center[0] == pytest.approx([2, 0, 10], abs=1e-4)


@pytest.mark.parametrize("head", DEPTH_HEADS)
def test_depth_head_decodes_target_at_loss_minimum(head):
    """The last two lie beyond their class's range, as unified depths do through a short lens."""
    torch.manual_seed(0)
    depth, classes = torch.tensor([2.4, 17.0, 99.0, 140.0, 160.0, 420.0]), torch.tensor([0, 0, 0, 1, 0, 2])
    model = DEPTH_HEADS[head](1, list(RANGES_M.values()), 50)
    outputs = model(torch.zeros(6, 1), classes).detach().clone().requires_grad_()
    optimizer = torch.optim.Adam([outputs])
    for lr in np.geomspace(0.5, 0.002, 400):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        model.compute_loss(outputs, classes, depth.log()).sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.decode(outputs, classes).exp(), depth, rtol=0.02, atol=0)


def test_encode_targets_gives_tiny_box_one_unit_peak():
    targets = encode_targets(
        make_coder(), [make_labeled_image(Boxes((1, 1, 100), (0.01, 1, 1), LEVEL, category="eVTOL"))]
    )
    assert (targets.heatmap >= 1).nonzero().tolist() == [[0, 1, 35 // 4, 51 // 4]]
    assert (targets.heatmap.max(), targets.row_weights.sum()) == (1, pytest.approx(1))


def test_focal_loss_matches_centernet_and_skips_ignored_cells():
    heatmap, target = torch.tensor([0.8, 0.3, 0.4, 0.9]), torch.tensor([1, 0.5, 0, 0])
    expected = -(0.2**2) * math.log(0.8) - 0.5**4 * 0.3**2 * math.log(0.7) - 0.4**2 * math.log(0.6)
    assert compute_focal_loss(heatmap.logit(), target, torch.tensor([True, False, False, True])) == pytest.approx(
        expected
    )
    targets = encode_targets(make_coder(), [make_labeled_image(Boxes([], []), ignored_px=[5, 9, 11, 12])])
    assert targets.ignore_mask[0, 0].nonzero().tolist() == [[2, 1], [2, 2]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_focal_loss_is_finite_for_large_half_precision_logits(dtype):
    logits = torch.tensor([20, -20, 20, -20], dtype=dtype, requires_grad=True)
    loss = compute_focal_loss(logits, torch.tensor([1.0, 1, 0, 0]), torch.tensor(False))
    loss.backward()
    assert loss.item() == pytest.approx(40)
    assert logits.grad.tolist() == pytest.approx([0, -1, 1, 0], abs=1e-3)


@pytest.mark.parametrize("recipe", ["monolaa-cpu", "centernet-cpu", "center-dorn-cpu"])
@pytest.mark.parametrize("boxes", [Boxes([], []), Boxes((0, 0, 30), (1, 1, 1), category="MAV")], ids=["none", "bare"])
def test_gradients_are_finite_without_boxes_or_rotations(recipe, boxes):
    torch.manual_seed(0)
    model = build_model(toys.make_tiny_recipe(base=recipe), Catalog(RANGES_M), pretrained=False)
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(model.get_target_encoder()([make_labeled_image(boxes)]))
    sum(losses.values()).backward()
    assert losses["heatmap"] > 0 and losses["rotation"] == 0
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("flu", [True, False])
def test_focal_length_is_head_input_only_without_flu(flu):
    torch.manual_seed(0)
    model = build_model(toys.make_tiny_recipe({"model.flu": flu}), Catalog(RANGES_M), pretrained=False).eval()
    images = torch.randint(256, (1, 64, 96, 3), dtype=torch.uint8)
    with torch.no_grad():
        short, long = (model.detect(ModelInputs(images, [Camera(f, f, 48, 32, 96, 64)]), 0)[0] for f in (300, 900))
    assert np.allclose(long.center[:, 2], 3 * short.center[:, 2]) == flu
    assert np.array_equal(long.size, short.size) == flu


def test_sparse_head_features_match_dense_upsampling():
    torch.manual_seed(0)
    network: CenterNetwork = build_model(toys.make_tiny_recipe(), Catalog(RANGES_M), pretrained=False).network
    _, feature_maps = network(torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8))
    cell = torch.tensor([[0, 0], [11, 7], [5, 2], [6, 3]])
    centers = Centers(torch.tensor([0, 1, 1, 0]), torch.tensor([0, 1, 2, 0]), cell, torch.zeros(4))
    captured_features = []
    network.norms[-1].register_forward_pre_hook(lambda _, inputs: captured_features.append(inputs[0]))
    network.predict_at_centers(feature_maps, centers)
    dense = functional.interpolate(feature_maps[-1], (8, 12), mode="bilinear")
    torch.testing.assert_close(captured_features[0], dense[centers.image, :, cell[:, 1], cell[:, 0]])


def test_find_peaks_excludes_padding():
    heatmap = torch.zeros(1, 1, 8, 8)
    heatmap[0, 0, 1, 2], heatmap[0, 0, 1, 3], heatmap[0, 0, 6, 1] = 0.6, 0.5, 0.9
    peaks, scores = find_peaks(heatmap, encode_cameras([Camera(9, 9, 0, 0, 32, 18)]), 4)
    assert peaks.cell[scores > 0].tolist() == [[2, 1]]


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "test_efficientnet"])
@pytest.mark.parametrize("stride", [4, 8])
def test_backbone_accepts_variable_input_size(backbone, stride):
    model = build_model(
        toys.make_tiny_recipe({"model.backbone": backbone, "model.stride": stride}), Catalog(RANGES_M), pretrained=False
    )
    logits, _ = model.network(torch.zeros(1, 96, 224, 3, dtype=torch.uint8))
    assert logits.shape == (1, 3, 96 // stride, 224 // stride)
    sum(model(model.get_target_encoder()([make_labeled_image(Boxes([], []))] * 2)).values()).backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []  # DDP would wait for them


@pytest.mark.parametrize(
    ("backbone", "message"), [("resnet1888", "Did you mean 'resnet18'"), ("levit_conv_128s", "levit_conv_128s")]
)
def test_build_model_reports_unusable_backbone(backbone, message):
    with pytest.raises(LAA3DError, match=message):
        build_model(toys.make_tiny_recipe({"model.backbone": backbone}), Catalog(RANGES_M), pretrained=False)
