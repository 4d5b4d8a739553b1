"""Read and validate TOML settings: protocols, simulator settings, recipes and tracker settings."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.files import read_text
from laa3d_devkit.utils.text import format_suggestion

T = TypeVar("T")

_MAX_FILE_SIZE_MB = 1
# The parser's time and memory grow with the square of the parts of a dotted key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){32}""")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`, without validating its settings."""
    text = read_text(path, _MAX_FILE_SIZE_MB)
    nesting_error = LAA3DError(f"{path}: it is nested too deeply for settings. Check the path.")
    if _LONG_KEY.search(text):
        raise nesting_error
    try:
        settings: dict[str, Any] = msgspec.toml.decode(text)
    except RecursionError as error:
        raise nesting_error from error
    except (msgspec.DecodeError, ValueError) as error:
        match = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(match[1]) - 1].strip()[:100] if match else ""
        location = f", in {line!r}" if line else ""
        raise LAA3DError(f"{path}: invalid TOML: {error}{location}.") from error
    if not text.strip():  # a failed shell redirection leaves an empty file, which must not select the defaults
        raise LAA3DError(f"{path} is empty. Write the settings into it.")
    return settings


def convert_settings(values: Any, schema: type[T], description: str) -> T:
    """Convert `values` to `schema`, accepting numbers such as `2e4` or "3". Errors start with `description`."""
    try:
        return msgspec.convert(values, schema, strict=False)
    except msgspec.ValidationError as error:
        error_message = str(error).replace("$.", "")
        raise LAA3DError(
            f"{description} is wrong: {error_message}. {_suggest_valid_names(error_message, schema)}".strip()
        ) from error


def _suggest_valid_names(error_message: str, schema: type) -> str:
    definitions = msgspec.json.schema(schema)["$defs"].values()
    fields = [field for definition in definitions for field in definition.get("properties", {}).items()]
    if match := re.search(r"unknown field `(.*?)`", error_message):
        names = list(dict(fields))
        return "It belongs in another section." if match[1] in names else format_suggestion(match[1], names)
    if match := re.search(r"enum value '?(.*?)'? - at `.*?(\w+)`$", error_message):
        valid_values = {str(value) for name, field in fields if name == match[2] for value in field.get("enum", ())}
        return format_suggestion(match[1], sorted(valid_values))
    return ""
