import itertools
import math

import numpy as np
import pytest
import torch
from torchvision.ops import generalized_box_iou, sigmoid_focal_loss

from laa3d_baselines.models.base import ModelInputs
from laa3d_baselines.models.common import box_ops
from laa3d_baselines.models.common.targets import encode_box_targets
from laa3d_baselines.models.detr.attention import STRIDES, DeformableAttention
from laa3d_baselines.models.detr.decoder import decode_predictions
from laa3d_baselines.models.detr.depth import DepthBins
from laa3d_baselines.models.detr.heads import ANGLE_BIN_COUNT, Box3DHead, encode_angles
from laa3d_baselines.models.detr.loss import compute_depth_map_loss, compute_detr_losses, compute_dice_loss
from laa3d_baselines.models.detr.matcher import compute_amodal_boxes, compute_focal_terms, match_queries
from laa3d_baselines.models.detr.network import DetrOutputs
from laa3d_baselines.training.distributed import init_distributed
from laa3d_baselines.training.optimization import TrainStep
from laa3d_devkit import Boxes
from laa3d_devkit.geometry import LEVEL
from tests.baselines import toys
from tests.baselines.methods import (
    CAMERA,
    CATALOG,
    DETRS,
    assert_same_poses,
    build_tiny_model,
    generate_varied_images,
    make_labeled_image,
    make_tiny_recipe,
)

BINS = DepthBins(4, 100.0)  # edges at 0, 10, 30, 60 and 100


def make_perfect_predictions(targets):
    """Build one exact query per box, for images with three boxes each."""
    bins, residuals_rad = encode_angles(targets.angles_rad)
    one_hot = torch.eye(ANGLE_BIN_COUNT)[bins]
    predictions = {
        "logits": 40 * torch.eye(3)[targets.category] - 20,
        "center_px": targets.points_px[:, 0],
        "box_px": compute_amodal_boxes(targets),
        "log_size": targets.size_m.log(),
        "angle_logits": 40 * one_hot,
        "angle_residuals_rad": one_hot * residuals_rad[..., None],
        "log_depth": targets.log_depth,
        "log_scale": torch.zeros(len(bins)),
    }
    return {name: values.unflatten(0, (-1, 3)).flip(1) for name, values in predictions.items()}


def test_perfect_predictions_have_zero_loss_and_decode_to_pose():
    labeled_images = list(generate_varied_images())
    targets = encode_box_targets(CATALOG, labeled_images)
    predictions = make_perfect_predictions(targets)
    losses = compute_detr_losses(DetrOutputs([predictions], torch.zeros(2, 5, 12, 20), []), targets, BINS, 3)
    assert {name for name, loss in losses.items() if loss > 1e-5} == {"depth_map"}
    detections = decode_predictions(
        predictions, toys.CLASSES, [labeled_image.camera for labeled_image in labeled_images], 0.1
    )
    for boxes, labeled_image in zip(detections, labeled_images, strict=True):
        assert_same_poses(boxes, labeled_image.boxes)
        assert boxes.score == pytest.approx([1 / math.e] * 3)


def test_deformable_attention_samples_at_offsets():
    """Bilinear sampling of a coordinate ramp returns the sampling position."""
    torch.manual_seed(0)
    attention, grids = DeformableAttention(4, 2), [torch.Size([256 // item, 384 // item]) for item in STRIDES]
    for layer in attention.value, attention.out:
        layer.weight.data, layer.bias.data = torch.eye(4), torch.zeros(4)
    offsets_cells, logits = torch.rand(2, 4, 4, 2) - 0.5, torch.randn(2, 16)
    attention.offsets.bias.data, attention.weights.bias.data = offsets_cells.flatten(), logits.flatten()
    cells_px = [
        ((column + 0.5) * stride, (row + 0.5) * stride) * 2
        for (rows, columns), stride in zip(grids, STRIDES, strict=True)
        for row, column in itertools.product(range(rows), range(columns))
    ]
    tokens, reference_points_px = (
        torch.tensor([cells_px]) + torch.tensor([0, 1000]).view(2, 1, 1),
        64 + 128 * torch.rand(2, 5, 2),
    )
    shift_px = (logits.softmax(1).view(2, 4, 4, 1) * offsets_cells * torch.tensor(STRIDES).view(4, 1, 1)).sum((1, 2))
    expected = reference_points_px.tile(2) + shift_px.flatten() + torch.tensor([0, 1000]).view(2, 1, 1)
    torch.testing.assert_close(attention(torch.zeros(2, 5, 4), reference_points_px, tokens, grids), expected)


def test_giou_and_focal_loss_match_torchvision():
    torch.manual_seed(0)
    first, second = (box_ops.build_boxes(30 * torch.rand(count, 2), 20 * torch.rand(count, 2)) for count in (7, 9))
    torch.testing.assert_close(
        box_ops.compute_iou(first[:, None], second, generalized=True), generalized_box_iou(first, second)
    )
    logits = 4 * torch.randn(20)
    torch.testing.assert_close(
        compute_focal_terms(logits), [sigmoid_focal_loss(logits, 0 * logits + item) for item in (1, 0)]
    )


def test_match_queries_is_optimal_within_each_group():
    boxes = Boxes([(-0.5, 0, 30), (0.5, 0, 30)], (1, 1, 1), LEVEL, category="MAV")  # at x = 43 and 53
    targets = encode_box_targets(CATALOG, [make_labeled_image(Boxes([], [])), make_labeled_image(boxes)])
    center_px = torch.tensor([[x, 32.0] for x in (47, 90, 38, 5, 53, 43)]).expand(2, -1, -1)
    predictions = {"center_px": center_px, "box_px": box_ops.build_boxes(center_px, 10), "logits": torch.zeros(2, 6, 3)}
    assert torch.stack(match_queries(predictions, targets, 3), 1).tolist() == [[0, 2], [1, 0], [0, 5], [1, 4]]


def test_depth_bins_widen_linearly():
    assert BINS.to_index(torch.tensor([0, 9.9, 10.1, 29, 31, 59, 61, 99, 500])).tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 3]
    assert BINS.compute_centers_m(torch.device("cpu")).tolist() == [5, 20, 45, 80]


def test_depth_map_and_region_targets_prefer_nearer_box():
    # Unified depths of 21 and 64 m. The near box spans x from 51 to 57, and the far one from 35 to 61.
    boxes = Boxes([(0.2, -0.3, 10), (0, -0.8, 30)], [(0.01, 0.2, 0.1), (0.01, 2.6, 0.5)], LEVEL, category="MAV")
    targets = encode_box_targets(CATALOG, [make_labeled_image(boxes)])
    expected = torch.full((1, 4, 6), 4)
    expected[0, 1, 2:4] = torch.tensor([3, 1])
    logits = 40 * torch.eye(5)[expected].permute(0, 3, 1, 2)
    assert (
        compute_depth_map_loss(logits, targets, BINS) < 1e-6
        and compute_dice_loss((expected < 4)[:, None] * 1.0, 16, targets) == 0
    )
    expected_loss = 0.25 * 0.8**2 * math.log(5) * (2 * 13 + 22) / (2 * 13)
    assert compute_depth_map_loss(0 * logits, targets, BINS).item() == pytest.approx(expected_loss)


@pytest.mark.parametrize(("averaged", "depth_m"), [(True, (2 * 100 / 16 + 32 + 50) / 3), (False, 32 + 32)])
def test_box_3d_head_averages_or_corrects_geometric_depth(averaged, depth_m):
    head = Box3DHead(8, BINS, averages_depths=averaged)
    for weight in head.parameters():
        weight.data.zero_()
    head.depth[-1].bias.data[0] = math.log(2)
    predictions_2d = {
        "center_px": torch.tensor([[[24.0, 8]]]),
        "box_px": torch.tensor([[[0.0, 0, 30, 20]]]),
    }  # 640 x 1 m / 20 px
    depth_map_m = torch.tensor([[[[9.0, 50], [9, 9]]]])
    assert head(torch.zeros(1, 1, 8), predictions_2d, depth_map_m)["log_depth"].exp().item() == pytest.approx(depth_m)


@pytest.mark.parametrize("method", DETRS)
def test_first_query_group_is_independent_of_other_groups_and_padding(method):
    model, narrow = build_tiny_model(method), CAMERA.crop(0, 0, 64, 64)
    images = torch.randint(256, (1, 64, 96, 3), dtype=torch.uint8)
    images[:, :, 64:] = 114
    with torch.no_grad():
        training_layers, inference_layers = model.network(images).layers, model.eval().network(images).layers
        padded, unpadded = (model.detect(ModelInputs(item, [narrow]), 0)[0] for item in (images, images[:, :, :64]))
    assert ["log_depth" in item for item in inference_layers] == [False] * 2 * (method == "monodgp") + [True] * 2
    torch.testing.assert_close(inference_layers[-1], {name: item[:, :8] for name, item in training_layers[-1].items()})
    assert 0 < len(unpadded) < 8 and np.array_equal(padded.center, unpadded.center)


def test_weight_decay_skips_reference_points():
    model = build_tiny_model("monodetr")
    train_step, before = (
        TrainStep(model, make_tiny_recipe("monodetr").train, init_distributed()),
        model.network.first_centers.clone(),
    )
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    train_step.update_weights(1.0)
    assert torch.equal(model.network.first_centers, before)
