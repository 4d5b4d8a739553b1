"""The COCO and Omni3D formats."""
