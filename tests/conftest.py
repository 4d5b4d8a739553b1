import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

REAL_DATA = Path(os.environ.get("LAA3D_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With `LAA3D_REQUIRE_TOOLS` set, fail a test that skips for lack of a peer, a browser or a package."""
    report = yield
    is_tool_missing = report.skipped and re.search("LAA3D_PEER_PYTHON|Chromium|could not import", str(report.longrepr))
    if is_tool_missing and os.environ.get("LAA3D_REQUIRE_TOOLS"):
        report.accumulator, report.longrepr = "failed", f"LAA3D_REQUIRE_TOOLS forbids this skip: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of public data that may not be redistributed with the project."""
    if not REAL_DATA.is_dir():
        pytest.skip("real data is absent; set LAA3D_TEST_DATA to its directory")
    return REAL_DATA


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    cache_directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LAA3D_CACHE", str(cache_directory))
    return cache_directory


@pytest.fixture(scope="session")
def peer():
    """Runs code with another project's own loader, and returns the JSON that it prints last."""
    python = os.environ.get("LAA3D_PEER_PYTHON")
    if not python:
        pytest.skip("set LAA3D_PEER_PYTHON to a Python with pycocotools, nuscenes-devkit and trackeval")

    def run(code, *arguments):
        done = subprocess.run(
            [python, "-c", f"import json, sys\n{code}", *map(str, arguments)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run
