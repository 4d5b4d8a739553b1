"""The pose methods YOLO-6D, YOLOv5-6D and YOLOX-6D-Pose. Each predicts the aircraft type, which gives the size."""
