"""The environment of the aircraft: weather, sky, terrain, vegetation and structures."""
