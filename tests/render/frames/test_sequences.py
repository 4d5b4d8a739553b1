import base64
import os
import subprocess
import sys

import av
import numpy as np
import PIL.Image
import pytest
import typer
from typer.testing import CliRunner

from laa3d_devkit import Camera, LAA3DError
from laa3d_devkit.cli.render import render
from laa3d_devkit.media import write_image, write_video
from tests.render.scenes import SMALL_CAMERA, is_pink, make_image, write_flight, write_results

FLAT_MEMORY = """
import resource, sys
from laa3d_devkit import LAA3D
ds, out, peaks = LAA3D(sys.argv[1]), sys.argv[2], []
for part in (ds.select(number=(0, 39)), ds):
    for frame in part.frame:
        ds.render_frame(frame, out_path=f"{out}/{frame.number}.jpg")
    part.render_sequence("flight", out_path=f"{out}/all.mp4", force=True)
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
assert "matplotlib.pyplot" not in sys.modules
print(peaks[1] - peaks[0])
"""


def decode_video(path):
    with av.open(str(path)) as video:
        stream = video.streams.video[0]
        return (
            stream.codec_context.name,
            stream.average_rate,
            [f.to_ndarray(format="rgb24") for f in video.decode(stream)],
        )


def run_render_command(*arguments):
    app = typer.Typer()
    app.command()(render)
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False).output


@pytest.mark.skipif(sys.platform == "win32", reason="needs the module resource")
def test_headless_rendering_uses_constant_memory(tmp_path):
    ds = write_flight(tmp_path / "set", 200, SMALL_CAMERA.resize(480, 270), frame_rate_hz=30)
    env = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    # A shell in between, since a child's peak memory would start at that of the test run.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", FLAT_MEMORY, ds.root, tmp_path / "out"]
    growth_mb = float(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)
    assert growth_mb < 25  # keeping the other 160 pictures would take 60
    assert len(list((tmp_path / "out").glob("*.jpg"))) == len(decode_video(tmp_path / "out" / "all.mp4")[2]) == 200


def test_render_sequence_preserves_order_and_rate(tmp_path):
    ds = write_flight(tmp_path / "set", 4, Camera(400, 400, 160, 90, 321, 181), step=3, frame_rate_hz=30)
    assert ds.render_sequence("flight", out_path=tmp_path / "out.mp4").frame_count == 4
    codec, rate_hz, images = decode_video(tmp_path / "out.mp4")
    assert (codec, rate_hz, images[0].shape) == ("h264", 10, (182, 322, 3))
    pictures = np.array([ds.render_frame(frame).array for frame in ds.frame], int)
    errors = np.array([np.abs(pictures - image[:181, :321]).mean(axis=(1, 2, 3)) for image in images])
    assert errors.argmin(axis=1).tolist() == [0, 1, 2, 3]
    assert errors.diagonal().max() < 4


def test_write_video_preserves_colors(tmp_path):
    write_video(tmp_path / "out.mp4", [make_image(color=(200, 40, 90))], 25)
    assert decode_video(tmp_path / "out.mp4")[2][0][300, 600] == pytest.approx([200, 40, 90], abs=4)


@pytest.mark.parametrize(
    ("images", "rate_hz", "words"),
    [
        ([], 25, "no images"),
        ([make_image(SMALL_CAMERA), make_image()], 25, "one size"),
        ([make_image(SMALL_CAMERA)], 0, "frame rate"),
    ],
)
def test_write_video_rejects_invalid_input_atomically(tmp_path, images, rate_hz, words):
    with pytest.raises(LAA3DError, match=words):
        write_video(tmp_path / "out.mp4", images, rate_hz)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["out.mp4", "out"])
def test_render_sequence_leaves_no_output_on_error(tmp_path, name):
    ds = write_flight(tmp_path / "set", 3, frame_rate_hz=10)
    write_image(ds.get_sample(2).path, make_image())
    with pytest.raises(LAA3DError, match="1280x720"):
        ds.render_sequence("flight", out_path=tmp_path / name)
    assert os.listdir(tmp_path) == ["set"]


def test_render_sequence_warns_once_about_missing_images(tmp_path, caplog):
    ds = write_flight(tmp_path / "set", 3)
    for index in (0, 2):
        os.remove(ds.get_sample(index).path)
    ds.render_sequence("flight", out_path=tmp_path / "out.mp4")
    assert ["no frame rate" in caplog.messages[0], *caplog.messages[1:]] == [True, "No image: 2 of 3 frames."]


def test_render_command_requires_force_to_overwrite(tmp_path):
    ds, out = write_flight(tmp_path / "set", 2), tmp_path / "out.png"
    results = write_results(tmp_path / "r.csv", (-2, 0.4), (2, 0.6))
    run_render_command(ds.root, "--frame", "flight/0", "--results", results, "--min-score", 0.5, "--out", out)
    first = ds.render_frame("flight/0", results, min_score=0.5).array
    with pytest.raises(LAA3DError, match="--force"):
        run_render_command(ds.root, "--frame", "flight/1", "--out", out)
    assert np.array_equal(PIL.Image.open(out), first)
    assert is_pink(first).any()
    run_render_command(ds.root, "--frame", "flight/1", "--out", out, "--force")
    assert np.array_equal(PIL.Image.open(out), ds.render_frame("flight/1").array)
    with pytest.raises(LAA3DError, match="dataset's image"):
        run_render_command(ds.root, "--frame", "flight/1", "--out", ds.get_sample(0).path, "--force")


def test_render_command_writes_sequence(tmp_path):
    ds = write_flight(tmp_path / "set", 2)
    assert "2 frames" in run_render_command(ds.root, "--sequence", "flight", "--out", tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["000000.jpg", "000001.jpg"]
    run_render_command(ds.root, "--sequence", "flight", "--out", tmp_path / "out.mp4", "--fps", 5)
    assert decode_video(tmp_path / "out.mp4")[1] == 5
    for arguments, message in (
        (["--sequence", "flight", "--out", tmp_path / "out"], "--force"),
        (["--sequence", "flight", "--out", tmp_path / "out.mp4"], "--force"),
        (["--sequence", "flight", "--out", tmp_path / "out.avi"], "or a directory"),
        (["--sequence", "fligt", "--out", tmp_path / "new"], "Did you mean"),
        (["--out", tmp_path / "new"], "exactly one of --frame"),
    ):
        with pytest.raises(LAA3DError, match=message):
            run_render_command(ds.root, *arguments)


def test_render_sequence_writes_looping_gif(tmp_path):
    ds = write_flight(tmp_path / "set", 3, frame_rate_hz=5)
    video = ds.render_sequence(out_path=tmp_path / "out.gif")
    assert video._repr_html_().startswith("<img")
    with PIL.Image.open(tmp_path / "out.gif") as gif:
        assert (gif.n_frames, gif.size, gif.info["duration"], gif.info["loop"]) == (3, (640, 360), 200, 0)
        gif.seek(2)
        last = np.asarray(gif.convert("RGB"), int)
    errors = [np.abs(last - ds.render_frame(frame, width_px=640).array).mean() for frame in ds.frame]
    assert np.argmin(errors) == 2
    assert min(errors) < 2


def test_render_sequence_embeds_video_without_path(tmp_path, monkeypatch):
    ds = write_flight(tmp_path / "set", 3, frame_rate_hz=5)
    monkeypatch.chdir(tmp_path)
    data = base64.b64decode(ds.render_sequence()._repr_html_().split("base64,")[1].split('"')[0])
    assert os.listdir() == ["set"]
    (tmp_path / "out.mp4").write_bytes(data)
    codec, rate_hz, images = decode_video(tmp_path / "out.mp4")
    assert (codec, rate_hz, len(images)) == ("h264", 5, 3)
