"""Run trained detectors: prediction, ONNX export and CUDA graphs."""
