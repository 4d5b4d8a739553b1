"""Camera calibration files."""
