"""Time drawing a 1280x720 frame to a file against nuscenes-devkit's render_sample_data.

python -m benchmarks.files.draw

Both read the same JPEG images and draw the same four ground-truth boxes per frame. laa3d-devkit adds labels, insets and
a legend.
"""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from laa3d_devkit import LAA3D
from laa3d_devkit.media import write_image
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.tables.writer import write_dataset

from ..support import harness, scale_set
from ..support.images import make_background_image

SEQUENCES, FRAMES = 10, 3

# The first frame is left out on both sides: it pays for imports and fonts.
_TIMING_LOOP = """
times = []
for token in [tokens[0], *tokens]:
    start = time.perf_counter()
    draw(token)
    times.append(time.perf_counter() - start)
print(statistics.median(times[1:]))
"""

DRAW_SCRIPT = f"""
import statistics, sys, time
from laa3d_devkit import LAA3D
ds, results = LAA3D(sys.argv[1]), sys.argv[3] if sys.argv[3:] else None
tokens = [frame.token for frame in ds.frame]
def draw(token):
    ds.render_frame(token, results, out_path=sys.argv[2])
{_TIMING_LOOP}"""

PEER_DRAW_SCRIPT = f"""
import statistics, sys, time
import matplotlib
matplotlib.use("Agg")
import matplotlib.pyplot as plt
from nuscenes.nuscenes import NuScenes
nusc = NuScenes("v1.0-draw", sys.argv[1], verbose=False)
tokens = [record["token"] for record in nusc.sample_data]
def draw(token):
    nusc.render_sample_data(token, out_path=sys.argv[2], verbose=False)
    plt.close("all")
{_TIMING_LOOP}"""


def write_nuscenes_tables(ds: LAA3D, directory: Path) -> None:
    """Write the minimal tables that the peer needs, with the camera at the origin so that coordinates are equal."""
    origin = {"translation": [0, 0, 0], "rotation": [1, 0, 0, 0]}
    tables: dict[str, list[dict[str, object]]] = {
        "category": [{"token": "all", "name": "vehicle.car"}],
        "instance": [{"token": "all", "category_token": "all"}],
        "sensor": [{"token": "all", "channel": "CAM_FRONT", "modality": "camera"}],
        "ego_pose": [{"token": "all", **origin}],
        "map": [{"token": "all", "filename": ds.frame[0].image, "log_tokens": []}],
    }
    for name in ("attribute", "visibility", "log", "scene", "calibrated_sensor", "sample", "sample_data"):
        tables[name] = []
    for frame in ds.frame:
        token = frame.token
        camera = {"sensor_token": "all", "camera_intrinsic": frame.camera.K.tolist(), **origin}
        links = {"sample_token": token, "calibrated_sensor_token": token, "ego_pose_token": "all"}
        image = {"filename": frame.image, "width": 1280, "height": 720, "is_key_frame": True}
        tables["calibrated_sensor"].append({"token": token, **camera})
        tables["sample"].append({"token": token, "prev": ""})
        tables["sample_data"].append({"token": token, **links, **image})
    tables["sample_annotation"] = [
        {
            "token": annotation.token,
            "sample_token": annotation.frame,
            "instance_token": "all",
            "translation": annotation.center.tolist(),
        }
        | {"size": annotation.size[[1, 0, 2]].tolist(), "rotation": annotation.rotation.tolist()}
        for annotation in ds.annotation
    ]
    directory.mkdir(parents=True, exist_ok=True)
    for name, records in tables.items():
        (directory / f"{name}.json").write_text(json.dumps(records))


def ensure_dataset() -> Path:
    """Write a few frames of the scale set with images, both devkits' tables and results, unless they exist."""
    root = harness.WORK_DIRECTORY / "draw"
    if not is_dataset(root):
        write_dataset(root, replace(scale_set.generate_labels(SEQUENCES, FRAMES), image_root=root))
        ds, rng = LAA3D(root), np.random.default_rng(0)
        for sample in ds.iter_frames():
            write_image(sample.path, make_background_image(rng))
        write_nuscenes_tables(ds, root / "v1.0-draw")
        write_table(root / "results.parquet", scale_set.generate_noisy_results(ds, per_frame=4))
    return root


if __name__ == "__main__":
    root = ensure_dataset()
    harness.start_table()
    for suffix in (".jpg", ".png"):
        peer_s = harness.run_peer_code(PEER_DRAW_SCRIPT, root, root / f"peer{suffix}").value
        for variant, results in (("", []), (", we with 4 results too", [root / "results.parquet"])):
            devkit_s = harness.run_devkit_code(DRAW_SCRIPT, root, root / f"ours{suffix}", *results).value
            cells = (f"{seconds * 1e3:.1f} ms" for seconds in (peer_s, devkit_s))
            harness.print_row(f"draw a 1280x720 frame to {suffix}{variant}", *cells, peer_s / devkit_s)
