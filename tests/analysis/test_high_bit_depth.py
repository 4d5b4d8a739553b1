"""Domain statistics of images with more than 8 bits."""

import cv2
import numpy as np

from laa3d_devkit.analysis.domains import sample_domain


def test_sample_domain_scales_the_images_of_a_directory_alike(tmp_path):
    for index in range(4):
        pixels = np.full((256, 256), 7700, np.uint16)
        pixels[:64] = 7700 + 500 * index
        cv2.imwrite(str(tmp_path / f"{index}.png"), pixels)
    thumbnails = sample_domain(tmp_path, "thermal", 4, None).thumbnails
    assert len({image[-1, 0, 0] for image in thumbnails}) == 1
    assert (np.diff([int(image[0, 0, 0]) for image in thumbnails]) > 70).all()
