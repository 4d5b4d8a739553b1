"""The exception hierarchy for invalid input, and the logger for warnings."""

import logging


class LAA3DError(Exception):
    """Invalid input. The message gives the location, the cause and the fix."""


class NotFoundError(LAA3DError, LookupError):
    """A dataset, file, token or name that does not exist."""


class MissingFieldError(LAA3DError):
    """The operation requires a field that is null in this dataset."""


class NoGroundTruthError(LAA3DError):
    """The evaluated frames have no ground-truth box that counts."""


class Missing3DError(MissingFieldError):
    """The operation requires 3D boxes, but the labels or the results have only 2D boxes."""


def log_warning(message: str) -> None:
    """Log `message` as a warning of the `laa3d_devkit` logger, which writes to standard error by default."""
    logging.getLogger("laa3d_devkit").warning("%s", message)
