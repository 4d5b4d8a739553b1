from collections import Counter

import numpy as np
import pytest
import trimesh

from laa3d_devkit import LAA3DError
from laa3d_devkit.sim import MeshType, type_names
from laa3d_devkit.sim.aircraft import load_model
from laa3d_devkit.sim.aircraft.liveries import sample_livery
from laa3d_devkit.sim.aircraft.shapes import PaintRegion, build_duct, build_superellipsoid, build_tube
from laa3d_devkit.sim.sampling import make_rng


def test_library_covers_three_classes_with_realistic_sizes():
    models = [load_model(name) for name in type_names()]
    assert Counter(model.category for model in models) == {"MAV": 12, "eVTOL": 8, "Helicopter": 6}
    spans = sorted(model.span_m for model in models)
    assert spans[0] == pytest.approx(0.2, abs=0.02)
    assert spans[-1] == pytest.approx(19, abs=0.3)


@pytest.mark.parametrize("name", type_names())
def test_model_size_tightly_bounds_swept_volume(name):
    model, rng = load_model(name), np.random.default_rng(0)
    points = np.vstack([model.build_full_mesh(t, tilt).vertices for t, tilt in rng.uniform(0, np.pi / 2, (150, 2))])
    points = np.vstack([points, model.build_full_mesh().vertices])
    for half_extent in (points.max(axis=0), -points.min(axis=0)):
        assert np.all(half_extent <= model.size_m / 2 + 5e-4 * model.span_m)
        assert np.all(half_extent >= model.size_m / 2 - 0.02 * model.span_m)
    keypoints = model.keypoints
    assert len(keypoints) == 4 + len(model.rotors)
    assert keypoints["nose"][0] > keypoints["tail"][0]
    assert keypoints["left"][1] == pytest.approx(-keypoints["right"][1])


@pytest.mark.parametrize(
    ("mesh", "volume"),
    [
        (build_superellipsoid([1, 2, 3], [2, 4, 6], PaintRegion.TOP), 4 / 3 * np.pi * 6),
        (build_tube([5, 0, 0], [5, 3, 4], 1, PaintRegion.TOP).with_mirror(), 2 * 5 * 3.5 * np.sin(2 * np.pi / 7)),
        (build_duct([0, 0, 1], [0, 1, 0], 2, 1, 1, PaintRegion.TOP), 2 * np.pi * 2.5 * 0.5),
    ],
)
def test_primitives_are_closed_with_outward_faces(mesh, volume):
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).volume == pytest.approx(volume, rel=0.11)


def test_sample_livery_varies_with_seed():
    model = load_model("light-twin")
    assert len({sample_livery(make_rng(seed), model)[:5, :3].round(1).tobytes() for seed in range(40)}) > 25


@pytest.mark.parametrize("suffix", [".glb", ".obj", ".ply", ".stl"])
def test_load_model_rotates_scales_and_centers_mesh_file(tmp_path, suffix):
    # A cone whose tip points along the file's -z, and which is flattest along y.
    cone = trimesh.creation.cone(radius=1, height=8, sections=4)
    cone.vertices = cone.vertices * [2, 1, -1] + 7
    cone.export(path := tmp_path / f"dart{suffix}")
    model = load_model(MeshType("dart", "MAV", str(path), span_m=2, nose="-z", up="+y"))
    np.testing.assert_allclose(model.size_m, [2, 1, 0.5], atol=1e-6)
    np.testing.assert_allclose(model.keypoints["nose"], [1, 0, 0], atol=1e-6)


def test_load_model_matches_published_gltf_extent(real_data):
    model = load_model(MeshType("taxi", "eVTOL", str(real_data / "meshes/amvlab/EVTOL_nologo.glb")))
    np.testing.assert_allclose(model.size_m, [1.02, 1.42, 0.39], atol=0.01)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.obj", None, {}, "does not exist"),
        ("a.fbx", "x", {}, "Convert it"),
        ("a.glb", "rubbish", {}, "cannot be read as a mesh"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", {}, "no solid"),
        ("a.obj", "", {"nose": "+z"}, "two different axes"),
        ("a.obj", "", {"span_m": -1.0}, "positive"),
    ],
)
def test_load_model_rejects_invalid_mesh(tmp_path, name, content, options, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(LAA3DError, match=message):
        load_model(MeshType("mine", "MAV", str(tmp_path / name), **options))
