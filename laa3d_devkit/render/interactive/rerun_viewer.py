"""Log a sequence to Rerun: the image, camera frustum, boxes, trails and forecasts on one timeline."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import cv2
import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Boxes, Transform
from laa3d_devkit.media import encode_image
from laa3d_devkit.render.frames.frame import Background
from laa3d_devkit.render.frames.layer_builder import DrawOptions, LayerBuilder
from laa3d_devkit.render.frames.sequence import compute_playback_rate_hz, iter_backgrounds, resolve_sequence
from laa3d_devkit.render.frames.trajectory_data import FORECAST, TrackPaths, load_forecasts
from laa3d_devkit.render.interactive.rerun_widget import create_viewer_widget
from laa3d_devkit.render.overlay.layers import Layer, TrackKey
from laa3d_devkit.render.overlay.wireframe import compute_heading_markers
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import check_not_exists, resolve_path
from laa3d_devkit.utils.imports import require_extra
from laa3d_devkit.utils.text import is_notebook
from laa3d_devkit.utils.typing import FloatArray, PathLike

with require_extra("viewer"):
    import rerun as rr
    import rerun.blueprint as rrb

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from laa3d_devkit.tables.schema.records import Sequence

_TIMELINE = "frame"
_TRAIL_FRAMES = 100
_LINE_RADIUS = -1.0  # A negative radius is in screen points, which keeps distant aircraft visible.


def view(
    dataset: BaseDataset,
    sequence: str | Sequence | None = None,
    results: Any = None,
    *,
    format: str = "table",
    forecasts: Any = None,
    out_path: PathLike | None = None,
    force: bool = False,
    frame_rate_hz: float | None = None,
    width_px: int | None = None,
    **draw_options: Unpack[DrawOptions],
) -> Any:
    """Show a sequence in Rerun: inline in a notebook, and otherwise in a window.

    Args:
        dataset: A dataset or a selection.
        sequence: A name or record. The default is the first sequence with predictions, or else the first.
        results: Predictions, as for `render_frame`.
        format: The format of `results`.
        forecasts: Forecasts, as for `evaluate_forecast`.
        out_path: Save an `.rrd` recording to this path instead of opening the viewer.
        force: Overwrite an existing `out_path`.
        frame_rate_hz: Playback rate. The default plays the sequence in real time.
        width_px: Image width. The default is the original width.
        **draw_options: See `DrawOptions`. Without `results`, `color_by` defaults to "track".

    Returns:
        The recording's path with `out_path`, the widget in a notebook, and otherwise None.
    """
    record, frame_indices, results = resolve_sequence(dataset, sequence, results, format)
    draw_options.setdefault("color_by", "track" if results is None else "source")
    builder = LayerBuilder(dataset, frame_indices, results, **draw_options)
    forecasts_by_track, steps = (
        load_forecasts(builder, forecasts),
        np.diff(dataset.selection.store.get_column("frame", "number")[frame_indices]),
    )
    if frame_rate_hz is not None and not 0 < frame_rate_hz < np.inf:
        raise LAA3DError(f"frame_rate_hz (--fps) must be a positive number, got {frame_rate_hz}.")
    timeline_fps = (frame_rate_hz or compute_playback_rate_hz(dataset, record, frame_indices)) * (
        np.median(steps) if len(steps) else 1
    )
    recording = rr.RecordingStream("laa3d", recording_id=uuid4())

    def log_recording() -> None:
        recording.send_recording_name(record.name)
        _log_sequence(recording, builder, forecasts_by_track, width_px, float(timeline_fps))
        recording.flush()

    if out_path is not None:
        target = resolve_path(out_path)
        if target.suffix.lower() != ".rrd":
            raise LAA3DError(f"Cannot write a recording whose name ends in {target.suffix!r}. Use .rrd.")
        check_not_exists(target, force=force)
        with write_file_atomically(target) as temporary_path:
            temporary_path.touch()  # Fail on an unwritable path before logging.
            stream = rr.binary_stream(recording)  # Rerun's file writer may hang or fail silently on a full disk.
            log_recording()
            temporary_path.write_bytes(stream.read() or b"")
        return target
    widget = _open_viewer(recording)
    log_recording()
    return widget


def _open_viewer(recording: rr.RecordingStream) -> Any:
    """Return the viewer widget in a notebook; otherwise open a window and return None."""
    if is_notebook():
        return create_viewer_widget(recording)
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise LAA3DError(
            "There is no display to open a window on. Save a recording with --out FILE.rrd (out_path=), and open "
            "it on another machine with `rerun FILE.rrd`."
        )
    # Rerun finds its executable on PATH, which omits a virtual environment that is not activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    recording.spawn(hide_welcome_screen=True)
    return None


def _log_sequence(
    recording: rr.RecordingStream,
    builder: LayerBuilder,
    forecasts: dict[TrackKey, dict[int, FloatArray]],
    width_px: int | None,
    timeline_fps: float,
) -> None:
    track_paths = TrackPaths(builder)
    recording.log(
        "world", rr.ViewCoordinates.RIGHT_HAND_Z_UP if track_paths.in_world else rr.ViewCoordinates.RDF, static=True
    )
    samples = (Sample(builder.dataset.selection, row) for row in builder.frame_indices.tolist())
    pose = next((pose for pose in map(track_paths.get_pose, samples) if pose is not None), Transform())
    for index, (sample, background) in enumerate(iter_backgrounds(builder, width_px, "Recording")):
        # A frame without a pose is shown from the previous pose, and adds nothing to the trails.
        layers, pose = builder.build_layers(sample), track_paths.get_pose(sample) or pose
        if not index:
            max_range_m = max((layer.boxes.range_m.max(initial=10) for layer in layers), default=50)
            recording.send_blueprint(_build_blueprint(pose, max_range_m, track_paths.in_world, timeline_fps))
        recording.set_time(_TIMELINE, sequence=sample.number)
        _log_camera(recording, pose, background, max_range_m / 5)
        _log_boxes(recording, "world/truths", pose, [layer for layer in layers if not layer.style.dashed])
        if builder.results is not None:
            _log_boxes(recording, "world/results", pose, [layer for layer in layers if layer.style.dashed])
        track_paths.add(sample, layers)
        active_tracks = [
            f
            for track_key, f in track_paths.tracks.items()
            if track_key.track_id is not None and f.frame_numbers[-1] == sample.number
        ]
        trails = [np.array(track.positions_m[-_TRAIL_FRAMES:]) for track in active_tracks]
        recording.log(
            "world/trails",
            rr.LineStrips3D(trails, colors=[f.colors[-1] for f in active_tracks], radii=_LINE_RADIUS / 2),
        )
        if forecasts:
            paths_m = [
                forecast_by_frame[sample.number]
                for forecast_by_frame in forecasts.values()
                if sample.number in forecast_by_frame
            ]
            recording.log("world/forecasts", rr.LineStrips3D(paths_m, colors=FORECAST.color, radii=_LINE_RADIUS))


def _log_camera(recording: rr.RecordingStream, pose: Transform, background: Background, plane_m: float) -> None:
    image, camera, _ = background
    recording.log("world/camera", rr.Transform3D(translation=pose.translation, mat3x3=pose.matrix[:3, :3]))
    if camera is not None:
        if camera.distortion is not None:  # Rerun supports only pinhole cameras.
            opencv_K = camera.K - np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
            image = np.asarray(cv2.undistort(image, opencv_K, np.array(camera.distortion)))
        size = camera.width, camera.height
        pinhole = rr.Pinhole(image_from_camera=camera.K, resolution=size, image_plane_distance=plane_m)
        recording.log("world/camera/image", pinhole)
    recording.log("world/camera/image", rr.EncodedImage(contents=encode_image(image, ".jpg"), media_type="image/jpeg"))


def _log_boxes(recording: rr.RecordingStream, entity: str, pose: Transform, layers: list[Layer]) -> None:
    """Log the boxes of `layers`. An empty batch is logged too, which clears the previous frame's boxes."""
    members = [(layer, row) for layer in layers for row in range(len(layer.boxes))]
    boxes = Boxes.concatenate(layer.boxes for layer in layers)
    colors = np.array([layer.color(row) for layer, row in members], np.uint8).reshape(-1, 3)
    poses = pose @ Transform(boxes.drawn_rotation, boxes.center)
    xyzw, labels = np.roll(poses.rotation, -1, axis=1), [layer.label(row) for layer, row in members]
    shapes = rr.Boxes3D(
        sizes=boxes.size, centers=poses.translation, quaternions=xyzw, colors=colors, radii=_LINE_RADIUS
    )
    recording.log(f"{entity}/boxes", shapes)
    headings_m = pose.apply(compute_heading_markers(boxes.corners()))[boxes.has_rotation]
    recording.log(
        f"{entity}/noses", rr.LineStrips3D(list(headings_m), colors=colors[boxes.has_rotation], radii=_LINE_RADIUS)
    )
    # Rerun centers a box's label on the box, so attach the label to a point below it.
    below_m = pose.apply(boxes.center + np.linalg.norm(boxes.size, axis=1)[:, None] * [0, 0.4, 0])
    recording.log(f"{entity}/labels", rr.Points3D(below_m, colors=colors, radii=0, labels=labels, show_labels=True))


def _build_blueprint(pose: Transform, max_range_m: float, in_world: bool, timeline_fps: float) -> rrb.Blueprint:
    """Return a layout with the image beside a 3D view from behind, above and to the right of the camera."""
    position_m, target_m = pose.apply(max_range_m * np.array([[0.45, -0.3, -0.3], [0, 0, 0.4]]))
    eye = rrb.EyeControls3D(position=position_m, look_target=target_m, eye_up=(0, 0, 1) if in_world else (0, -1, 0))
    image = rrb.Spatial2DView(name="Image", origin="world/camera/image", contents="world/**")
    view_3d = rrb.Spatial3DView(name="World" if in_world else "Camera frame", origin="world", eye_controls=eye)
    timeline = rrb.TimePanel(state="collapsed", timeline=_TIMELINE, fps=timeline_fps)
    return rrb.Blueprint(rrb.Horizontal(image, view_3d, column_shares=[3, 2]), timeline, collapse_panels=True)
