"""Import package attributes lazily, and report missing optional dependencies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from laa3d_devkit.errors import LAA3DError


def make_lazy_importers(
    package: str, module_by_name: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for `package`, which import each name of `module_by_name` on first use."""

    def get_attribute(name: str) -> object:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{module_by_name[name]}"), name)

    return get_attribute, lambda: sorted({*vars(import_module(package)), *module_by_name})


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import into an `LAA3DError` with the pip command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise LAA3DError(
            f'{error.name} is not installed. In the devkit\'s directory, run: pip install ".[{extra}]"'
        ) from error


def import_optional(name: str, extra: str) -> Any:
    """Import the module `name`, which the optional dependency group `extra` provides."""
    with require_extra(extra):
        return import_module(name)
