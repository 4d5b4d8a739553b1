"""3D detection metrics and error diagnosis."""
