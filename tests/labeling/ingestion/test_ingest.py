import shutil
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from laa3d_devkit import LAA3D, Camera, LAA3DError
from laa3d_devkit.labeling import ingest
from laa3d_devkit.media import write_video
from laa3d_devkit.media.video_reader import VideoReader

pytest.importorskip("scenedetect")


def make_texture(seed, side=512):
    rng = np.random.default_rng(seed)
    layers = [cv2.resize(rng.normal(size=(n, n)), (side, side), interpolation=cv2.INTER_CUBIC) for n in (12, 30, 70)]
    return np.clip(128 + 35 * sum(layers), 0, 255).astype(np.uint8)


def make_panning_frames(seed, frames):
    return [make_texture(seed, 160)[:48, step : step + 64] for step in range(frames)]


@pytest.fixture
def clip(tmp_path):
    write_video(tmp_path / "clip.mp4", [*make_panning_frames(0, 20), *make_panning_frames(1, 15)], 25)
    return tmp_path / "clip.mp4"


def test_ingest_fov_accounts_for_pixel_aspect(tmp_path):
    with av.open(str(tmp_path / "wide.mp4"), "w") as container:
        context = (stream := container.add_stream("libx264", 25)).codec_context
        context.width, context.height, context.pix_fmt, context.sample_aspect_ratio = 48, 36, "yuv420p", Fraction(4, 3)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((36, 48, 3), np.uint8), "rgb24")))
        container.mux(stream.encode(None))
    camera = ingest(tmp_path / "wide.mp4", tmp_path / "ds", hfov_deg=90).get_sample(0).camera
    assert (camera.fx, camera.fy, camera.cx, camera.width) == pytest.approx((24, 32, 24, 48))
    assert "not square" in ingest(tmp_path / "wide.mp4", tmp_path / "unknown").sequence[0].tags["camera"]


def test_ingest_detects_calibration_size_from_principal_point(clip, tmp_path):
    lens = tmp_path / "lens.csv"
    lens.write_text("fx,fy,cx,cy\n90,90,63,47\n")
    with pytest.raises(LAA3DError, match="far from the center of an image of 64x48"):
        ingest(clip, tmp_path / "ds", camera=lens)
    lens.write_text("fx,fy,cx,cy,image_width,image_height\n90,90,63,47,64,48\n")
    assert ingest(clip, tmp_path / "ds", camera=lens).get_sample(0).camera.cx == 63


def test_ingest_creates_unlabeled_sequence_per_shot(clip, tmp_path):
    ds = ingest(clip, tmp_path / "ds", hfov_deg=90)
    assert [(item.name, item.first_frame, item.frame_count) for item in ds.sequence] == [
        ("clip-01", "clip-01/0", 20),
        ("clip-02", "clip-02/20", 15),
    ]
    sample = ds.get_sample("clip-02/23")
    assert sample.boxes is None and sample.timestamp == pytest.approx(23 / 25) and ds.check().ok
    assert (
        sample.camera.fx == pytest.approx(32)
        and np.abs(sample.image[..., 1] - 1.0 * make_panning_frames(1, 4)[3]).mean() < 5
    )

    with pytest.raises(LAA3DError, match="holds a dataset already"):
        ingest(clip, tmp_path / "ds", hfov_deg=90)
    with pytest.raises(LAA3DError, match="share its name"):
        ingest(clip, tmp_path / "ds", hfov_deg=90, append=True)
    with pytest.raises(LAA3DError, match="share its name with the sequence 'clip-02'"):
        ingest([clip, shutil.copy(clip, tmp_path / "clip-02.mp4")], tmp_path / "both", hfov_deg=90)
    more = ingest(clip.rename(tmp_path / "b.mp4"), ds.root, dfov_deg=60, every=10, cut_threshold=None, append=True)
    assert [frame.number for frame in more.select(sequence="b").frame] == [0, 10, 20, 30] and len(more.frame) == 39


def test_ingest_preserves_variable_rate_timestamps(tmp_path):
    times_ms = [0, 40, 80, 200, 240, 500]
    with av.open(str(tmp_path / "uneven.mkv"), "w") as file:
        stream = file.add_stream("mjpeg", width=64, height=48, pix_fmt="yuvj420p")
        stream.codec_context.time_base = Fraction(1, 1000)
        for time_ms, image in zip(times_ms, make_panning_frames(0, 6), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "gray")
            frame.pts, frame.time_base = time_ms, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    ds = ingest(tmp_path, tmp_path / "ds", hfov_deg=40)
    assert [1000 * frame.timestamp for frame in ds.frame] == pytest.approx(times_ms)


def test_ingest_supports_zoom_and_rejects_short_calibration(clip, tmp_path):
    rows = ["frame,fx,fy,cx,cy,k1", *(f"{n}.0,{100 + n},{100 + n},32,24,-0.1" for n in range(35))]
    (tmp_path / "zoom.csv").write_text("\n".join(rows[:-1]))
    with pytest.raises(LAA3DError, match="no row for frame 34"):
        ingest(clip, tmp_path / "ds", camera=tmp_path / "zoom.csv")
    assert not list(tmp_path.glob("ds/**/*.*"))
    (tmp_path / "zoom.csv").write_text("\n".join(rows))
    ds = ingest(clip, tmp_path / "ds", camera=tmp_path / "zoom.csv")
    assert ds.frame[30].camera == Camera(130, 130, 32, 24, 64, 48, (-0.1, 0, 0, 0))
    with pytest.raises(LAA3DError, match="is for images of 640x480"):
        ingest(clip, tmp_path / "other", camera=Camera.from_fov(640, 480, hfov_deg=40))


def test_ingest_calibrates_frames_spanned_by_colmap_model(clip, tmp_path):
    pytest.importorskip("pycolmap")
    model = tmp_path / "scene" / "sparse"
    model.mkdir(parents=True)
    (model / "cameras.txt").write_text("1 PINHOLE 128 96 200 200 64 48\n2 SIMPLE_RADIAL 128 96 400 64 48 -0.2\n")
    (model / "images.txt").write_text("1 1 0 0 0 0 0 0 1 v2_0002.png\n\n2 1 0 0 0 -4 0 0 2 v2_0012.png\n\n")
    (model / "points3D.txt").touch()
    ds = ingest(clip, tmp_path / "ds", camera=model.parent, metric_poses=True)
    assert [frame.number for frame in ds.frame if frame.camera] == list(range(2, 13))
    assert ds.frame[7].camera == Camera(150, 150, 32, 24, 64, 48, (-0.1, 0, 0, 0))
    assert ds.frame[7].world_T_camera.translation.tolist() == [2, 0, 0] and ds.frame[13].world_T_camera is None
    assert ds.sequence["clip-02"].tags["camera"].startswith("unknown")
    assert ingest(clip, tmp_path / "unscaled", camera=model).frame[7].world_T_camera is None


def make_room_corner(position, rotation, focal_px):
    """What a 320x240 camera sees of the walls x = 0, y = 0 and z = 0, by casting its rays."""
    u, v = np.meshgrid(np.arange(320) - 159.5, np.arange(240) - 119.5)
    rays = np.stack([u, v, np.full(u.shape, focal_px)], axis=-1) @ rotation.T
    reach = np.where(rays < 0, -position / np.minimum(rays, -1e-9), np.inf)
    hit = (position + rays * reach.min(axis=-1, keepdims=True)).astype(np.float32) * 50
    walls = [cv2.remap(WALLS[i], hit[..., i - 1], hit[..., i - 2], cv2.INTER_LINEAR) for i in range(3)]
    return np.choose(reach.argmin(axis=-1), walls)


WALLS = [make_texture(seed) for seed in range(3)]


def render_video(motion):
    for step in np.linspace(-1, 1, 12):
        turn = np.pi / 4 + (0.5 * step if motion != "pan" else 0)
        position = np.array([8 * np.cos(turn), 8 * np.sin(turn), 5 + 1.5 * np.cos(3 * step) * (motion != "pan")])
        forward = (np.array([1, 1, 1 + step]) - position) / np.linalg.norm(np.array([1, 1, 1 + step]) - position)
        rotation = Rotation.align_vectors([forward, [0, 0, -1]], np.eye(3)[[2, 1]], [np.inf, 1])[0].as_matrix()
        yield make_room_corner(position, rotation, 350 * (1 + 0.15 * step * (motion == "zoom")))


@pytest.mark.parametrize("motion", ["orbit", "pan", "zoom"])
def test_estimate_camera_requires_constrained_focal_length(tmp_path, caplog, motion):
    pytest.importorskip("pycolmap")
    write_video(tmp_path / "room.mp4", render_video(motion), 10)
    ds = ingest(tmp_path / "room.mp4", tmp_path / "ds", cut_threshold=None)
    if motion == "orbit":
        assert ds.frame[0].fx == pytest.approx(350, rel=0.02) and ds.frame[0].world_T_camera is None
    else:
        assert (ds.frame[0].fx, ds.frame[0].image_width) == (None, 320) and "room has no camera" in caplog.text


def test_ingest_detects_cuts_between_halmstad_clips(real_data, tmp_path):
    clips = [VideoReader.open(path) for path in sorted((real_data / "halmstad-drone-video").glob("*.mp4"))]
    (tmp_path / "list.txt").write_text("".join(f"file '{clip.path.resolve()}'\n" for clip in clips))
    with (
        av.open(str(tmp_path / "list.txt"), format="concat", options={"safe": "0"}) as source,
        av.open(str(tmp_path / "joined.mp4"), "w") as joined,
    ):
        stream = joined.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.stream = stream
            joined.mux(packet)
    ds = ingest(tmp_path / "joined.mp4", tmp_path / "ds", hfov_deg=24)
    assert [sequence.frame_count for sequence in ds.sequence] == [clip.count_frames() for clip in clips]


def test_ingest_missing_dependency_names_extra(clip, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "scenedetect", None)
    with pytest.raises(LAA3DError, match=r'pip install ".\[labeling\]"'):
        ingest(clip, tmp_path / "ds", hfov_deg=40)
    with pytest.raises(LAA3DError, match=r"does not exist|no dataset"):
        LAA3D(tmp_path / "ds")
