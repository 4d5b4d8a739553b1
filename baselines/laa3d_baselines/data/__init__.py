"""Model-independent data loading and augmentation. Each model encodes a `LabeledImage` into its own targets."""

from laa3d_baselines.data import transforms
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.data.lazy_image import decode_image
from laa3d_baselines.data.predictions import prediction_to_boxes
from laa3d_baselines.data.torch_dataset import DetectionDataset, collate_batch

__all__ = ["DetectionDataset", "LabeledImage", "collate_batch", "decode_image", "prediction_to_boxes", "transforms"]
