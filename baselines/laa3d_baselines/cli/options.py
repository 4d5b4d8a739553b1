"""Options that several `laa3d-baselines` commands share."""

from typing import Annotated

import typer

from laa3d_baselines.registry import import_user_module


def _import_user_modules(sources: list[str] | None) -> list[str] | None:
    for source in sources or ():
        import_user_module(source)
    return sources


Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="MODULE",
        callback=_import_user_modules,
        help="A module or .py file that registers a model or tracker; repeatable.",
    ),
]
"""The option's callback imports the modules, so a command only declares the parameter."""
