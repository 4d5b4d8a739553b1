"""The `laa3d` command line. Each command imports the library only when it runs, so that `--help` is fast."""

import os


def main() -> None:
    """Run the `laa3d` command."""
    # No command benefits from the threads that OpenBLAS would start, and busy-wait on, at import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from laa3d_devkit.cli.app import app
    from laa3d_devkit.cli.common import run_app

    run_app(app, "laa3d")
