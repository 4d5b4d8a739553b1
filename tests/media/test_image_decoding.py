"""EXIF orientation, bit depth and truncation of images, against Pillow and OpenCV."""

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from laa3d_devkit import LAA3D, DatasetWriter
from laa3d_devkit.media import image_size, read_image, write_image
from laa3d_devkit.media.images import is_truncated_image, needs_reencoding

PIXELS = np.random.default_rng(0).integers(0, 255, (16, 24, 3), np.uint8)


def write_photo(path, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    PIL.Image.fromarray(PIXELS).save(path, exif=exif)
    return path


def write_sequences(root, images_by_sequence, size=None):
    with DatasetWriter(root) as writer:
        for sequence, paths in images_by_sequence.items():
            for number, path in enumerate(paths):
                writer.add_frame(sequence, number, [], image=path, image_size=size)
    return LAA3D(root)


def write_thermal_image(path, background, aircraft, dtype=np.uint16):
    pixels = np.full((64, 64), background, dtype)
    pixels[10, 10:12] = aircraft
    cv2.imwrite(str(path), pixels)
    return path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_matches_pillow_for_each_orientation(tmp_path, suffix, orientation):
    path = write_photo(tmp_path / f"a{suffix}", orientation)
    with path.open("rb") as file, PIL.Image.open(file) as image:
        expected = np.asarray(PIL.ImageOps.exif_transpose(image))
    assert image_size(path) == expected.shape[1::-1]
    assert np.abs(read_image(path) - expected.astype(int)).mean() < 5


@pytest.mark.parametrize(
    ("orientation", "size", "is_applied"),
    [(6, (16, 24), True), (6, (24, 16), False), (6, None, True), (3, (24, 16), True)],
)
def test_dataset_applies_exif_unless_the_stated_size_is_the_stored_one(tmp_path, orientation, size, is_applied):
    path = write_photo(tmp_path / "a.jpg", orientation)
    sample = write_sequences(tmp_path / "ds", {"a": [path]}, size).get_sample(0)
    expected = cv2.imread(str(path), cv2.IMREAD_COLOR | (0 if is_applied else cv2.IMREAD_IGNORE_ORIENTATION))
    assert np.array_equal(sample.image, expected[..., ::-1])


@pytest.mark.parametrize(
    ("name", "background", "aircraft", "dtype"),
    [
        ("a.png", 7700, 7900, np.uint16),
        ("a.png", 3000, 2700, np.uint16),
        ("a.tif", 29315, 30315, np.uint16),
        ("a.tif", 12.5, 31.0, np.float32),
    ],
)
def test_read_image_shows_a_small_aircraft_at_high_bit_depth(tmp_path, name, background, aircraft, dtype):
    path = write_thermal_image(tmp_path / name, background, aircraft, dtype)
    image = read_image(path).astype(int)
    assert np.sign(aircraft - background) * (image[10, 10, 0] - image[0, 0, 0]) > 150
    assert needs_reencoding(path)
    assert read_image(path, shrink=2).shape == (32, 32, 3)


def test_read_image_keeps_the_tones_of_a_16_bit_photograph(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), PIXELS[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(read_image(tmp_path / "a.png"), PIXELS)
    assert needs_reencoding(tmp_path / "a.png")


def test_dataset_maps_16_bit_frames_alike_within_each_sequence(tmp_path):
    cold = [write_thermal_image(tmp_path / f"c{level}.png", 7700, level) for level in (7700, 7900, 7600)]
    hot = [write_thermal_image(tmp_path / "h.png", 30000, 30200)]
    images = [sample.image for sample in write_sequences(tmp_path / "ds", {"c": cold, "h": hot}).iter_frames()]
    assert len({image[0, 0, 0] for image in images[:3]}) == 1
    assert [np.ptp(image) > 50 for image in images] == [False, True, True, True]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp"])
def test_is_truncated_image_accepts_trailing_data_and_finds_a_missing_end(tmp_path, suffix):
    write_image(path := tmp_path / f"a{suffix}", PIXELS)
    data, results = path.read_bytes(), []
    assert not needs_reencoding(path)
    for content in (data, data + b"trailer", data[:-100]):
        path.write_bytes(content)
        results.append(is_truncated_image(path))
    assert results == [False, False, True]
