import shutil
import subprocess
import sys

import numpy as np
import pytest
import trimesh
import typer
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.cli.simulate import simulate as command
from laa3d_devkit.media import read_image, write_image
from laa3d_devkit.sim import PRESETS, MeshType, output_directory, renderer, simulate, simulation
from laa3d_devkit.sim.aircraft.shapes import PaintRegion, build_superellipsoid
from laa3d_devkit.sim.jit import compile_jit
from laa3d_devkit.sim.output_directory import SimulationDirectory
from tests.sim.helpers import TINY_SETTINGS, get_mask_bounds, make_splits

SETTINGS = PRESETS["mini"].replace(splits=make_splits(3, 3) + make_splits(1, 4, "val"), **TINY_SETTINGS)
SINGLE_AIRCRAFT_SETTINGS = {
    "aircraft": (1, 1),
    "backgrounds": ["sky"],
    "conditions": ["clear"],
    "look": "clean",
    "rigs": ["pan"],
}


def read_output_files(root):
    """Read every file of a dataset except its manifest and locks, keyed by a run-independent name."""
    files = {path.relative_to(root): path for path in root.glob("sim-*/**/*") if path.is_file()}
    files |= {path.name: path for path in max(root.glob("tables/0*")).iterdir()}
    return {name: path.read_bytes() for name, path in files.items()}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    root = tmp_path_factory.mktemp("reference")
    simulate(root, SETTINGS, workers=1)
    return root


@pytest.fixture
def interrupt(monkeypatch):
    """Return a function that simulates until a KeyboardInterrupt at the eighth image, and returns the written paths."""
    written = []

    def write_or_interrupt(path, *rest):
        written.append(path)
        if len(written) == 8:
            raise KeyboardInterrupt
        write_image(path, *rest)

    def run_interrupted(root, **options):
        monkeypatch.setattr(simulation, "write_image", write_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            simulate(root, SETTINGS, workers=1, **options)
        return written

    return run_interrupted


def test_simulate_writes_frames_splits_images_and_meshes(reference):
    dataset = LAA3D(reference)
    assert (len(dataset.frame), len(LAA3D(reference, "val").frame)) == (13, 4)
    assert {sequence.domain for sequence in dataset.sequence} == {"sim"}
    assert read_image(dataset.get_frame_data("val-0000/3")[0]).shape == (180, 320, 3)
    assert dataset.get("frame", "val-0000/3").timestamp == pytest.approx(0.3)
    aircraft_type = dataset.get("aircraft_type", "light-twin")
    assert np.all(trimesh.load(reference / aircraft_type.mesh).extents <= aircraft_type.size + 1e-5)


@pytest.fixture
def sharp_and_birdless(monkeypatch):
    """Capture images without the effects that extend past a label: motion blur, birds and JPEG ringing."""
    images = {}
    monkeypatch.setattr(renderer, "_sample_birds", lambda *_: [])
    monkeypatch.setattr(
        renderer.SequenceRenderer, "_compute_motion_blur_px", lambda self, _: np.zeros((len(self.sequence.times_s), 2))
    )
    monkeypatch.setattr(simulation, "write_image", lambda path, image, _: images.update({str(path): image}))
    return images


def test_stored_labels_agree_with_the_pixels(tmp_path, monkeypatch, sharp_and_birdless):
    def make_white_frames(world, cameras, poses):
        return (np.full((180, 320, 3), 255, np.uint8) for _ in poses)

    monkeypatch.setattr(renderer, "iter_scenery_frames", make_white_frames)
    dataset = simulate(tmp_path, SETTINGS, splits=make_splits(12, 3), workers=1, **SINGLE_AIRCRAFT_SETTINGS)
    unhidden = [annotation for annotation in dataset.annotation if annotation.visibility == 1]
    assert len(unhidden) > 25
    filled = []
    for annotation in unhidden:
        frame = dataset.get("frame", annotation.frame)
        changed = get_mask_bounds((sharp_and_birdless[str(tmp_path / frame.image)] != 255).any(axis=2))
        cuboid, labeled = annotation.box.box2d(frame.camera), annotation.box2d
        assert np.all(changed[:2] >= np.floor(labeled[:2]))
        assert np.all(labeled[:2] >= cuboid[:2] - 1e-9)
        assert np.all(changed[2:] <= np.ceil(labeled[2:]))
        assert np.all(labeled[2:] <= cuboid[2:] + 1e-9)
        filled.append((changed[2] - changed[0]) / (labeled[2] - labeled[0]))
    assert np.median(filled) > 0.9  # the rest is where the blades are not at that instant


@pytest.mark.parametrize("keypoint", ["nose", "hub_2"])
def test_keypoint_marker_appears_at_label_projection(tmp_path, monkeypatch, sharp_and_birdless, keypoint):
    class Marked(renderer.MeshInstance):
        """The aircraft's mesh replaced by a magenta ball at the keypoint, and drawn as usual."""

        def __init__(self, model, palette, *rest):
            ball = build_superellipsoid(model.keypoints[keypoint], [0.15 * model.span_m] * 3, PaintRegion.TOP)
            marker = type(model)("marker", "MAV", ball, (), np.nan * ball.vertices, 1)
            super().__init__(marker, np.tile([9.0, 0, 9, 0], (len(PaintRegion), 1)), *rest)

    monkeypatch.setattr(renderer, "MeshInstance", Marked)
    dataset = simulate(
        tmp_path, SETTINGS, splits=make_splits(8, 2), workers=1, types=["light-single"], **SINGLE_AIRCRAFT_SETTINGS
    )
    errors = []
    for annotation in (candidate for candidate in dataset.annotation if candidate.visibility == 1):
        frame, aircraft_type = (
            dataset.get("frame", annotation.frame),
            dataset.get("aircraft_type", annotation.aircraft_type),
        )
        image = sharp_and_birdless[str(tmp_path / frame.image)].astype(int)
        x1, y1, x2, y2 = get_mask_bounds(image[..., 0] - image[..., 1] > 50)
        expected = frame.camera.project(annotation.box.pose.apply(aircraft_type.keypoints[keypoint]))
        errors.append(expected - [(x1 + x2) / 2, (y1 + y2) / 2])
    assert len(errors) > 10
    assert np.abs(errors).max() < 1


def test_simulate_output_depends_on_seed_not_backend(reference, tmp_path, monkeypatch):
    simulate(tmp_path / "threads", SETTINGS, workers=3)
    monkeypatch.setattr(simulation, "_MAX_THREADED_FRAMES", 0)
    simulate(tmp_path / "processes", SETTINGS, workers=2)
    assert (
        read_output_files(tmp_path / "threads")
        == read_output_files(tmp_path / "processes")
        == read_output_files(reference)
    )
    other = simulate(tmp_path / "other", SETTINGS, seed=1, images=False, workers=1)
    assert other.frame[0].fx != LAA3D(reference).frame[0].fx


def test_simulate_without_images_keeps_boxes(reference, tmp_path):
    without_images, with_images = simulate(tmp_path, SETTINGS, images=False), LAA3D(reference)
    assert [a.center.tolist() for a in without_images.annotation] == [a.center.tolist() for a in with_images.annotation]
    assert {a.visibility for a in without_images.annotation} == {f.image for f in without_images.frame} == {None}
    assert not list(tmp_path.rglob("*.jpg"))


def test_simulate_resumes_without_rerendering_finished_sequences(reference, tmp_path, interrupt):
    written = interrupt(tmp_path)
    assert not (tmp_path / "laa3d.json").exists()
    written[0].unlink()
    simulate(tmp_path, SETTINGS, workers=1)
    assert {path.parent.name for path in written[8:]} == {"train-0000", "train-0002", "val-0000"}
    assert read_output_files(tmp_path) == read_output_files(reference)


def test_simulate_rejects_unfinished_run_with_other_settings(reference, tmp_path, interrupt):
    interrupt(tmp_path, look="clean")
    with pytest.raises(LAA3DError, match="unfinished run with other settings"):
        simulate(tmp_path, SETTINGS)
    simulate(tmp_path, SETTINGS, force=True)
    assert read_output_files(tmp_path) == read_output_files(reference)


def test_simulate_replaces_dataset_atomically_only_with_force(reference, tmp_path, interrupt):
    root = shutil.copytree(reference, tmp_path / "copy")
    (root / "notes.txt").write_text("mine")
    with pytest.raises(LAA3DError, match="--force"):
        simulate(root, SETTINGS, seed=1)
    interrupt(root, seed=1, force=True)
    assert read_output_files(reference).items() <= read_output_files(root).items()
    simulate(root, SETTINGS, seed=1, force=True)
    assert len(list(root.glob("sim-*"))) == 1
    assert (root / "notes.txt").read_text() == "mine"


def test_directory_digest_covers_inputs_and_lock_is_exclusive(tmp_path):
    names = set()
    for shade in (0, 255):
        write_image(tmp_path / "photo.png", np.full((8, 8, 3), shade, np.uint8))
        directory = SimulationDirectory.from_settings(
            tmp_path / "out", SETTINGS.replace(backgrounds=[tmp_path / "photo.png"]), 0, True
        )
        names.add(directory.name)
    assert len(names) == 2
    with directory.acquire_lock(), pytest.raises(LAA3DError, match="Another run"):
        simulate(tmp_path / "out", SETTINGS, images=False, force=True)


def test_directory_digest_excludes_results_module(tmp_path, monkeypatch):
    monkeypatch.setattr(output_directory, "_PACKAGE_DIRECTORY", tmp_path)
    names = []
    for file in ("renderer.py", "results.py", "staged_sequence.py"):
        (tmp_path / file).write_text("changed")
        names.append(SimulationDirectory.from_settings(tmp_path / "out", SETTINGS, 0, True).name)
    assert names[0] == names[1] != names[2]


def test_simulate_rejects_directory_in_pickle_layout(tmp_path):
    (tmp_path / "val_info.pkl").touch()
    with pytest.raises(LAA3DError, match="own layout"):
        simulate(tmp_path, SETTINGS, images=False)


def test_settings_file_adds_class_from_relative_mesh_path(tmp_path):
    trimesh.creation.icosphere(1).export(tmp_path / "ball.ply")
    (tmp_path / "mine.toml").write_text(
        'splits = [{ name = "all-of-it", sequences = 2, frames = 1 }]\nimage_size = [160, 90]\nfocal_px = [100, 200]\n'
        'classes = [{ name = "balloon", share = 1, range_m = [20, 60] }]\n'
        'mesh_types = [{ name = "ball", category = "balloon", path = "ball.ply", span_m = 3 }]\n'
    )
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(
        app, [str(tmp_path / "out"), "--preset", str(tmp_path / "mine.toml"), "--look", "clean"]
    )
    assert "Simulated 2 sequences, 2 frames" in result.output
    dataset = LAA3D(tmp_path / "out")
    assert {(a.category, a.aircraft_type, a.size.max().round(6)) for a in dataset.annotation} == {
        ("balloon", "ball", 3)
    }
    assert dataset.sequence[0].tags["look"] == "clean"


def test_simulate_accepts_zero_aircraft(tmp_path):
    dataset = simulate(tmp_path, SETTINGS, aircraft=(0, 0), splits=make_splits(1, 1))
    assert (len(dataset.frame), len(dataset.annotation)) == (1, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "smal"}, "Did you mean 'small'"),
        ({"preset": "absent.toml"}, "does not exist"),
        ({"seed": -1}, "seed"),
        ({"workers": 0}, "workers"),
        ({"background": ["sky"]}, "Did you mean 'backgrounds'"),
        ({"backgrounds": "sky"}, "Expected `array`.*backgrounds"),
        ({"backgrounds": ["forrest"]}, "Did you mean 'forest'"),
        ({"backgrounds": ["absent.jpg"]}, "absent.jpg does not exist"),
        ({"backgrounds": [__file__]}, "not a readable image"),
        ({"conditions": []}, "length >= 1.*conditions"),
        ({"look": "dirty"}, "look"),
        ({"focal_px": (900, 800)}, "lower limit first"),
        ({"focal_px": (float("nan"), 800)}, "focal_px"),
        ({"splits": make_splits(1, 1, "../up")}, r"splits\[0\]\.name"),
        ({"splits": make_splits(1, 1) * 2}, "same name"),
        ({"types": ["racr"]}, "Did you mean 'racer'"),
        ({"types": ["racer"], "held_out_types": ["racer"]}, "no type to train on"),
        ({"classes": [{"name": "Helicopter", "share": 1, "range_m": (5, 30)}]}, "does not fit in"),
        (
            {"classes": [{"name": name, "share": 1, "range_m": (15, 150)} for name in ("MAV", "evtol")]},
            "class 'evtol'.*Did you mean 'eVTOL'",
        ),
        ({"mesh_types": [MeshType("mine", "MAV", "absent.glb")]}, "absent.glb does not exist"),
    ],
)
def test_simulate_rejects_invalid_options_before_writing(tmp_path, options, message):
    with pytest.raises(LAA3DError, match=message):
        simulate(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_jit_compiles_without_cache_directory():
    # numba has no cache directory for a function without a source file, as in a read-only installation.
    assert compile_jit(eval("lambda x: 2 * x"))(21) == 42


def test_simulate_without_images_imports_no_renderer(tmp_path):
    code = (
        "import sys; from laa3d_devkit.sim import simulate; simulate(sys.argv[1], images=False, types=['racer']);"
        "print({'numba', 'cv2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).strip() == "set()"
