"""Read TUM trajectory files: lines of t, x, y, z, qx, qy, qz, qw, in a world coordinate system with z up."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Transform, interpolate_poses, matrix_to_quaternion
from laa3d_devkit.geometry.rotations import invert, rotate
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.sim.motion.flight import GRAVITY_MPS2
from laa3d_devkit.sim.sampling import Rng
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.files import get_file_signature, read_text
from laa3d_devkit.utils.typing import FloatArray

_LINE_FORMAT_HINT = "write the numbers t x y z qx qy qz qw, in this order and with decimal points."
_MAX_DURATION_S = 86_400
_THRUST_STEP_S = 0.2  # over shorter steps, position noise would dominate the second derivative


@dataclass(frozen=True, eq=False)
class Recording:
    """The poses of a real aircraft."""

    path: Path
    times_s: FloatArray
    """Relative to the first pose."""
    world_T_body: Transform

    def check_duration(self, duration_s: float) -> None:
        if self.times_s[-1] < duration_s:
            raise LAA3DError(
                f"{self.path} lasts {self.times_s[-1]:.1f} s, but a sequence lasts {duration_s:.1f} s. "
                "Use a longer recording or fewer frames."
            )

    def sample_segment(self, rng: Rng, times_s: FloatArray, duration_s: float) -> Transform:
        """Interpolate the poses at `times_s` after a random start at least `duration_s` before the end."""
        start_s = rng.uniform(0, self.times_s[-1] - duration_s)
        return interpolate_poses(self.times_s, self.world_T_body, np.clip(start_s + times_s, 0, self.times_s[-1]))


def read_recording(path: str) -> Recording:
    return _read_recording(Path(path), get_file_signature(Path(path)))


def read_tum_rows(path: Path) -> dict[int, FloatArray]:
    """Return t, x, y, z, qx, qy, qz, qw by line number."""
    rows = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := line.partition("#")[0].replace(",", " ").replace(";", " ").split():
            try:
                rows[line_number] = np.array(fields[:8], np.float64).reshape(8)
            except ValueError as error:
                raise LAA3DError(f"{path}, line {line_number}: {_LINE_FORMAT_HINT} Put # before a header.") from error
    table = np.reshape(list(rows.values()), (-1, 8))
    # A different column order or decimal commas result in a non-unit quaternion.
    if (row := find_first_true(np.abs(np.hypot.reduce(table[:, 4:], axis=1) - 1) > 0.05)) is not None:
        raise LAA3DError(f"{path}, line {list(rows)[row]}: the quaternion's length is not 1, so {_LINE_FORMAT_HINT}")
    return rows


@lru_cache(maxsize=32)
def _read_recording(path: Path, _file_signature: tuple[int, int]) -> Recording:
    rows = read_tum_rows(path)
    table = np.reshape(list(rows.values()), (-1, 8))
    is_valid = np.isfinite(table).all(axis=1) & (np.diff(table[:, 0], prepend=-np.inf) > 0)
    if (row := find_first_true(~is_valid)) is not None:
        raise LAA3DError(
            f"{path}, line {list(rows)[row]}: the numbers must be finite, and the time later than the one before. "
            "Fix or remove the line."
        )
    times_s = table[:, 0] - table[:1, 0]
    if not len(table) or times_s[-1] < 1:
        raise LAA3DError(f"{path} holds less than a second of flight. Times must be in seconds.")
    if (row := find_first_true(times_s > _MAX_DURATION_S)) is not None:
        raise LAA3DError(f"{path}, line {list(rows)[row]}: the time is over a day after the first. Give seconds.")
    if norm(np.diff(table[:, 1:4], axis=0)).sum() / times_s[-1] > 150 or np.median(np.diff(times_s)) > 2:
        raise LAA3DError(f"{path} does not look like a flight in meters and seconds. Convert its units.")
    world_T_sensor = Transform(table[:, [7, 4, 5, 6]], table[:, 1:4])
    return Recording(path, times_s, world_T_sensor @ _estimate_sensor_T_body(times_s, world_T_sensor))


def _estimate_sensor_T_body(times_s: FloatArray, world_T_sensor: Transform) -> Transform:
    """Estimate the mounting rotation of the logged sensor from the mean thrust direction."""
    poses = interpolate_poses(times_s, world_T_sensor, np.arange(0, times_s[-1] - 1e-6, _THRUST_STEP_S))
    thrust = np.diff(poses.translation, 2, axis=0) / _THRUST_STEP_S**2 + [0, 0, GRAVITY_MPS2]
    up = rotate(invert(poses.rotation[1:-1]), thrust).mean(axis=0)
    up /= norm(up)
    left = np.cross(up, [1, 0, 0] if abs(up[0]) < 0.7 else [0, 0, 1])
    left /= norm(left)
    return Transform(matrix_to_quaternion(np.column_stack([np.cross(left, up), left, up])))
