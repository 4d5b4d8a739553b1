"""MonoLAA, CenterNet and Center-DORN: one center-heatmap network with different depth heads."""
