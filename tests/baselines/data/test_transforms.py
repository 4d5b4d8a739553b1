import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from laa3d_baselines.data import DetectionDataset, LabeledImage, transforms
from laa3d_devkit import Boxes, Camera, LAA3DError
from tests.baselines import toys

SIZES = st.tuples(st.integers(80, 200), st.integers(80, 200))
GEOMETRIC_TRANSFORMS = {
    "Resize": st.builds(transforms.Resize, SIZES),
    "RandomResize": st.builds(transforms.RandomResize, SIZES),
    "RandomCrop": st.builds(transforms.RandomCrop, SIZES),
    "CenterCrop": st.builds(transforms.CenterCrop, SIZES),
    "RandomResizedCrop": st.builds(transforms.RandomResizedCrop, SIZES, st.sampled_from([(0.5, 1), (1, 1.5)])),
    "RandomHorizontalFlip": st.builds(transforms.RandomHorizontalFlip, st.sampled_from([0.5, 1])),
}
ANY_GEOMETRIC = st.one_of(*GEOMETRIC_TRANSFORMS.values())
ALL_TRANSFORMS = GEOMETRIC_TRANSFORMS | {
    "Compose": st.builds(transforms.Compose, st.lists(ANY_GEOMETRIC, min_size=2, max_size=3)),
    "RandomApply": st.builds(transforms.RandomApply, st.lists(ANY_GEOMETRIC, max_size=2)),
    "ColorJitter": st.just(transforms.ColorJitter(brightness=(0.7, 1), saturation=0, hue=0, offset=0)),
    "PixelTransform": st.just(transforms.PixelTransform(v2.GaussianBlur(3))),
}


def project_with_opencv(points_m, camera):
    normalized, _ = cv2.projectPoints(points_m, np.zeros(3), np.zeros(3), np.eye(3), np.array(camera.distortion))
    return normalized[:, 0] @ camera.K[:2, :2].T + camera.K[:2, 2]


def draw_marker(camera, center_px):
    """Draw a red Gaussian, whose centroid survives resampling."""
    x, y = np.meshgrid(np.arange(camera.width) + 0.5 - center_px[0], np.arange(camera.height) + 0.5 - center_px[1])
    return np.rint(255 * np.exp(-(x**2 + y**2) / 32)[..., None] * [1, 0, 0]).astype(np.uint8)


def find_marker(image):
    """Return the marker's centroid, or None if it may be cropped."""
    weights = np.clip(image[..., 0].astype(float) - image[..., 1], 0, None)
    y, x = np.nonzero(weights)
    neighborhood = image[max(y.min() - 1, 0) : y.max() + 2, max(x.min() - 1, 0) : x.max() + 2] if len(x) else image[:0]
    if not len(x) or neighborhood.shape[:2] != (np.ptp(y) + 3, np.ptp(x) + 3) or neighborhood[..., 1].any():
        return None
    return np.average(np.column_stack([x, y]) + 0.5, axis=0, weights=weights[y, x])


@pytest.mark.parametrize("name", sorted(set(transforms.__all__) - {"Transform"}))
def test_projected_corners_and_regions_follow_pixels(name):
    checked_errors_px = []

    @settings(max_examples=20, deadline=None, derandomize=True, database=None)
    @given(ALL_TRANSFORMS[name], st.integers(0, 2**32), st.integers(0, 7))
    def check_corner(transform, seed, corner_index):
        rng = np.random.default_rng(seed)
        distortion = rng.uniform(-1, 1, 5) * [0.3, 0.1, 0.05, 0.05, 0.02]
        camera = Camera(*rng.uniform(100, 160, 2), *rng.uniform(60, 90, 2), 170, 143, distortion, rng.uniform(-9, 9))
        center_m = camera.back_project(rng.uniform(50, 100, 2), 10)
        boxes = Boxes(center_m, [2, 1.5, 1], rng.normal(size=4), category="MAV")
        corner_px = project_with_opencv(boxes.corners()[0], camera)[corner_index]
        ignored_px = np.array([[*corner_px - 2, *corner_px + 2]])
        output = transform(
            LabeledImage(draw_marker(camera, corner_px), camera, boxes, boxes.box2d(camera), ignored_px), rng
        )
        assert output.image.shape == (output.camera.height, output.camera.width, 3)
        if (marker_px := find_marker(output.image)) is None or not len(output.boxes):
            return
        # A flip exchanges the body's left and right, so that the pose remains a proper rotation.
        if output.boxes.center[0, 0] != center_m[0]:
            body_corners = (boxes.corners()[0] - center_m) @ boxes.rotation_matrix[0]
            corner_index = np.abs(body_corners - body_corners[corner_index] * [1, -1, 1]).sum(axis=1).argmin()
        error_px = project_with_opencv(output.boxes.corners()[0], output.camera)[corner_index] - marker_px
        np.testing.assert_allclose(error_px, 0, atol=0.15)
        np.testing.assert_allclose(output.ignored_px[0].reshape(2, 2).mean(axis=0), marker_px, atol=0.15)
        if name not in ("Compose", "RandomApply"):  # padding after a crop does not restore the cropped part
            np.testing.assert_allclose(output.box2d, output.boxes.box2d(output.camera), atol=0.15)
        checked_errors_px.append(error_px)

    check_corner()
    assert len(checked_errors_px) >= 8


def make_labeled_image(image):
    camera = Camera.from_fov(image.shape[1], image.shape[0], hfov_deg=60)
    return LabeledImage(image, camera, Boxes([], []), np.zeros((0, 4)), np.zeros((0, 4)))


def test_reduced_jpeg_decoding_matches_full_decoding(tmp_path):
    ds = toys.write_dataset(tmp_path, toys.generate_frames(["train"], sizes=((768, 512),)), suffix=".jpg")
    resize = transforms.Resize((180, 130))
    reduced = DetectionDataset(ds, resize)[0]
    full = DetectionDataset(ds, transforms.Compose([lambda labeled_image: labeled_image, resize]))[0]
    assert reduced["image"].shape == (3, 130, 180)
    assert (reduced["image"].float() - full["image"]).abs().mean() < 0.5
    torch.testing.assert_close((reduced["K"], reduced["target"]), (full["K"], full["target"]))


@pytest.mark.parametrize("size", [(64, 64), (100, 30), (31, 97)])
@pytest.mark.parametrize("area_fraction", [0.25, 1])
def test_random_resized_crop_covers_area_fraction_without_padding(size, area_fraction):
    source = make_labeled_image(np.zeros((90, 160, 3), np.uint8))
    output = transforms.RandomResizedCrop(size, (area_fraction, area_fraction))(source)
    assert output.image.shape[1::-1] == size
    assert not output.image.any()
    expected_zoom = max(size[0] / 160, size[1] / 90) / area_fraction**0.5
    assert output.camera.fx / source.camera.fx == pytest.approx(expected_zoom, rel=0.01)


@pytest.mark.parametrize("component", ["brightness", "contrast", "saturation"])
def test_color_jitter_matches_torchvision(component):
    image = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    identity = dict.fromkeys(("brightness", "contrast", "saturation", "hue", "offset"), 0)
    output = transforms.ColorJitter(**identity | {component: (1.3, 1.3)})(make_labeled_image(image))
    expected = getattr(v2.functional, f"adjust_{component}")(torch.from_numpy(image).permute(2, 0, 1), 1.3)
    np.testing.assert_allclose(output.image.astype(int), expected.permute(1, 2, 0), atol=1)


@pytest.mark.parametrize(
    ("make_error", "message"),
    [
        (lambda: transforms.Resize(512), r"size must be \(width, height\)"),
        (lambda: transforms.RandomCrop((8.5, 0)), "two positive integers"),
        (lambda: transforms.RandomResizedCrop((8, 8), (0, 1)), "scale must be"),
        (lambda: transforms.RandomHorizontalFlip(50), "p must be a probability"),
        (lambda: transforms.ColorJitter(hue=18), "hue must be"),
        (lambda: transforms.ColorJitter(brightness=-0.2), "brightness must be"),
        (lambda: transforms.Compose([transforms.ColorJitter]), "not a transform instance"),
        (lambda: transforms.Compose([v2.RandomHorizontalFlip()]), "does not update the camera"),
        (lambda: transforms.ColorJitter()(torch.zeros(3, 8, 8)), "takes a LabeledImage"),
    ],
)
def test_transforms_reject_invalid_arguments(make_error, message):
    with pytest.raises(LAA3DError, match=message):
        make_error()


def test_pixel_transform_rejects_function_that_resizes():
    with pytest.raises(LAA3DError, match=r"not torch.uint8 \(3, 4, 4\)"):
        transforms.PixelTransform(v2.Resize(4))(make_labeled_image(np.zeros((8, 8, 3), np.uint8)))
