"""Read the fixtures in this directory, and compare them with what the current release produces."""

import json
import shutil
from pathlib import Path

import pytest

FIXTURE_DIRECTORY = Path(__file__).parent


def read_json(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text(encoding="utf-8"))


def unpack_fixture(name, output_directory):
    """Extract `<name>.zip` to `output_directory / name`, and return that path."""
    shutil.unpack_archive(FIXTURE_DIRECTORY / f"{name}.zip", output_directory / name)
    return output_directory / name


def assert_contains(actual, expected, path=""):
    """Assert that `actual` has every key and value of `expected`, at any depth. Additional keys are allowed."""
    if isinstance(expected, dict):
        assert not expected.keys() - actual.keys(), path
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}/{index}")
    else:
        assert actual == pytest.approx(expected, abs=1e-4), path
