from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely

from laa3d_devkit import Boxes, Camera, Transform
from laa3d_devkit.media import write_image
from laa3d_devkit.sim import PRESETS, type_names
from laa3d_devkit.sim.aircraft import AircraftModel, load_model
from laa3d_devkit.sim.aircraft.model import AircraftParts
from laa3d_devkit.sim.aircraft.shapes import Mesh, PaintRegion, build_superellipsoid
from laa3d_devkit.sim.raster.background_frames import iter_scenery_frames
from laa3d_devkit.sim.raster.compositing import RenderCamera, composite_instances
from laa3d_devkit.sim.raster.mesh_rasterizer import MeshInstance
from laa3d_devkit.sim.raster.polygon_rasterizer import compute_scenery_transmittance, draw_scenery
from laa3d_devkit.sim.renderer import SequenceRenderer
from laa3d_devkit.sim.scenery.backgrounds import BACKGROUNDS
from laa3d_devkit.sim.scenery.polygons import make_polygons
from laa3d_devkit.sim.scenery.weather import WEATHER_PRESETS
from tests.sim.helpers import BLACK_PALETTE, LOOKING_EAST, TINY_SETTINGS, get_mask_bounds, make_world, stage_sequences

CAMERA = Camera(900.0, 900.0, 160, 120, 320, 240)


def render_on_white(instances, world=None, exposure_s=0.0, motion_px=(0, 0)):
    """Return `instances` rendered on white, and their visibilities."""
    image = np.full((240, 320, 3), 255, np.uint8)
    view, motions = (
        RenderCamera(CAMERA, LOOKING_EAST, exposure_s),
        np.tile(motion_px, (len(instances), 1)).astype(float),
    )
    return image, composite_instances(image, world or make_world(), view, instances, motions)


def make_cube(x, z, side=1.0, palette=BLACK_PALETTE):
    model = AircraftModel.from_parts(
        AircraftParts([build_superellipsoid([0, 0, 0], [side] * 3, PaintRegion.TOP, 400)]), "cube", "MAV", 1
    )
    return MeshInstance(model, palette, Transform(translation=[x, 0, z]).matrix)


def make_wall(distance, left, right):
    corners = np.array([[[distance, y, z] for y, z in ((left, 0), (right, 0), (right, 20), (left, 20))]], float)
    return make_polygons(corners, np.ones(3), distance)


@pytest.mark.parametrize("name", type_names())
def test_rendered_bounds_match_projected_mesh(name):
    model, rng = load_model(name), np.random.default_rng(1)
    for size_px in (14, 45, 150):
        range_m = 900 * model.span_m / size_px
        pose = Transform(rng.normal(size=4), range_m * np.array([*rng.uniform(-0.02, 0.02, 2), 1]))
        time_s, tilt_rad = rng.random(2)
        image, (visibility,) = render_on_white([MeshInstance(model, BLACK_PALETTE, pose.matrix, time_s, tilt_rad)])
        changed = get_mask_bounds((image != 255).any(axis=2))
        pixels = cv2.projectPoints(
            pose.apply(model.build_full_mesh(time_s, tilt_rad).vertices), np.zeros(3), np.zeros(3), CAMERA.K, None
        )[0][:, 0]
        np.testing.assert_allclose(changed, [*pixels.min(axis=0), *pixels.max(axis=0)], atol=1)
        box = Boxes(pose.translation, model.size_m, pose.rotation).box2d(CAMERA)[0]
        assert np.all(changed[:2] >= np.floor(box[:2]))
        assert np.all(changed[2:] <= np.ceil(box[2:]))
        assert visibility == pytest.approx(1)


def test_depth_buffer_keeps_nearer_face_in_any_order():
    near, far = (
        build_superellipsoid([0, 0, -1], [1, 1, 1], PaintRegion.TOP),
        build_superellipsoid([0, 0, 1], [2, 2, 1], PaintRegion.BELLY),
    )
    palette = BLACK_PALETTE.copy()
    palette[PaintRegion.TOP, 0] = palette[PaintRegion.BELLY, 2] = 1
    for meshes in ([near, far], [far, near]):
        model = AircraftModel.from_parts(AircraftParts([Mesh.concatenate(meshes)]), "pair", "MAV", 1)
        image, _ = render_on_white([MeshInstance(model, palette, Transform(translation=[0, 0, 20]).matrix)])
        assert (image[120, 160].argmax(), image[120, 195].argmax()) == (0, 2)


def test_antialiased_coverage_equals_projected_area():
    for z in (40.0, 113.0, 290.0):
        image, _ = render_on_white([make_cube(0, z)], replace(make_world(), haze_color=np.zeros(3)))
        assert np.sum(1 - image[..., 0] / 255) == pytest.approx((900 / (z - 0.5)) ** 2, rel=0.08)


def test_visibility_equals_unoccluded_fraction():
    half_hidden, behind = make_world(make_wall(20, 5, 0)), make_world(make_wall(40, 5, -5))
    image, (visibility,) = render_on_white([make_cube(0, 30)], half_hidden)
    assert visibility == pytest.approx(0.5, abs=0.01)
    assert (image[120, 155].min(), image[120, 165].max() < 20) == (255, True)
    assert render_on_white([make_cube(0, 30)], behind)[1] == pytest.approx([1])
    assert render_on_white([make_cube(0, 60)], behind)[1] == pytest.approx([0])
    assert render_on_white([make_cube(0, 60), make_cube(1, 30, side=2)])[1] == pytest.approx([0.5, 1], abs=0.02)


def test_motion_blur_extends_only_along_motion():
    still, moving = (render_on_white([make_cube(0, 60)], motion_px=motion)[0][..., 0] for motion in ((0, 0), (10, 0)))
    assert (get_mask_bounds(moving < 255) - get_mask_bounds(still < 255)).tolist() == [-5, 0, 5, 0]
    assert np.sum(255.0 - moving) == pytest.approx(np.sum(255.0 - still), rel=0.01)


def test_rotors_spin_and_blur():
    def render_rotors(time_s, exposure_s):
        from_above = Transform(translation=[0, 0, 3]).matrix
        return (
            255.0
            - render_on_white(
                [MeshInstance(load_model("camera-quad"), BLACK_PALETTE, from_above, time_s)], exposure_s=exposure_s
            )[0]
        )

    sharp, later, blurred = render_rotors(0, 0), render_rotors(0.002, 0), render_rotors(0, 0.003)
    assert np.abs(sharp - later).sum() > 0.3 * sharp.sum()
    assert np.count_nonzero(blurred) > 1.8 * np.count_nonzero(sharp)
    assert blurred.sum() == pytest.approx(sharp.sum(), rel=0.1)


def test_haze_attenuates_aircraft_with_range():
    world = make_world(condition="fog")
    for z in (50, 200):
        image, _ = render_on_white([make_cube(0, z, side=5)], world)
        expected = 255 * world.haze_color * (1 - np.exp(-z / world.weather.haze_m))
        np.testing.assert_allclose(image[120, 160], expected, atol=2)


def test_scenery_coverage_matches_shapely_without_seams():
    fan = np.array([[30, 2 * np.cos(a), 10 + 1.3 * np.sin(a)] for a in np.linspace(0.3, 0.3 + 2 * np.pi, 12)])
    triangles = np.stack([np.tile([30, 0.1, 10.2], (11, 1)), fan[:-1], fan[1:], fan[1:]], axis=1)
    cover = 1 - compute_scenery_transmittance(
        make_world(make_polygons(triangles, np.ones(3), 30)), CAMERA, LOOKING_EAST, np.inf
    )
    outline = shapely.Polygon(CAMERA.project(Transform.from_matrix(LOOKING_EAST).inverse().apply(fan)))
    rows, columns = np.mgrid[:240, :320]
    exact = shapely.area(shapely.intersection(outline, shapely.box(columns, rows, columns + 1, rows + 1)))
    assert np.abs(cover - exact).max() < 0.15
    assert cover[exact > 0.999].min() > 0.999


@pytest.mark.parametrize("rig", ["pan", "flying"])
def test_scenery_matches_projection_under_rotation_and_zoom(rig):
    (sequence,) = stage_sequences(1, 40, rigs=[rig], aircraft=(1, 1), zoom_share=1, **TINY_SETTINGS)
    point = sequence.world_T_camera[20].apply([0, 0, 200])
    corners = sequence.world_T_camera[20].apply([[-2, -2, 200], [2, -2, 200], [2, 2, 200], [-2, 2, 200]])
    world = make_world(make_polygons(corners[None], np.array([1.0, 0, 0]), 200))
    expected = sequence.cameras.project(sequence.world_T_camera.inverse().apply(point))
    errors = []
    for image, pixel in zip(
        iter_scenery_frames(world, sequence.cameras, sequence.world_T_camera.matrix), expected, strict=True
    ):
        if np.all((pixel > 20) & (pixel < [300, 160])):
            redness = np.maximum(image[..., 0].astype(np.float32) - image[..., 1] - 20, 0)
            moments = cv2.moments(redness)
            errors.append(np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5 - pixel)
    assert len(errors) > 10
    assert np.abs(errors).max() < 0.3


def test_scenery_gains_detail_under_zoom():
    (sequence,) = stage_sequences(1, 1, seed=2, backgrounds=["forest"], conditions=["clear"], rigs=["flying"])
    world, pose = SequenceRenderer(sequence, "clean").world, sequence.world_T_camera.matrix[0]
    zoomed, wide = (draw_scenery(world, Camera(f, f, f / 50, -f / 20, f // 25, f // 25), pose) for f in (8000, 1000))
    enlarged = cv2.resize(wide, zoomed.shape[:2], interpolation=cv2.INTER_CUBIC)
    assert np.abs(cv2.resize(zoomed, wide.shape[:2], interpolation=cv2.INTER_AREA) - 1.0 * wide).mean() < 8
    assert cv2.Laplacian(zoomed, cv2.CV_32F).std() > 2 * cv2.Laplacian(enlarged, cv2.CV_32F).std()


def test_renderer_supports_all_backgrounds_and_conditions():
    assert tuple(BACKGROUNDS) == PRESETS["full"].backgrounds
    assert tuple(WEATHER_PRESETS) == PRESETS["full"].conditions
    brightness = {}
    for sequence in stage_sequences(64, 1, **TINY_SETTINGS):
        image, _ = next(SequenceRenderer(sequence, "camera").iter_frames())
        brightness[sequence.plan.background, sequence.plan.condition] = image.mean()
    assert len(brightness) == 64
    for background in BACKGROUNDS:
        assert brightness[background, "night"] < 0.75 * brightness[background, "clear"]


def test_camera_look_adds_noise_to_same_scene():
    (sequence,) = stage_sequences(
        1, 2, rigs=["fixed"], zoom_share=0, aircraft=(0, 0), conditions=["cloudy"], **TINY_SETTINGS
    )
    clean, camera = (
        [image for image, _ in SequenceRenderer(sequence, look).iter_frames()] for look in ("clean", "camera")
    )
    assert np.mean(clean[0] != clean[1]) < 0.01
    assert np.mean(camera[0] != camera[1]) > 0.3
    assert np.corrcoef(clean[0].mean(axis=2).ravel(), camera[0].mean(axis=2).ravel())[0, 1] > 0.95


def test_panorama_is_fixed_in_world_coordinates(tmp_path):
    # Green counts elevation from the zenith, and red follows the cosine of the azimuth.
    rows, columns = np.mgrid[:256, :512] + 0.5
    red = 127.5 + 127.5 * np.cos((256 - columns) * np.pi / 256)
    write_image(tmp_path / "all.png", np.dstack([red, rows - 0.5, 0 * rows]).round().astype(np.uint8))
    for sequence in stage_sequences(4, 2, backgrounds=[str(tmp_path / "all.png")], aircraft=(0, 0), **TINY_SETTINGS):
        image, _ = next(SequenceRenderer(sequence, "clean").iter_frames())
        east, north, up = sequence.world_T_camera.matrix[0, :3, :3] @ sequence.cameras.take(0).rays([40.5, 170.5])
        expected = [127.5 + 127.5 * np.cos(np.arctan2(north, east)), np.arccos(up) * 256 / np.pi - 0.5, 0]
        np.testing.assert_allclose(image[170, 40], expected, atol=1.5)


def test_photo_background_fills_view_unmirrored(tmp_path):
    rows, columns = np.mgrid[:200, :250]
    write_image(tmp_path / "photo.png", np.dstack([columns, rows, 0 * rows]).astype(np.uint8))
    (sequence,) = stage_sequences(
        1, 1, backgrounds=[str(tmp_path / "photo.png")], aircraft=(0, 0), rigs=["fixed"], **TINY_SETTINGS
    )
    image = next(SequenceRenderer(sequence, "clean").iter_frames())[0].astype(int)
    assert image[90, -1, 0] - image[90, 0, 0] > 190
    assert image[-1, 160, 1] - image[0, 160, 1] > 100


def test_radiance_panorama_is_tone_mapped(real_data):
    (sequence,) = stage_sequences(1, 1, backgrounds=[str(real_data / "backgrounds/park.hdr")], **TINY_SETTINGS)
    assert 40 < next(SequenceRenderer(sequence, "clean").iter_frames())[0].mean() < 220
