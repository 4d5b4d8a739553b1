"""Check labels before they are stored: names, plausible values and image orientation."""
