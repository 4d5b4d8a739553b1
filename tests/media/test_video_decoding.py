"""Display orientation, frame rates, bit depth and damage of videos, against OpenCV and the encoded values."""

import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.labeling import ingest
from laa3d_devkit.media import write_video
from laa3d_devkit.media.video_reader import VideoReader

IDENTITY_MATRIX = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)


def encode_video(path, images, codec="libx264", rate=30, timestamps=None, pix_fmt="yuv420p", aspect=None, **options):
    with av.open(str(path), "w") as container:
        container.metadata["title"] = "cafe-title"
        stream = container.add_stream(codec, rate, options=options)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = pix_fmt
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for index, image in enumerate(images):
            av_frame = av.VideoFrame.from_ndarray(image, "rgb24" if image.ndim == 3 else "gray16le")
            av_frame.pts, av_frame.time_base = timestamps[index] if timestamps else index, 1 / Fraction(rate)
            container.mux(stream.encode(av_frame))
        container.mux(stream.encode(None))
    return path


def create_numbered_images(count):
    """Return noisy images whose top rows have the gray level 40 + index."""
    images = np.random.default_rng(0).integers(0, 255, (count, 48, 64, 3), np.uint8)
    images[:, :16] = 40 + np.arange(count)[:, None, None, None]
    return list(images)


def write_oriented_video(path, a, b, c, d, aspect=None):
    """Write 96x64 frames with a white 16x16 top left corner, and the display matrix ((a, b), (c, d))."""
    image = np.zeros((64, 96, 3), np.uint8)
    image[:16, :16] = 255
    data = encode_video(path, [image] * 3, aspect=aspect).read_bytes()
    start = data.index(IDENTITY_MATRIX, data.index(b"tkhd"))
    path.write_bytes(data[:start] + struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16) + data[start + 20 :])
    return path


def read_packet_extents(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize("matrix", [(1, 0, 0, 1), (0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0)])
def test_video_rotates_frames_as_opencv_does(tmp_path, matrix):
    video = VideoReader.open(write_oriented_video(tmp_path / "a.mp4", *matrix))
    capture = cv2.VideoCapture(str(video.path))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    expected = capture.read()[1]
    assert (video.height, video.width) == expected.shape[:2]
    for frame in (next(video.iter_frames()), next(video.sample_frames(1))):
        assert np.array_equal(frame.image > 128, expected > 128)


@pytest.mark.parametrize(
    ("matrix", "corner"),
    [((-1, 0, 0, 1), (0, -1)), ((1, 0, 0, -1), (-1, 0)), ((0, 1, 1, 0), (0, 0)), ((0, -1, -1, 0), (-1, -1))],
)
def test_video_mirrors_frames_by_the_display_matrix(tmp_path, matrix, corner):
    image = next(VideoReader.open(write_oriented_video(tmp_path / "a.mp4", *matrix)).iter_frames()).image
    assert image.shape[:2] == ((96, 64) if matrix[1] else (64, 96))
    assert image[corner].min() > 200


def test_ingest_applies_the_field_of_view_and_pixel_aspect_to_the_displayed_frame(tmp_path):
    path = write_oriented_video(tmp_path / "a.mp4", 0, 1, -1, 0, aspect=Fraction(4, 3))
    sample = ingest(path, tmp_path / "out", hfov_deg=90, cut_threshold=None).get_sample(0)
    assert sample.image.shape == (96, 64, 3)
    assert (sample.camera.fx, sample.camera.fy) == pytest.approx((32, 24))


@pytest.mark.parametrize("codec", ["mpeg4", "libx264"])
def test_video_takes_its_rate_from_timestamps_when_the_header_has_a_time_base(tmp_path, codec):
    video = VideoReader.open(
        encode_video(tmp_path / "a.avi", create_numbered_images(10), codec, 600, range(0, 600, 60))
    )
    frames = list(video.iter_frames())
    assert video.frame_rate_hz == pytest.approx(10)
    assert video.count_frames() == 10
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(10) / 10)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.wmv", "wmv2"), ("a.flv", "libx264"), ("a.m2ts", "libx264")]
)
def test_video_numbers_frames_consecutively_at_a_variable_rate(tmp_path, caplog, name, codec):
    timestamps = [0, 1, 2, 3, 7, 8, 12, 13, 14, 18]
    video = VideoReader.open(encode_video(tmp_path / name, create_numbered_images(10), codec, timestamps=timestamps))
    assert [frame.number for frame in video.iter_frames()] == list(range(10))
    assert not caplog.text
    assert video.frame_rate_hz == pytest.approx(15)


def test_video_keeps_an_exact_header_rate(tmp_path):
    path = encode_video(tmp_path / "a.mkv", create_numbered_images(20), rate=Fraction(30000, 1001))
    assert VideoReader.open(path).frame_rate_hz == 30000 / 1001


@pytest.mark.parametrize(
    ("name", "codec", "byte_count"),
    [
        ("a.mkv", "libx264", 19_000),
        ("a.ts", "libx264", 19_000),
        ("a.mp4", "libx264", 19_000),
        ("a.avi", "mpeg4", 19_000),
        ("a.wmv", "wmv2", 9_000),
        ("a.flv", "flv", 9_000),
        ("a.mp4", "libx264", 16),
        ("a.mkv", "libx264", 16),
    ],
)
def test_video_keeps_numbers_and_reports_missing_frames_when_corrupt(tmp_path, caplog, name, codec, byte_count):
    path = encode_video(tmp_path / name, create_numbered_images(120), codec, g="10", sc_threshold="0")
    clean = {frame.number: (frame.time_s, frame.image) for frame in VideoReader.open(path).iter_frames()}
    data, start = bytearray(path.read_bytes()), read_packet_extents(path)[43][0] + 4 * (name == "a.mkv")
    data[start : start + byte_count] = b"\xff" * 16 if byte_count == 16 else bytes(byte_count)
    path.write_bytes(data)
    frames = list(VideoReader.open(path).iter_frames())
    missing = sorted(set(clean) - {frame.number for frame in frames})
    assert 0 < len(missing) < 60
    assert f"missing {len(missing)} frame" in caplog.text
    assert str(missing[0]) in caplog.text
    assert all(frame.time_s == clean[frame.number][0] for frame in frames)
    assert frames[-1].number == 119
    assert np.array_equal(frames[-1].image, clean[119][1])
    ds = ingest(path, tmp_path / "out", hfov_deg=40, cut_threshold=None)
    assert [frame.number for frame in ds.frame] == [frame.number for frame in frames]
    assert ds.sequence[0].frame_rate_hz == 30


def test_video_keeps_numbers_when_matroska_start_is_corrupt(tmp_path, caplog):
    path = encode_video(tmp_path / "a.mkv", create_numbered_images(60), g="10", sc_threshold="0")
    data, start = bytearray(path.read_bytes()), read_packet_extents(path)[0][0]
    data[start : start + 19_000] = bytes(19_000)
    path.write_bytes(data)
    frames = list(VideoReader.open(path).iter_frames())
    assert frames[-1].number == 59
    assert "frames: 0 to" in caplog.text
    assert all(frame.number == round(30 * frame.time_s) for frame in frames)


@pytest.mark.parametrize(("name", "codec"), [("a.mpg", "mpeg2video"), ("a.ts", "libx264"), ("a.flv", "flv")])
def test_video_is_rejected_when_a_corrupt_start_hides_its_frame_numbers(tmp_path, name, codec):
    path = encode_video(tmp_path / name, create_numbered_images(120), codec, g="10")
    data = bytearray(path.read_bytes())
    data[40:8040] = bytes(8000)
    path.write_bytes(data)
    with pytest.raises(LAA3DError, match="corrupt before its first readable frame"):
        list(VideoReader.open(path).iter_frames())


@pytest.mark.parametrize(("name", "codec"), [("a.mpg", "mpeg2video"), ("a.ts", "libx264"), ("a.m2ts", "libx264")])
def test_video_reads_a_stream_that_was_cut_at_an_arbitrary_byte(tmp_path, name, codec):
    path = encode_video(tmp_path / name, create_numbered_images(120), codec, g="10")
    path.write_bytes(path.read_bytes()[5001:])
    numbers = [frame.number for frame in VideoReader.open(path).iter_frames()]
    assert len(numbers) >= 90
    assert numbers == list(range(len(numbers)))


def test_video_maps_16_bit_gray_alike_in_all_frames(tmp_path):
    images = np.full((4, 32, 32), 7700, np.uint16)
    images[2:, 8:12, 8:12] = 7900
    video = VideoReader.open(encode_video(tmp_path / "a.mkv", list(images), "ffv1", pix_fmt="gray16le"))
    frames = [frame.image.astype(int) for frame in video.iter_frames()]
    assert len({frame[0, 0, 0] for frame in frames}) == 1
    assert frames[3][9, 9, 0] - frames[3][0, 0, 0] > 100


def test_video_opens_with_a_latin_1_title(tmp_path):
    path = encode_video(tmp_path / "a.avi", create_numbered_images(3), "mpeg4")
    path.write_bytes(path.read_bytes().replace(b"cafe-title", b"caf\xe9-title"))
    assert len(list(VideoReader.open(path).iter_frames())) == 3


def test_write_video_writes_an_mp4_with_its_rate(tmp_path):
    write_video(tmp_path / "a.mp4", create_numbered_images(5), 12.5)
    video = VideoReader.open(tmp_path / "a.mp4")
    assert (video.frame_rate_hz, len(list(video.iter_frames()))) == (12.5, 5)
