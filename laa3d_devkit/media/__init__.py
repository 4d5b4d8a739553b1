"""Read and write images and videos, and load meshes. An image is a (height, width, 3) uint8 RGB array."""

from laa3d_devkit.media.images import Image, as_image, encode_image, image_size, read_image, write_image
from laa3d_devkit.media.intensity import REFERENCE_FRAME_COUNT
from laa3d_devkit.media.listing import is_image_path, list_image_files
from laa3d_devkit.media.mesh import load_mesh
from laa3d_devkit.media.video_reader import VideoReader, select_evenly_spaced
from laa3d_devkit.media.video_writer import write_video

__all__ = [
    "REFERENCE_FRAME_COUNT",
    "Image",
    "VideoReader",
    "as_image",
    "encode_image",
    "image_size",
    "is_image_path",
    "list_image_files",
    "load_mesh",
    "read_image",
    "select_evenly_spaced",
    "write_image",
    "write_video",
]
