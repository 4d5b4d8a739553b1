"""Generate the measurements and images of docs/simulator.md.

python benchmarks/simulate.py speed ROOT [--preset small] [--no-images] [--dask]
python benchmarks/simulate.py statistics ROOT
python benchmarks/simulate.py pictures docs/images [--real MP4_DIRECTORY]
"""

from __future__ import annotations

import hashlib
import json
import threading
import time
from collections import Counter
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import cv2
import joblib
import numpy as np
import psutil
import typer

from laa3d_devkit import LAA3D, Boxes, Camera, Transform
from laa3d_devkit.geometry import LEVEL, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.media import Image, write_image
from laa3d_devkit.sim import PRESETS, Settings, simulate, type_names
from laa3d_devkit.sim.aircraft import load_model
from laa3d_devkit.sim.aircraft.liveries import sample_livery
from laa3d_devkit.sim.raster.compositing import RenderCamera, composite_instances
from laa3d_devkit.sim.raster.mesh_rasterizer import MeshInstance
from laa3d_devkit.sim.raster.polygon_rasterizer import compute_scenery_transmittance
from laa3d_devkit.sim.renderer import SequenceRenderer
from laa3d_devkit.sim.sampling import make_rng
from laa3d_devkit.sim.scenery.polygons import sort_front_to_back
from laa3d_devkit.sim.scenery.weather import Weather
from laa3d_devkit.sim.scenery.world import World
from laa3d_devkit.sim.sequence_plan import SequencePlan, plan_sequences
from laa3d_devkit.sim.staged_sequence import StagedSequence
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import AnyArray, FloatArray

app = typer.Typer(add_completion=False, help=__doc__)


@app.command()
def speed(root: Path, preset: str = "small", images: bool = True, dask: bool = False) -> None:
    """Simulate into ROOT, replacing what is there. Report time, memory and a digest of the data."""
    memory_mb: list[float] = []
    cpu_s: dict[int, float] = {}
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            try:
                processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
                memory_mb.append(sum(process.memory_info().rss for process in processes) / 1e6)
                cpu_s.update({process.pid: sum(process.cpu_times()[:2]) for process in processes})
            except psutil.NoSuchProcess:
                continue

    with ExitStack() as stack:
        if dask:
            from distributed import Client

            stack.enter_context(Client(n_workers=2, threads_per_worker=1, dashboard_address=None))
            stack.enter_context(joblib.parallel_config(backend="dask"))
        threading.Thread(target=watch, daemon=True).start()
        machine_before, start = psutil.cpu_times(), time.perf_counter()
        dataset = simulate(root, preset, images=images, force=True)
        elapsed_s, machine_after = time.perf_counter() - start, psutil.cpu_times()
        done.set()
    busy_s = elapsed_s * psutil.cpu_count() - (machine_after.idle - machine_before.idle)
    frames = len(dataset.frame)
    print(f"{frames:,} frames in {elapsed_s:.1f} s: {frames / elapsed_s:,.1f} frames/s")
    print(f"CPU: {sum(cpu_s.values()):.0f} s in this run, {busy_s:.0f} s on the whole machine")
    print("Peak memory in each quarter of the run, MB:", [round(max(part)) for part in np.array_split(memory_mb, 4)])
    digest = hashlib.sha256()
    for path in [*sorted(root.glob("sim-*/images/*/*.jpg")), *sorted(max(root.glob("tables/0*")).iterdir())]:
        digest.update(path.read_bytes())
    print("Digest of images and tables:", digest.hexdigest()[:16])


def _compute_scenery_fractions(sequence_plan: SequencePlan, settings: Settings) -> FloatArray:
    """Return the fraction of each annotation's 2D box that has scenery, not sky, behind it."""
    sequence = StagedSequence.from_plan(sequence_plan, settings)
    world, boxes, poses = (
        SequenceRenderer(sequence, "clean").world,
        sequence.compute_annotations(),
        sequence.world_T_camera.matrix,
    )
    fractions = []
    for frame, (x1, y1, x2, y2) in zip(boxes["frame"], boxes["box2d"], strict=True):
        window = sequence.cameras.take(frame).crop(x1, y1, x2 - x1, y2 - y1).resize(8, 8)
        fractions.append(1 - compute_scenery_transmittance(world, window, poses[frame], np.inf).mean())
    return np.array(fractions)


@app.command()
def statistics(root: Path) -> None:
    """Print the difficulty statistics of a simulated dataset."""
    record = json.loads(next(root.glob("sim-*/settings.json")).read_text())
    settings = PRESETS["mini"].replace(**record["settings"])
    sequence_plans = plan_sequences(settings, record["seed"])
    scenery_fractions = joblib.Parallel(-1)(
        joblib.delayed(_compute_scenery_fractions)(sequence_plan, settings) for sequence_plan in sequence_plans
    )
    columns = {}
    for split in (entry.name for entry in settings.splits):
        split_fractions = np.concatenate(
            [
                fractions
                for sequence_plan, fractions in zip(sequence_plans, scenery_fractions, strict=True)
                if sequence_plan.split == split
            ]
        )
        columns[split] = _compute_difficulty(
            LAA3D(root, split), split_fractions, [entry.name for entry in settings.classes]
        )
    names = next(iter(columns.values()))
    print(TextTable(["", *columns], [[name, *(column[name] for column in columns.values())] for name in names]))


def _compute_difficulty(dataset: LAA3D, scenery_fractions: FloatArray, classes: list[str]) -> dict[str, str]:
    samples = [(dataset.get_frame_data(frame.token)[1], frame.camera) for frame in dataset.frame]
    boxes = Boxes.concatenate(item for item, _ in samples)
    counts = np.array([len(item) for item, _ in samples])
    focal_px, first = np.array([camera.fx for _, camera in samples]), samples[0][1]
    cameras = Camera(focal_px.repeat(counts), focal_px.repeat(counts), first.cx, first.cy, first.width, first.height)
    size_px = boxes.size_px(cameras)
    visibility = np.array([item.visibility for item in dataset.annotation], float)
    masks = [boxes.category == name for name in classes]
    # An upper bound on the accuracy of classifying by 20 size bins, since it is fitted on the same boxes.
    bins = np.searchsorted(np.quantile(size_px, np.arange(1, 20) / 20), size_px)
    size_accuracy = sum(max(Counter(boxes.category[bins == i]).values(), default=0) for i in range(20)) / len(boxes)

    def format_percentage(mask: AnyArray) -> str:
        return f"{100 * mask.mean():.1f}%"

    def format_by_class(format_value: object) -> str:
        return " / ".join(format_value(mask) if mask.any() else "-" for mask in masks)

    return {
        "sequences, frames, boxes": f"{len(dataset.sequence):,}, {len(counts):,}, {len(boxes):,}",
        " / ".join(classes): format_by_class(format_percentage),
        "farthest, m": format_by_class(lambda mask: f"{boxes.range_m[mask].max():.0f}"),
        "within 100 m": format_percentage(boxes.range_m <= 100),
        "aircraft a frame": f"{counts.min()} to {counts.max()}, mean {counts.mean():.1f}",
        "2D box under 32 px": format_percentage(size_px < 32),
        "median 2D box, px": f"{np.median(size_px):.0f}",
        "5th to 95th percentile, px": format_by_class(
            lambda m: "{:.0f}-{:.0f}".format(*np.percentile(size_px[m], [5, 95]))
        ),
        "class guessed from size": f"{100 * size_accuracy:.1f}%",
        "against scenery": format_percentage(scenery_fractions > 0.5),
        "truncated": format_percentage(boxes.truncation(cameras) > 0),
        "over a tenth hidden": format_percentage(visibility < 0.9),
        "over nine tenths hidden": format_percentage(visibility < 0.1),
        "frames under 2,000 px": format_percentage(focal_px < 2000),
        "focal length, px": f"{focal_px.min():.0f} to {focal_px.max():.0f}",
    }


def _make_contact_sheet(tiles: list[tuple[str, Image]], columns: int, size: tuple[int, int]) -> Image:
    cells = [cv2.resize(image, size, interpolation=cv2.INTER_AREA) for _, image in tiles]
    for (caption, _), cell in zip(tiles, cells, strict=True):
        cell[-17:] //= 3
        cv2.putText(cell, caption, (4, size[1] - 5), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (255, 255, 255), 1, cv2.LINE_AA)
    cells += [np.full_like(cells[0], 255)] * (-len(cells) % columns)
    return np.vstack([np.hstack(cells[i : i + columns]) for i in range(0, len(cells), columns)])


def _render_type(name: str) -> tuple[str, Image]:
    model = load_model(name)
    weather = Weather.sample_preset(make_rng(4, "portrait"), "clear")
    world = World(weather, sort_front_to_back([]), weather.horizon)
    # The sun is behind the camera's shoulder.
    view_azimuth_rad = np.arctan2(*-weather.to_sun[1::-1]) + 0.6
    view = (
        Transform([np.cos(view_azimuth_rad / 2), 0, 0, np.sin(view_azimuth_rad / 2)], [0, 0, 50])
        @ Transform(LEVEL).inverse()
    )
    from_above = Transform([np.cos(0.13), np.sin(0.13), 0, 0])
    attitude = from_above @ Transform(yaw_pitch_roll_deg_to_quaternion([-118, 0, 0]))
    pose = Transform(attitude.rotation, [0, 0, 4.9 * np.linalg.norm(model.size_m)])
    image = np.full((320, 520, 3), (150, 182, 218), np.uint8)
    instance = MeshInstance(model, sample_livery(make_rng(1, name), model), pose.matrix)
    composite_instances(
        image,
        world,
        RenderCamera(Camera(2600, 2600, 260, 140, 520, 320), view.matrix, 4e-4),
        [instance],
        np.zeros((1, 2)),
    )
    return f"{name}, {model.span_m:.1f} m", image


def _render_example_frame(seed: int, horizon: tuple[float, float] = (0.15, 0.75), **changes: object) -> Image:
    """Render a frame of the first seed whose horizon lies within `horizon`, as fractions of the image height."""
    splits = [{"name": "still", "sequences": 1, "frames": 3}]
    settings = PRESETS["small"].replace(**{"splits": splits, "aircraft": (3, 6), "focal_px": (900, 2500)} | changes)
    for attempt in count(100 * seed):
        sequence = StagedSequence.from_plan(plan_sequences(settings, attempt)[0], settings)
        camera, sin_elevation = sequence.cameras.take(0), sequence.world_T_camera.matrix[0, 2, 2]
        row = camera.cy + camera.fy * np.tan(np.arcsin(sin_elevation))
        if horizon[0] < row / camera.height < horizon[1] or sequence.plan.background == "sky":
            break
    return next(SequenceRenderer(sequence, settings.look).iter_frames())[0]


@app.command()
def pictures(out: Path, real: Path | None = None, suffix: str = ".jpg") -> None:
    """Write contact sheets to OUT. REAL is a directory of 640x512 clips to compare with simulated frames."""
    defaults = PRESETS["small"]
    backgrounds = [
        (name, _render_example_frame(2 * i + k, backgrounds=[name], conditions=[condition]))
        for i, name in enumerate(defaults.backgrounds)
        for k, condition in enumerate(("clear", "cloudy"))
    ]
    conditions = [
        (name, _render_example_frame(3, (0.5, 0.7), backgrounds=["suburban"], conditions=[name]))
        for name in defaults.conditions
    ]
    sheets = {
        "types": _make_contact_sheet([_render_type(name) for name in type_names()], 7, (221, 136)),
        "backgrounds": _make_contact_sheet(backgrounds, 4, (384, 216)),
        "conditions": _make_contact_sheet(conditions, 4, (384, 216)),
    }
    if real is not None:
        tiles = []
        for path in sorted(real.glob("*.mp4"))[1:5]:
            video = cv2.VideoCapture(str(path))
            video.set(cv2.CAP_PROP_POS_FRAMES, 150)
            tiles.append((f"real: {path.stem}", video.read()[1][..., ::-1]))
        matching_settings = {
            "image_size": (640, 512),
            "focal_px": (1200, 1200),
            "aircraft": (1, 1),
            "conditions": ["clear"],
        }
        for seed, name in enumerate(("farmland", "forest", "river", "sky")):
            type_name = "medium-twin" if name == "sky" else "camera-quad"
            tiles.append(
                (
                    f"simulated: {name}",
                    _render_example_frame(seed, (0.8, 0.9), backgrounds=[name], types=[type_name], **matching_settings),
                )
            )
        sheets["beside-real"] = _make_contact_sheet(tiles, 4, (384, 307))
    for name, sheet in sheets.items():
        write_image(out / f"sim-{name}{suffix}", sheet, quality=80)


if __name__ == "__main__":
    app()
