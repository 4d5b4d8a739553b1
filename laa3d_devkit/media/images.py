"""Read, encode and write image files."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media.intensity import (
    IntensityRange,
    convert_to_8_bit,
    measure_intensity_range,
    merge_intensity_ranges,
)
from laa3d_devkit.media.orientation import ORIENTATIONS, apply_orientation, is_transposed
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.typing import AnyArray, PathLike

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")

Image = NDArray[np.uint8]

_EXIF_ORIENTATION = 0x0112
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_EXPORT_JPEG_QUALITY = 98
_PREFIX_BYTES = 4096


@dataclass(frozen=True)
class ImageHeader:
    """The metadata in an image file's header."""

    format: str
    """Pillow's name, such as "JPEG"."""
    stored_size: tuple[int, int]
    orientation: int
    """EXIF's, from 1 to 8. It is 1 for a TIFF file, whose decoders always apply its own."""
    is_high_bit_depth: bool

    @property
    def displayed_size(self) -> tuple[int, int]:
        """Width and height with the orientation applied."""
        return self.stored_size[::-1] if is_transposed(self.orientation) else self.stored_size

    @property
    def needs_conversion(self) -> bool:
        """Whether other programs may decode pixels that differ from those of `read_image`."""
        return self.orientation != 1 or self.is_high_bit_depth


def as_image(pixels: ArrayLike) -> Image:
    """Convert `pixels`, a uint8 array or a Pillow image, to RGB. Gray is repeated and alpha is dropped."""
    array = np.asarray(pixels)
    channels = array[..., None] if array.ndim == 2 else array
    if array.dtype != np.uint8 or channels.ndim != 3 or channels.shape[2] not in (1, 3, 4) or not array.size:
        raise LAA3DError(
            f"An image must be uint8 of the shape (height, width, 3), not {array.dtype} of the shape {array.shape}. "
            "Convert it, or read its file with laa3d_devkit.media.read_image."
        )
    return channels.repeat(3, axis=2) if channels.shape[2] == 1 else channels[..., :3]


def read_image(
    path: PathLike,
    *,
    shrink: int = 1,
    apply_exif: bool = True,
    get_reference_paths: Callable[[], Iterable[PathLike]] | None = None,
) -> Image:
    """Read an image file as 8-bit RGB. For a dataset's frame, use `Sample.image`.

    Args:
        path: The file.
        shrink: 2, 4 or 8 divides the width and height, which saves much of a JPEG's decoding time.
        apply_exif: Whether to rotate and mirror the pixels by their EXIF orientation, as viewers do.
        get_reference_paths: Called for an image of more than 8 bits. Returns the images whose intensity range is
            mapped to 0..255, so that all frames of a sequence are mapped alike. By default it is the image's own.
    """
    import cv2

    if shrink not in (1, 2, 4, 8):
        raise LAA3DError(f"shrink must be 1, 2, 4 or 8, not {shrink!r}.")
    pixels = _decode_pixels(path, shrink)
    if pixels.dtype != np.uint8:
        paths = filter(os.path.isfile, get_reference_paths() if get_reference_paths else ())
        shared_range = _measure_shared_range(
            tuple((str(reference_path), os.stat(reference_path).st_mtime_ns) for reference_path in paths)
        )
        pixels = convert_to_8_bit(pixels, shared_range)
    rgb = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels) if pixels.ndim == 3 else as_image(pixels)
    is_oriented = apply_exif and Path(path).suffix.lower() in IMAGE_SUFFIXES
    return apply_orientation(np.asarray(rgb), read_image_header(path).orientation if is_oriented else 1)


def _decode_pixels(path: PathLike, shrink: int = 1) -> AnyArray:
    """Return gray or BGR pixels in their stored orientation and bit depth."""
    import cv2

    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    flags |= 0 if shrink == 1 else getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{shrink}")
    with translate_read_errors(path):
        data = np.fromfile(path, np.uint8)
    pixels = cv2.imdecode(data, flags) if data.size else None
    if pixels is None:
        raise LAA3DError(f"{path} is not a readable image. Copy or download it again.")
    return np.asarray(pixels)


@lru_cache(maxsize=4096)
def _measure_shared_range(versions: tuple[tuple[str, int], ...]) -> IntensityRange | None:
    """Return the range of the readable images of over 8 bits among `versions`: (path, modification time) pairs."""
    ranges = []
    for path, _ in versions:
        with suppress(LAA3DError):
            if (pixels := _decode_pixels(path)).dtype != np.uint8:
                ranges.append(measure_intensity_range(pixels))
    return merge_intensity_ranges(ranges)


def read_image_header(path: PathLike) -> ImageHeader:
    """Read the header of the image at `path` without decoding its pixels."""
    import PIL.Image

    with translate_read_errors(path):
        try:
            with PIL.Image.open(path) as image:
                exif = PIL.Image.Exif()
                with suppress(SyntaxError, ValueError, struct.error):  # viewers ignore malformed EXIF data too
                    exif.load(image.info.get("exif", b""))  # `getexif` would decode a PNG
                orientation = exif.get(_EXIF_ORIENTATION)
                # Pillow reports 16-bit color as the mode RGB; only the raw mode of its decoder has the depth.
                is_high_bit_depth = image.mode[0] in "IF" or any(";16" in str(tile[3]) for tile in image.tile[:1])
                orientation = int(orientation or 1) if orientation in ORIENTATIONS else 1
                return ImageHeader(image.format or "", image.size, orientation, is_high_bit_depth)
        except PIL.Image.DecompressionBombError as error:
            raise LAA3DError(f"{path} is too large: {error}") from error


def may_have_exif(path: PathLike) -> bool:
    """Return False for a missing file, or a JPEG or PNG without EXIF data. Much faster than `read_image_header`."""
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read(_PREFIX_BYTES)
    except (OSError, ValueError):
        return False
    if data.startswith(b"\xff\xd8"):
        return b"Exif\0" in data or b"\xff\xda" not in data  # the start of the scan ends the metadata
    return not data.startswith(b"\x89PNG") or b"eXIf" in data or b"IDAT" not in data


def image_size(path: PathLike, *, apply_exif: bool = True) -> tuple[int, int]:
    """Read (width, height) from the header of `path`: as displayed, or as stored if `apply_exif` is False."""
    header = read_image_header(path)
    return header.displayed_size if apply_exif else header.stored_size


def is_truncated_image(path: PathLike) -> bool:
    """Return whether an image file's pixels are incomplete. A JPEG or PNG with its end marker is not decoded."""
    import PIL.Image

    with translate_read_errors(path), open(path, "rb") as file, PIL.Image.open(file) as image:
        marker = _END_MARKERS.get(image.format or "")
        if marker is not None:
            file.seek(-len(marker), os.SEEK_END)
            if file.read() == marker:
                return False
        try:
            image.load()  # cameras append data after the end marker
        except (OSError, SyntaxError, ValueError):
            return True
    return False


def needs_reencoding(path: PathLike) -> bool:
    """Return whether an export must call `encode_for_export` instead of copying or linking the file."""
    try:
        return read_image_header(path).needs_conversion
    except LAA3DError:
        return False


def encode_for_export(image: Image, suffix: str) -> bytes:
    """Encode a frame's `Sample.image` without EXIF data, so that every loader decodes the labeled pixels."""
    return encode_image(image, suffix, _EXPORT_JPEG_QUALITY, sharp_color=True)


def encode_image(image: Image, suffix: str, quality: int = 92, *, sharp_color: bool = False) -> bytes:
    """Encode an RGB image as the bytes of an image file.

    Args:
        image: (height, width, 3) uint8 RGB pixels.
        suffix: The file suffix that selects the format, such as ".png".
        quality: The JPEG quality, from 0 to 100.
        sharp_color: Whether to disable JPEG chroma subsampling, which blurs thin colored lines.
    """
    import cv2

    image = as_image(image)
    if not cv2.haveImageWriter(f"image{suffix}"):
        raise LAA3DError(f"Cannot write an image whose name ends in {suffix!r}. Use .png or .jpg.")
    options = []
    if suffix.lower() in (".jpg", ".jpeg"):
        sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444 if sharp_color else cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420
        options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling]
    try:
        is_encoded, data = cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)
    except cv2.error:
        is_encoded = False
    if not is_encoded:
        raise LAA3DError(f"A {image.shape[1]}x{image.shape[0]} color image cannot be written as {suffix}. Use .png.")
    return data.tobytes()


def write_image(path: PathLike, image: Image, quality: int = 92, *, sharp_color: bool = False) -> None:
    """Write an RGB image atomically.

    Args:
        path: The output file. Its suffix selects the format.
        image: (height, width, 3) uint8 RGB pixels.
        quality: The JPEG quality, from 0 to 100.
        sharp_color: Whether to disable JPEG chroma subsampling, which blurs thin colored lines.
    """
    target = Path(path).expanduser()
    data = encode_image(image, target.suffix, quality, sharp_color=sharp_color)
    with write_file_atomically(target) as temporary_path:
        temporary_path.write_bytes(data)
