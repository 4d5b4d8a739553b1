"""Utilities shared by the devkit and the baselines. They are not public API."""
