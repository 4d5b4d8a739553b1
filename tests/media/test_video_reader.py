import os
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.media.listing import list_image_files, list_video_files
from laa3d_devkit.media.video_reader import VideoReader, select_evenly_spaced

TIMES_MS = np.cumsum([0] + [40, 40, 120] * 13)


def write_test_video(path, codec="libx264") -> VideoReader:
    """Frame i is red at 6 i, and is shown at TIMES_MS[i]."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options={"g": "7", "bf": "2", "sc_threshold": "0"})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 64, 48, "yuv420p"
        for number, time_ms in enumerate(TIMES_MS):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), (6 * number, 90, 30), np.uint8), "rgb24")
            frame.pts, frame.time_base = int(time_ms) // 40, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return VideoReader.open(path)


@pytest.mark.parametrize(
    "stems", [["0.05", "0.1", "0.15", "1.0"], ["t_9.95", "t_10.0", "t_10.125", "t_10.2"], ["a1.9", "a1.10"]]
)
def test_image_listing_sorts_decimal_timestamps(tmp_path, stems):
    for stem in stems:
        (tmp_path / f"{stem}.jpg").touch()
    assert [path.stem for path in list_image_files(tmp_path)] == stems


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_image_listing_rejects_non_utf8_name(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.jpg")).touch()
    with pytest.raises(LAA3DError, match="not UTF-8"):
        list_image_files(tmp_path)


@pytest.mark.parametrize("name", ["clip.mkv", "clip.avi"])
def test_video_reader_warns_on_truncated_file(tmp_path, name, caplog):
    path = write_test_video(tmp_path / name, "mpeg4").path
    assert len(list(VideoReader.open(path).iter_frames())) == 40
    assert not caplog.text
    with av.open(str(path)) as container:
        middle = list(container.demux(video=0))[10].pos
    path.write_bytes(path.read_bytes()[:middle])
    assert len(list(VideoReader.open(path).iter_frames())) <= 10
    assert "cut short" in caplog.text


def test_video_reader_accepts_longer_audio_stream(tmp_path, caplog):
    with av.open(str(tmp_path / "clip.mkv"), "w") as container:
        picture, sound = container.add_stream("mpeg4", 25), container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        black = av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8), "rgb24")
        container.mux([*picture.encode(black), *picture.encode(None), *sound.encode(silence), *sound.encode(None)])
    video = VideoReader.open(tmp_path / "clip.mkv")
    assert video.duration_s > 2.5
    assert len(list(video.iter_frames())) == 1
    assert not caplog.text


def test_listing_uses_natural_order(tmp_path):
    for name in ("10.jpg", "9.PNG", ".hidden.jpg", "notes.txt", "b10.mp4", "b2.MOV"):
        (tmp_path / name).touch()
    assert [path.name for path in list_image_files(tmp_path)] == ["9.PNG", "10.jpg"]
    assert [path.name for path in list_video_files(tmp_path)] == ["b2.MOV", "b10.mp4"]


def test_evenly_spaced_returns_bin_centers():
    assert select_evenly_spaced(100, 5) == [10, 30, 50, 70, 90]
    assert select_evenly_spaced(3, 5) == [0, 1, 2]
    assert select_evenly_spaced(0, 5) == []


def test_video_reader_preserves_timestamps_and_colors(tmp_path):
    video = write_test_video(tmp_path / "a.mp4")
    frames = list(video.iter_frames())
    assert (video.width, video.height, video.count_frames()) == (64, 48, 40)
    assert [frame.time_s for frame in frames] == pytest.approx(TIMES_MS / 1000)
    assert frames[30].image[0, 0].tolist() == pytest.approx([180, 90, 30], abs=6)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.h264", "a.avi"])
@pytest.mark.parametrize("count", [1, 3, 13, 100])
def test_video_sample_matches_sequential_decoding(tmp_path, name, count):
    video = write_test_video(tmp_path / name)
    frames, sample = list(video.iter_frames()), list(video.sample_frames(count))
    assert [frame.number for frame in sample] == select_evenly_spaced(40, count)
    for frame in sample:
        assert np.array_equal(frame.image, frames[frame.number].image)


def test_video_timestamps_increase_with_avi_b_frames(tmp_path):
    assert np.all(np.diff([frame.time_s for frame in write_test_video(tmp_path / "a.avi").iter_frames()]) > 0)


def test_video_reader_rejects_invalid_files(tmp_path):
    (tmp_path / "junk.mp4").write_text("junk")
    with pytest.raises(LAA3DError, match=r"junk\.mp4 is not a readable video"):
        VideoReader.open(tmp_path / "junk.mp4")
    with pytest.raises(NotFoundError, match="does not exist"):
        VideoReader.open(tmp_path / "absent.mp4")
