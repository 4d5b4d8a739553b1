"""The KITTI object detection and tracking formats."""
