"""Which pixels a frame's labels refer to, for images with an EXIF orientation."""

import cv2
import numpy as np
import PIL.Image
import pytest

from laa3d_devkit import LAA3D, DatasetWriter
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.tables.table_files import write_table
from tests.scenes import make_box_row

STORED_CAMERA = {"fx": 400, "fy": 400, "cx": 160, "cy": 90}
DISPLAYED_CAMERA = {"fx": 400, "fy": 400, "cx": 90, "cy": 160}


def write_photo(path, orientation=None):
    """Write a white 320x180 JPEG with a black rectangle around (240, 40)."""
    pixels, exif = np.full((180, 320, 3), 255, np.uint8), PIL.Image.Exif()
    pixels[35:45, 230:250] = 0
    if orientation:
        exif[0x0112] = orientation
    PIL.Image.fromarray(pixels).save(path, **({"exif": exif} if orientation else {}))
    return str(path)


def import_rows(directory, rows):
    write_table(directory / "labels.csv", rows)
    import_dataset("table", directory / "labels.csv", directory / "ds")
    return LAA3D(directory / "ds")


@pytest.mark.parametrize(("center", "camera"), [((4, -2.5), STORED_CAMERA), ((2.5, 4), DISPLAYED_CAMERA)])
def test_yolo_label_is_on_the_object_when_the_table_has_no_image_size(tmp_path, center, camera):
    image = write_photo(tmp_path / "a.jpg", 6)
    ds = import_rows(tmp_path, [make_box_row(*center, 20, size=(0.2, 0.2, 0.2), image=image, **camera)])
    export_dataset("yolo", ds, tmp_path / "yolo", images="copy")
    x, y = map(float, next(tmp_path.glob("yolo/labels/*/*.txt")).read_text().split()[1:3])
    pixels = cv2.imread(str(next(tmp_path.glob("yolo/images/*/*.jpg"))))
    assert pixels[round(y * pixels.shape[0]), round(x * pixels.shape[1])].max() < 50


@pytest.mark.parametrize("tagged_frame", [0, 1, 50])
def test_import_finds_one_rotated_photo_among_untagged_ones(tmp_path, tagged_frame):
    untagged = {"image": write_photo(tmp_path / "untagged.jpg"), **STORED_CAMERA}
    tagged = {"image": write_photo(tmp_path / "tagged.jpg", 6), **DISPLAYED_CAMERA}
    rows = [make_box_row(frame=frame, **(tagged if frame == tagged_frame else untagged)) for frame in range(100)]
    ds = import_rows(tmp_path, rows)
    for frame, expected in ((tagged_frame, (320, 180)), (2, (180, 320))):
        sample = ds.get_sample(frame)
        assert sample.image.shape[:2] == (sample.camera.height, sample.camera.width) == expected


@pytest.mark.parametrize("route", ["to_arrow", "to_pandas", "csv"])
def test_box_table_of_a_dataset_keeps_stored_pixels(tmp_path, route):
    ds = import_rows(tmp_path, [make_box_row(image=write_photo(tmp_path / "a.jpg"), **STORED_CAMERA)])
    write_photo(tmp_path / "a.jpg", 3)  # as in format version 1: an orientation, and no `exif_applied`
    if route == "csv":
        export_dataset("table", ds, tmp_path / "copy.csv")
        import_dataset("table", tmp_path / "copy.csv", tmp_path / "copy")
    else:
        with DatasetWriter(tmp_path / "copy", image_root=ds.image_root) as writer:
            writer.add_table(getattr(ds, route)())
    assert LAA3D(tmp_path / "copy").get_sample(0).image[40, 240].max() < 50
