"""Components shared by the models: backbones, pose coding, 2D box operations, targets and postprocessing."""
