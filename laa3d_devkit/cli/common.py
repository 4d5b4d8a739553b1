"""Arguments, options and error handling shared by `laa3d` and `laa3d-baselines`. Registers no command."""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from laa3d_devkit.errors import LAA3DError

Root = Annotated[
    Path, typer.Argument(metavar="ROOT", help="A dataset, or a directory in the original *_info.pkl layout.")
]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="A split name, or all.")]
ImageSize = Annotated[
    str | None, typer.Option(metavar="WxH", help="Image size of a *_info.pkl dataset without images.")
]
ImageRoot = Annotated[Path | None, typer.Option(metavar="DIR", help="Image directory, if it has moved.")]
Json = Annotated[bool, typer.Option("--json", help="Print strict JSON and nothing else.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite existing output.")]
Format = Annotated[str, typer.Option(metavar="NAME", help="The format of the results.")]
ProtocolName = Annotated[str, typer.Option(metavar="NAME|FILE", help="laa3d, authors, or a TOML file.")]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE", help="A condition, such as split=val, range_m=50..100 or weather=rain,fog. Repeatable."
    ),
]


def run_app(app: typer.Typer, program_name: str) -> None:
    """Run `app`, and report invalid input, an I/O error or memory exhaustion as one line with exit code 1."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # tables have arrows, which not every encoding has
    try:
        app(prog_name=program_name)
    except (LAA3DError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: not enough memory. Process one split or a smaller file, or raise the memory limit.")


def print_json(value: object) -> None:
    """Strict JSON, in ASCII so that it survives any terminal."""
    from laa3d_devkit.utils.text import format_json

    print(format_json(value))
