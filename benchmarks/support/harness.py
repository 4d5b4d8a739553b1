"""Time laa3d-devkit and a peer library in one run, each job in a fresh process.

Peers have a separate environment, since nuscenes-devkit pins NumPy below 2: "make peer" builds it, or LAA3D_PEER_PYTHON
names its interpreter. Generated inputs are cached in LAA3D_BENCH (default: build/bench).
"""

from __future__ import annotations

import compileall
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCHMARK_DIRECTORY = Path(__file__).parents[1]
WORK_DIRECTORY = Path(os.environ.get("LAA3D_BENCH", BENCHMARK_DIRECTORY.parent / "build" / "bench"))
PEER_PYTHON = os.environ.get("LAA3D_PEER_PYTHON", str(BENCHMARK_DIRECTORY.parent / "build" / "peer" / "bin" / "python"))

# A child's peak memory starts at its parent's, so a small process in between starts the job.
_MEASURE_SCRIPT = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - start} {usage.ru_maxrss}")
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class ProcessResult:
    """The wall time, peak resident memory and standard output of one process."""

    seconds: float
    peak_mb: float
    output: str

    @property
    def value(self) -> Any:
        """The last line of the output, parsed as JSON. Jobs report their internal timings this way."""
        return json.loads(self.output.splitlines()[-1])

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.peak_mb:,.0f} MB"


def run_command(command: Sequence[object], repeats: int = 1) -> ProcessResult:
    """Run `command` `repeats` times and return the result with the median time."""
    runs = []
    for _ in range(repeats):
        with tempfile.NamedTemporaryFile("r") as measurement_file:
            arguments = [sys.executable, "-S", "-c", _MEASURE_SCRIPT, measurement_file.name, *map(str, command)]
            process = subprocess.run(arguments, capture_output=True, text=True)
            if process.returncode:
                sys.exit(f"{command[:4]} failed:\n{process.stderr}")
            seconds, peak = map(float, measurement_file.read().split())
        runs.append(ProcessResult(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), process.stdout))
    return sorted(runs, key=lambda result: result.seconds)[len(runs) // 2]


def run_devkit_code(code: str, *arguments: object, repeats: int = 1) -> ProcessResult:
    """Run Python code in this environment."""
    return run_command([sys.executable, "-c", code, *arguments], repeats)


def run_peer_code(code: str, *arguments: object, repeats: int = 1) -> ProcessResult:
    """Run Python code in the peers' environment."""
    if not os.path.exists(PEER_PYTHON):
        sys.exit(f"There is no {PEER_PYTHON}. Run `make peer`, or set LAA3D_PEER_PYTHON.")
    return run_command([PEER_PYTHON, "-c", code, *arguments], repeats)


def run_laa3d(*arguments: object, repeats: int = 1) -> ProcessResult:
    """Run the laa3d command."""
    return run_command([sys.executable, "-m", "laa3d_devkit", *arguments], repeats)


def start_table() -> None:
    """Compile the devkit's bytecode, as pip does on installation, and print the table header."""
    compileall.compile_dir(BENCHMARK_DIRECTORY.parent / "laa3d_devkit", quiet=1)
    print(f"{time.strftime('%Y-%m-%d')}, {os.cpu_count()} cores, Python {platform.python_version()}, ", end="")
    print(f"load {os.getloadavg()[0]:.1f}\n\n| job | peer | laa3d-devkit | ratio |\n|---|---|---|---|")


def print_row(job: str, peer_result: object, devkit_result: object, ratio: float) -> None:
    """Print one table row. `ratio` is the peer's time divided by the devkit's."""
    print(f"| {job} | {peer_result} | {devkit_result} | {ratio:.3g}x |", flush=True)
