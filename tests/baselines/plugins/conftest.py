import sys

import pytest

from laa3d_baselines import registry


@pytest.fixture(autouse=True)
def isolate_registries(monkeypatch, tmp_path):
    """Run in `tmp_path` with empty registries, and forget the user modules that the test imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registry.MODELS, "plugins", {})
    monkeypatch.setattr(registry.TRACKERS, "plugins", {})
    registry._load_entry_points.cache_clear()
    yield
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]
