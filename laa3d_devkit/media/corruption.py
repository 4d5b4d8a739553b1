"""Detect the data that FFmpeg's demuxers skip without reporting it."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.typing import AnyArray

_MAX_OVERHEAD_BYTES = 128  # of the Matroska or FLV headers between two packets
_MATROSKA_CLUSTER_ID = b"\x1f\x43\xb6\x75"
_PACK_START_CODE = b"\x00\x00\x01\xba"
_PACK_SAMPLE_BYTES = 1 << 20
_TRANSPORT_SYNC_BYTE = 0x47
_TRANSPORT_LAYOUTS = ((188, 0), (192, 0), (192, 4), (204, 0))  # packet size and sync byte offset
_ASF_DATA_HEADER_BYTES = 50


class Corruption(NamedTuple):
    """What a container's structure shows about lost data."""

    is_corrupt: bool = False
    is_start_lost: bool = False
    """Whether frames are lost before the first packet, in a container whose timestamps start at 0."""


def detect_corruption(path: Path, format_name: str, extents: list[tuple[int, int]], keyframe_offset: int) -> Corruption:
    """Inspect the container's structure. Raise if its start is lost and the timestamps do not tell how much.

    Args:
        path: The video file.
        format_name: FFmpeg's name of the demuxer.
        extents: The (offset, size) in bytes of each packet of any stream. An unknown offset is 0.
        keyframe_offset: The offset in bytes of the first keyframe, or 0 if unknown.
    """
    if not extents or not format_name.startswith(("matroska", "asf", "flv", "mpeg")):
        return Corruption()
    with translate_read_errors(path):
        data = np.memmap(path, np.uint8, "r")
    first_offset = next((offset for offset, _ in extents if offset), 0)
    header = data[:first_offset].tobytes()
    if format_name.startswith("matroska"):
        is_start_lost = 0 <= header.find(_MATROSKA_CLUSTER_ID) < first_offset - _MAX_OVERHEAD_BYTES
        return Corruption(is_start_lost or _has_skipped_bytes(extents), is_start_lost)
    if format_name == "asf":
        return _detect_asf_corruption(data, first_offset)
    if format_name == "flv":
        is_corrupt, is_start_unknown = _has_skipped_bytes(extents), _has_broken_flv_tags(header)
    elif format_name == "mpegts":
        invalid_offsets = min(
            (_find_invalid_packets(data, (first_offset + shift) % size, size) for size, shift in _TRANSPORT_LAYOUTS),
            key=len,
        )
        is_corrupt, is_start_unknown = bool(len(invalid_offsets)), bool((invalid_offsets < keyframe_offset).any())
    else:  # a program stream has a constant rate, so every long interval is a loss
        is_corrupt = format_name == "mpeg"
        is_start_unknown = is_corrupt and not header.startswith(b"RIFF") and _has_lost_packs(data, keyframe_offset)
    if is_start_unknown:
        raise LAA3DError(
            f"{path} is corrupt before its first readable frame, so its frame numbers are unknown. Copy it again. "
            "To count from the first readable frame, convert it with `ffmpeg -i VIDEO copy.mp4`."
        )
    return Corruption(is_corrupt)


def _has_skipped_bytes(extents: list[tuple[int, int]]) -> bool:
    """Return whether the demuxer resynchronized between packets, given as (offset, size) in bytes."""
    offsets, sizes = np.array(extents, np.int64).reshape(-1, 2).T
    starts, blocks = np.unique(offsets, return_inverse=True)  # laced audio packets share an offset
    return bool(np.any(np.diff(starts) - np.bincount(blocks, sizes)[:-1] > _MAX_OVERHEAD_BYTES))


def _has_lost_packs(data: AnyArray, keyframe_offset: int) -> bool:
    """Return whether a program stream has a far longer pack before its first keyframe than after it."""
    before, after = (
        [len(pack) for pack in part.tobytes().split(_PACK_START_CODE)]
        for part in (data[:keyframe_offset], data[keyframe_offset : keyframe_offset + _PACK_SAMPLE_BYTES])
    )
    return bool(max(before) > 2 * np.median(after))


def _has_broken_flv_tags(header: bytes) -> bool:
    """Return whether the tags in `header`, the bytes before the first packet, do not each end with their size."""
    offset = int.from_bytes(header[5:9], "big") + 4
    while offset < len(header):
        size = 11 + int.from_bytes(header[offset + 1 : offset + 4], "big")
        if int.from_bytes(header[offset + size : offset + size + 4], "big") not in (size, size - 11) or size == 11:
            return True
        offset += size + 4
    return False


def _find_invalid_packets(data: AnyArray, start: int, size: int, first_byte: int = _TRANSPORT_SYNC_BYTE) -> AnyArray:
    """Return the offsets of the packets of `size` bytes from `start` on that do not begin with `first_byte`."""
    return start + size * np.flatnonzero(data[start::size] != first_byte)


def _detect_asf_corruption(data: AnyArray, first_offset: int) -> Corruption:
    """Compare the first bytes of an ASF file's packets, which have one size and the same error correction flags."""
    (header_size,) = struct.unpack_from("<Q", data[:24].tobytes(), 16)
    start = header_size + _ASF_DATA_HEADER_BYTES
    if start > first_offset:
        return Corruption()
    data_size, packet_count = struct.unpack_from("<Q16xQ", data[header_size:start].tobytes(), 16)
    if not 0 < packet_count <= data_size - _ASF_DATA_HEADER_BYTES:  # a broadcast states neither
        return Corruption()
    packet_size = (data_size - _ASF_DATA_HEADER_BYTES) // packet_count
    invalid_offsets = _find_invalid_packets(data[: header_size + data_size], start, packet_size, data[first_offset])
    return Corruption(bool(len(invalid_offsets)), start in invalid_offsets)
