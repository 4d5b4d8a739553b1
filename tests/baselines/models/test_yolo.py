import math

import numpy as np
import pytest
import torch

from laa3d_baselines import train
from laa3d_baselines.data.catalog import Catalog, CatalogType, TypeColumns
from laa3d_baselines.models.base import ModelInputs
from laa3d_baselines.models.common import box_ops
from laa3d_baselines.models.common.targets import encode_box_targets
from laa3d_baselines.models.yolo import assignment, decoder, loss
from laa3d_baselines.models.yolo.network import AnchorGrid, Predictor
from laa3d_baselines.models.yolo.pnp import solve_cuboid_poses
from laa3d_devkit import Boxes, Camera, LAA3DError
from laa3d_devkit.geometry import LEVEL, angle_between_deg, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.geometry.pnp import solve_pnp
from tests.baselines import toys
from tests.baselines.methods import (
    CAMERA,
    CATALOG,
    YOLOS,
    assert_same_poses,
    build_tiny_model,
    generate_varied_images,
    make_labeled_image,
    make_tiny_recipe,
)


def make_anchor_grid(strides, per_cell=1):
    return AnchorGrid.from_feature_maps(
        [torch.zeros(1, 1, 64 // item, 96 // item) for item in strides], strides, per_cell
    )


def make_flat_targets(*rectangles_px):
    """Build thin boxes that face the camera from their center, width and height in pixels."""
    x, y, width, height = np.array(rectangles_px, float).T
    center_m = CAMERA.back_project(np.column_stack([x, y]), 30)
    boxes = Boxes(center_m, np.column_stack([0 * x + 1e-3, width / 10, height / 10]), LEVEL, category="MAV")
    return encode_box_targets(CATALOG, [make_labeled_image(boxes)])


def list_assigned_cells(assignment_mask, anchors):
    return [{tuple(item) for item in torch.cat(anchors, 1)[row].tolist()} for row in assignment_mask]


def make_perfect_outputs(model, targets):
    """Return network outputs with the ground truth at the assigned anchors and background elsewhere."""
    with torch.no_grad():
        outputs, anchors = model.network(targets.images)
    assignment_mask = model.assign(outputs, anchors, targets)
    gt_indices, anchor_index = assignment_mask.nonzero().T
    exact_outputs = {
        "objectness": torch.full((len(targets.image),), 20.0),
        "aircraft_type": 40 * torch.eye(4)[targets.aircraft_type] - 20,
        "box_px": targets.box_px,
        "points_px": targets.points_px,
        "center_px": targets.points_px[:, 0],
        "log_depth": targets.log_depth,
        "rotation": targets.ray_R_body.mT[:, :2].flatten(1),
    }
    outputs["objectness"].fill_(-20)
    for name, values in outputs.items():
        values[targets.image[gt_indices], anchor_index] = exact_outputs[name][gt_indices]
    return outputs, anchors, assignment_mask


@pytest.mark.parametrize("method", YOLOS)
def test_perfect_outputs_have_zero_loss_and_decode_to_pose(method):
    model, labeled_images = build_tiny_model(method), list(generate_varied_images())
    targets = model.get_target_encoder()(labeled_images)
    outputs, anchors, assignment_mask = make_perfect_outputs(model, targets)
    assert max(model.compute_losses(outputs, anchors, targets, assignment_mask).values()) < 1e-3
    model.network.forward = lambda _: (outputs, anchors)
    for boxes, labeled_image in zip(
        model.detect(ModelInputs(targets.images, [item.camera for item in labeled_images]), 0.5),
        labeled_images,
        strict=True,
    ):
        assert_same_poses(boxes, labeled_image.boxes)


def test_pnp_uses_size_of_predicted_type():
    """A type of twice the size doubles the range. Coincident points give no box."""
    catalog_type = CATALOG.aircraft_types[0]
    catalog = Catalog(CATALOG.ranges_m, (catalog_type, CatalogType("MAV", "big", (2.4, 2, 1.2))))
    points_px = encode_box_targets(
        catalog, [make_labeled_image(Boxes((1, 0, 20), catalog_type.size_m, LEVEL, category="MAV"))]
    ).points_px
    points_px = np.concatenate([points_px, np.ones((1, 9, 2)), points_px])
    rows = {"points_px": points_px, "aircraft_type": np.array([0.0, 0, 1]), "score": np.array([0.9, 0.8, 0.7])}
    boxes = decoder.decode_keypoint_boxes(rows, TypeColumns(catalog), CAMERA)
    np.testing.assert_allclose(boxes.center, [(1, 0, 20), (2, 0, 40)], atol=1e-3)
    assert (list(boxes.aircraft_type), list(boxes.score)) == ([None, "big"], [0.9, 0.7])


@pytest.mark.parametrize("focal_px", [256, 8000])
def test_solve_cuboid_poses_matches_solve_pnp(focal_px):
    rng, camera = np.random.default_rng(0), Camera(focal_px, 1.1 * focal_px, 256, 144, 512, 288)
    size_m, wide_px = rng.uniform(0.7, 1.3, (20, 3)) * [1, 1, 0.3], np.geomspace(3, 150, 20)
    center_m = camera.back_project(rng.random((20, 2)) * [512, 288], focal_px / wide_px)
    boxes, body_boxes = Boxes(center_m, size_m, rng.normal(size=(20, 4))), Boxes(0 * center_m, size_m, (1, 0, 0, 0))
    camera_points_m, body_m = (np.hstack([item.center[:, None], item.corners()]) for item in (boxes, body_boxes))
    points_px = camera.project(camera_points_m) + 0.05 * wide_px[:, None, None] * rng.normal(size=(20, 9, 2))
    center_m, rotation = solve_cuboid_poses(points_px, size_m, camera)
    expected = [solve_pnp(*item, camera).camera_T_body for item in zip(body_m, points_px, strict=True)]
    np.testing.assert_allclose(center_m, [item.translation for item in expected], rtol=1e-3, atol=1e-3)
    assert angle_between_deg(rotation, np.array([item.rotation for item in expected])).max() < 0.1


@pytest.mark.parametrize(("method", "name"), list(zip(YOLOS, ["points", "points", "rotation"], strict=True)))
@pytest.mark.parametrize(("angles_deg", "left"), [((180, 0, 0), 0.25), ((40, 0, 0), 1)])
def test_half_turn_discounts_180_degree_yaw_error(method, name, angles_deg, left):
    boxes, losses = Boxes((0, 0, 20), (1.2, 1, 0.6), LEVEL, category="MAV"), []
    rotated = boxes.replace(rotation=yaw_pitch_roll_deg_to_quaternion(angles_deg))
    for fraction in (0.0, 0.75):
        model = build_tiny_model(method, {"model.half_turn": fraction})
        outputs, anchors, assignment_mask = make_perfect_outputs(
            model, model.get_target_encoder()([make_labeled_image(rotated)])
        )
        losses.append(
            model.compute_losses(
                outputs, anchors, model.get_target_encoder()([make_labeled_image(boxes)]), assignment_mask
            )[name].item()
        )
    assert losses[0] > 0.01 and losses[1] == pytest.approx(left * losses[0], rel=1e-3)


def test_select_detections_sums_class_probability_and_applies_nms():
    box_px = torch.tensor([[[0.0, 0, 10, 10], [1, 1, 11, 11], [8, 0, 18, 10], [97, 0, 120, 10]]])
    outputs = {"box_px": box_px, "objectness": torch.tensor([[0.8, 0.9, 0.5, 0.99]]).logit()}
    probabilities = torch.tensor([0.25, 0.4, 0, 0.35]).expand(1, 4, 4)  # the first and the last are MAVs
    (rows,) = decoder.select_detections(outputs, probabilities, CATALOG, [CAMERA], 0)
    assert rows["score"] == pytest.approx([0.54, 0.3]) and rows["aircraft_type"].tolist() == [3, 3]


def test_predictor_output_order_matches_anchor_grid():
    predictor, feature_maps = (
        Predictor([1, 1], [0], anchors_per_cell=3),
        [torch.zeros(1, 1, 4, 6), torch.zeros(1, 1, 2, 3)],
    )
    feature_maps[1][0, 0, 1, 2] = 1
    anchors = AnchorGrid.from_feature_maps(feature_maps, [16, 32], 3)
    assert torch.cat(anchors, 1)[predictor(feature_maps)[0, :, 0] != 0].tolist() == [[80, 48, 32]] * 3


def test_assign_center_cells_prefers_larger_box():
    anchors, targets = (
        make_anchor_grid([32]),
        make_flat_targets((40, 10, 4, 4), (60, 20, 8, 8), (70, 40, 4, 4), (98, 10, 20, 8)),
    )
    assert list_assigned_cells(assignment.assign_center_cells(targets, anchors), anchors) == [
        set(),
        {(48, 16, 32)},
        {(80, 48, 32)},
        set(),
    ]


def test_assign_anchor_cells_selects_three_cells_per_matching_anchor():
    anchors, anchors_px = (
        make_anchor_grid([8, 16, 32], 3),
        torch.tensor([[4.0, 4]] + [[900, 900]] * 3 + [[30, 8]] + [[900, 900]] * 4),
    )
    assignment_mask = assignment.assign_anchor_cells(
        make_flat_targets((42, 22, 10, 5), (76, 50, 0.5, 0.5)), anchors, anchors_px
    )
    assert list_assigned_cells(assignment_mask, anchors)[0] == {
        (44, 20, 8),
        (36, 20, 8),
        (44, 28, 8),
        (40, 24, 16),
        (56, 24, 16),
        (40, 8, 16),
    }
    assert assignment_mask.sum(1).tolist() == [6, 3] and set((assignment_mask[0].nonzero()[:, 0] % 3).tolist()) == {
        0,
        1,
    }


def test_sim_ota_sets_k_to_iou_sum():
    anchors, targets = make_anchor_grid([8]), make_flat_targets((24, 24, 30, 30), (73, 50, 1, 1))
    box_px = torch.tensor([0.0, 0, 1, 1]).repeat(1, 96, 1)
    for anchor_index, width_px in {
        26: 27,
        27: 24,
        38: 15,
        39: 12,
        95: 30,
    }.items():  # overlaps of 2.6; the last is far away
        box_px[0, anchor_index] = torch.tensor([9, 9, 9 + width_px, 39])
    outputs = {"box_px": box_px, "objectness": torch.zeros(1, 96), "aircraft_type": torch.zeros(1, 96, 4)}
    assert list_assigned_cells(assignment.assign_sim_ota(targets, anchors, outputs), anchors) == [
        {(20, 20, 8), (28, 20, 8)},
        {(76, 52, 8)},
    ]


def test_keypoint_confidence_decreases_with_distance():
    true_px = torch.tensor([[0.0, 0], [24, 32], [0, 90], [torch.nan, torch.nan]])
    expected = (1 + (math.e - 1) / (math.e**2 - 1) + 0) / 3
    assert loss.compute_keypoint_confidence(torch.zeros(4, 2), true_px, 80).item() == pytest.approx(expected)


@pytest.mark.parametrize(("symmetric", "error_m"), [([], math.hypot(1.2, 1)), (["MAV"], 0)])
def test_only_add_s_loss_is_invariant_to_180_degree_yaw(symmetric, error_m):
    model, boxes = (
        build_tiny_model("yolox-6d", {"model.symmetric": symmetric}),
        Boxes((0, 0, 20), (1.2, 1, 0.6), LEVEL, category="MAV"),
    )
    rotated = boxes.replace(rotation=yaw_pitch_roll_deg_to_quaternion((180, 0, 0)))
    outputs, anchors, assignment_mask = make_perfect_outputs(
        model, model.get_target_encoder()([make_labeled_image(rotated)])
    )
    losses = model.compute_losses(
        outputs, anchors, model.get_target_encoder()([make_labeled_image(boxes)]), assignment_mask
    )
    assert losses["add"].item() == pytest.approx(math.log1p(error_m / math.hypot(1.2, 1, 0.6)), abs=1e-4)


def test_add_loss_matches_decoded_corner_distance():
    model, labeled_image = (
        build_tiny_model("yolox-6d"),
        make_labeled_image(toys.sample_boxes(np.random.default_rng(0), CAMERA, ["eVTOL"])),
    )
    targets = model.get_target_encoder()([labeled_image])
    outputs, anchors, assignment_mask = make_perfect_outputs(model, targets)
    outputs["center_px"] += torch.tensor([2, -1])
    outputs["log_depth"] += 0.05
    model.network.forward = lambda _: (outputs, anchors)
    (detections,) = model.detect(ModelInputs(targets.images, [CAMERA]), 0.5)
    error = np.sqrt(((detections.corners() - labeled_image.boxes.corners()) ** 2).sum(-1).mean()) / math.hypot(
        *toys.SIZES_M["eVTOL"]
    )
    assert model.compute_losses(outputs, anchors, targets, assignment_mask)["add"].item() == pytest.approx(
        math.log1p(error), rel=0.01
    )


def test_select_min_cost_rows_breaks_ties_by_first_row():
    cost, image = torch.tensor([[1, 2, torch.inf], [1, 1, torch.inf], [5, torch.inf, 5]]), torch.tensor([0, 0, 1])
    assert box_ops.select_min_cost_rows(cost, image, 2).int().tolist() == [[1, 0, 0], [0, 1, 0], [1, 0, 1]]


def test_pose_model_rejects_missing_rotations_or_unknown_symmetric_class(tmp_path):
    frame = {"boxes": Boxes((0, 0, 30), (1, 1, 1), category="MAV"), "camera": CAMERA}
    with pytest.raises(LAA3DError, match="needs rotations"):
        train(make_tiny_recipe("yolo6d"), toys.write_dataset(tmp_path / "data", [frame]), tmp_path / "run")
    with pytest.raises(LAA3DError, match="Did you mean 'MAV'"):
        build_tiny_model("yolox-6d", {"model.symmetric": ["mav"]})
