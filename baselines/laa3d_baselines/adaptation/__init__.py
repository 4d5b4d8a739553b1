"""The paper's domain adaptation methods for detectors."""

from laa3d_baselines.adaptation.comparison import adapt
from laa3d_baselines.adaptation.methods import METHODS

__all__ = ["METHODS", "adapt"]
