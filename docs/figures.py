"""Draw docs/images/conventions.png and overview.jpg: python docs/figures.py

The devkit's functions rotate the aircraft in the first, so that the figure agrees with the code.
"""

from __future__ import annotations

import io
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import PIL.Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from laa3d_devkit import Box, Camera
from laa3d_devkit.geometry import EDGES, FACES, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.media import write_image
from laa3d_devkit.sim import simulate
from laa3d_devkit.sim.results import simulated_results

IMAGES = Path(__file__).parent / "images"
AXIS_COLORS = ("#d62728", "#2a9235", "#1f6fc4")

# A paper plane in the body frame: two wings, a keel and a fin.
PLANE = [
    [(1, 0, 0), (-1, 0.8, 0), (-0.7, 0, 0)],
    [(1, 0, 0), (-1, -0.8, 0), (-0.7, 0, 0)],
    [(1, 0, 0), (-0.7, 0, -0.14), (-0.7, 0, 0)],
    [(-0.3, 0.0, 0), (-1, 0, 0.45), (-0.75, 0, 0)],
]
# Each view takes points of the camera frame to the page, where the second coordinate runs up.
OBLIQUE = np.array([[0.62, -0.36], [0, -1], [0.95, 0.12]])
FROM_ABOVE, FROM_THE_RIGHT, FROM_BEHIND = (
    np.array(view) for view in ([[1, 0], [0, 0], [0, 1]], [[0, 0], [0, -1], [1, 0]], [[1, 0], [0, -1], [0, 0]])
)


def draw_plane(ax: Axes, box: Box, view: np.ndarray, color: str) -> None:
    for polygon, opacity in zip(PLANE, (0.55, 0.55, 0.9, 0.9), strict=True):
        ax.fill(*(box.pose.apply(polygon) @ view).T, facecolor=(color, opacity), edgecolor=color, lw=1.6)


def draw_arrow(ax: Axes, start: np.ndarray, end: np.ndarray, text: str, color: str) -> None:
    ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": color, "lw": 1.8, "shrinkA": 0})
    direction = (end - start) / np.hypot(*(end - start))
    alignment = {
        "ha": ("right", "center", "left")[round(direction[0]) + 1],
        "va": ("top", "center", "bottom")[round(direction[1]) + 1],
    }
    ax.text(*(end + 0.03 * direction), text, color=color, **alignment)


def draw_frames(ax: Axes) -> None:
    camera = Camera.from_fov(16, 10, hfov_deg=46)
    image = camera.back_project([(0, 0), (16, 0), (16, 10), (0, 10)], 2.6) @ OBLIQUE
    ax.fill(*image.T, facecolor="#e9f0f7", edgecolor="0.4")
    for corner in image:
        ax.plot(*np.transpose([(0, 0), corner]), color="0.7", lw=0.8)
    ax.plot(*image[0], "k.")
    ax.text(*image[0], "pixel (0, 0) ", ha="right", va="bottom", color="0.3")
    ax.text(*image[2], " (width, height)", va="top", color="0.3")
    labels = ("x right", "y down", "z forward")
    for axis, length, text, color in zip(np.eye(3), (1.9, 1.2, 3.9), labels, AXIS_COLORS, strict=True):
        draw_arrow(ax, np.zeros(2), length * axis @ OBLIQUE, text, color)
    ax.text(-0.15, 0, "camera\nframe", ha="right", va="center", weight="bold")

    box = Box((0, 0.8, 8), (2, 1.6, 0.9), yaw_pitch_roll_deg_to_quaternion((0, 0, 0)))
    corners = box.corners() @ OBLIQUE
    ax.plot(*corners[EDGES].T, color="0.55", lw=0.9)
    ax.fill(*corners[FACES[0]].T, color="0.5", alpha=0.15, lw=0)
    draw_plane(ax, box, OBLIQUE, "0.35")
    labels = ("x nose\n(length)", "y left\n(width)", "z up (height)")
    for tip, text, color in zip(box.pose.apply(np.diag([2.1, 2.5, 1.3])), labels, AXIS_COLORS, strict=True):
        draw_arrow(ax, box.center @ OBLIQUE, tip @ OBLIQUE, text, color)
    ax.text(7.6, -0.85, "body frame", ha="center", va="top", weight="bold")
    ax.text(7.6, -1.15, "level and flying straight away: all angles are 0", ha="center", va="top", color="0.3")
    ax.set(xlim=(-1.1, 10.6), ylim=(-1.6, 1.8))


def draw_angle(ax: Axes, angle_index: int, title: str, view: np.ndarray, pointer: tuple[float, ...]) -> None:
    def make_rotated_box(angle_deg: float) -> Box:
        return Box((0, 0, 0), (1, 1, 1), yaw_pitch_roll_deg_to_quaternion(angle_deg * np.eye(3)[angle_index]))

    draw_plane(ax, make_rotated_box(0), view, "0.82")
    draw_plane(ax, make_rotated_box(30), view, "0.3")
    arc = np.array([make_rotated_box(angle_deg).pose.apply(pointer) for angle_deg in range(31)]) @ view
    ax.plot(*arc[:-2].T, color="#d95f02", lw=1.8)
    ax.annotate("", arc[-1], arc[-4], arrowprops={"arrowstyle": "-|>", "color": "#d95f02", "lw": 1.8, "shrinkB": 0})
    ax.set_title(title, fontsize="medium")
    ax.set(xlim=(-1.5, 1.5), ylim=(-1.35, 1.25))


def draw_conventions() -> None:
    figure = Figure(figsize=(9.5, 5.4), layout="constrained")
    axes = figure.subplot_mosaic("aaa;ypr", height_ratios=(1.3, 1))
    draw_frames(axes["a"])
    draw_angle(axes["y"], 0, "yaw +30°: nose right\n(seen from above)", FROM_ABOVE, (1.15, 0, 0))
    draw_angle(axes["p"], 1, "pitch +30°: nose up\n(seen from the right)", FROM_THE_RIGHT, (1.15, 0, 0))
    draw_angle(axes["r"], 2, "roll +30°: right side down\n(seen from the camera)", FROM_BEHIND, (0, -1, 0))
    for ax in axes.values():
        ax.set_aspect("equal")
        ax.set_axis_off()
    figure.savefig(IMAGES / "conventions.png", dpi=110)


def draw_overview() -> None:
    with TemporaryDirectory() as temporary_directory:
        splits = [{"name": "val", "sequences": 1, "frames": 2}]
        scene = {"backgrounds": ["river"], "conditions": ["cloudy"], "aircraft": (6, 6), "focal_px": (1900, 2100)}
        ds = simulate(temporary_directory, splits=splits, workers=1, rigs=["fixed"], **scene)
        results = simulated_results(ds, 18, range_error=0.06, clutter=0.2).drop_columns("track_id")
        frame = ds.render_frame(ds.frame[0], results, color_by="match").array
        plot = Figure(figsize=(10, 2.9), layout="constrained")
        ds.render_views(ds.frame[0], results, views=["top", "error"], ax=plot.subplots(1, 2, width_ratios=(1.7, 1)))
    plot.savefig(page := io.BytesIO(), dpi=128)
    plot_image = np.asarray(PIL.Image.open(page).convert("RGB"))
    write_image(IMAGES / "overview.jpg", np.vstack([frame, plot_image]), 84, sharp_color=True)


if __name__ == "__main__":
    draw_conventions()
    draw_overview()
