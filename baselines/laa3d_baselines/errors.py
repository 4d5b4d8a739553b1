"""Exceptions specific to the baselines."""

from laa3d_devkit import LAA3DError


class DivergedError(LAA3DError):
    """A network's loss, gradient or output is not finite."""
