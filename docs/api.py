"""Write the API reference from the docstrings: python docs/api.py > docs/api.md"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import get_args, is_typeddict

MODULE_NAMES = [
    "laa3d_devkit",
    *(f"laa3d_devkit.{name}" for name in ("geometry", "eval", "render")),
    *(f"laa3d_devkit.render.{name}" for name in ("report", "curves", "stats", "gap")),
    *(f"laa3d_devkit.{name}" for name in ("formats", "analysis", "sim", "labeling", "labeling.actions", "media")),
    "laa3d_baselines",
    *(f"laa3d_baselines.{name}" for name in ("data", "data.transforms", "coding", "metrics")),
    *(f"laa3d_baselines.{name}" for name in ("tracking", "forecasting", "benchmark", "adaptation")),
]
RETURNED_CLASS_NAMES = {
    *("CheckReport", "RecordTable", "Results", "Sample", "Trajectory", "PoseFit", "FlightFit"),
    *("Metrics", "DetectionMetrics", "PoseMetrics", "TrackingMetrics", "ForecastMetrics"),
    *("Results2D", "Detection2DMetrics", "Comparison", "Diagnosis", "Windows", "Picture", "Video"),
    *("Balance", "Distribution", "Gap", "NewSplits", "Statistics"),
}
"""Classes that users receive and never construct, which are listed without a constructor."""
INTERNAL_NAMES = {
    *("check_results", "check_split", "select_result_rows", "is_hard_window"),
    *("require_same_nose_axes", "find_leaking_sequences", "check_table_path", "norm", "distort", "undistort"),
    *("CalibrationSource", "load_calibration", "VideoReader", "load_mesh"),
    *("is_image_path", "list_image_files", "select_evenly_spaced"),
    *("LAA3D.manifest_path", "LAA3D.generation", "RecordTable.build_records", "RecordTable.find_tokens"),
    *("Results2D.store", "Results2D.get_boxes_by_frame_row", "ColorJitter.sample_matrix", "Session.get_sample"),
    *("Results.store", "Results.encode_aircraft_types", "Results.track_ranks", "Results.get_boxes_by_frame_row"),
}
"""Names and `Class.member` names that exist for the project's other packages, and are not listed."""
MAX_DEFAULT_LENGTH = 60
INTRODUCTION = """# API reference

The classes and functions that users call or receive, with the start of each docstring; `help(name)` has the rest, and
the types. A class without a signature is only returned or raised. [The schema](schema.md) lists the fields of records,
and `laa3d --help` and `laa3d-baselines --help` the commands.
"""


def format_entry(heading: str, definition: object) -> str:
    """Format `heading` with the first paragraph of the docstring of `definition`."""
    summary = " ".join((inspect.getdoc(definition) or "").partition("\n\n")[0].split())
    return f"- `{heading}`: {summary}".removesuffix(": ")


def format_signature(name: str, function: object) -> str:
    """Format the signature of `function` without types, and with only those defaults that are short literals."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        is_literal = isinstance(default, str | int | float | tuple | None) and len(repr(default)) <= MAX_DEFAULT_LENGTH
        if default is not parameter.empty and not is_literal:
            default = ...
        if parameter.name not in ("self", "cls"):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


def format_heading(name: str, definition: object) -> str:
    if is_typeddict(definition):
        return f"{name}({', '.join(definition.__annotations__)})"
    if name in RETURNED_CLASS_NAMES or (inspect.isclass(definition) and issubclass(definition, Exception)):
        return name
    return format_signature(name, definition)


def list_public_names(module: ModuleType) -> list[str]:
    """Return the `__all__` of `module`, or else its actions, `benchmark`, or its functions that plot or write."""
    if hasattr(module, "__all__"):
        return list(module.__all__)
    if hasattr(module, "Action"):
        return [action.__name__ for action in get_args(module.Action)]
    names = (name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
    return [name for name in names if name.startswith(("plot_", "write_")) or name == "benchmark"]


def iter_member_entries(cls: type, public_classes: list[type]) -> Iterator[str]:
    """Format the members that the project defines for `cls`, except those of a base in `public_classes`."""
    members = {}
    for base in cls.__mro__:
        if base is not cls and base in public_classes:
            yield f"- Inherits from `{base.__name__}`."
            break
        if base.__module__.startswith("laa3d"):
            members |= {name: member for name, member in vars(base).items() if name not in members}
    for name, member in members.items():
        if (name.startswith("_") and name != "__call__") or f"{cls.__name__}.{name}" in INTERNAL_NAMES:
            continue
        if member.__doc__ is None and any(hasattr(base, name) for base in cls.__mro__[1:] if base in public_classes):
            continue  # an override, which the base class documents
        if isinstance(member, property | cached_property):
            yield format_entry(name, member)
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield format_entry(format_signature(name, getattr(cls, name)), getattr(cls, name))


def format_page() -> str:
    lines, listed_definitions = [INTRODUCTION], []
    for module in map(import_module, MODULE_NAMES):
        lines.append(f"## {module.__name__}\n")
        definitions = {name: getattr(module, name) for name in list_public_names(module) if name not in INTERNAL_NAMES}
        classes = list(filter(inspect.isclass, definitions.values()))
        for name, definition in definitions.items():
            is_project_callable = callable(definition) and getattr(definition, "__module__", "").startswith("laa3d")
            if not is_project_callable or definition in listed_definitions:
                continue
            listed_definitions.append(definition)
            lines.append(format_entry(format_heading(name, definition), definition))
            # Actions are plain messages: only `Session.apply` calls their methods.
            if inspect.isclass(definition) and not hasattr(module, "Action"):
                lines.extend(f"  {entry}" for entry in iter_member_entries(definition, classes))
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(format_page(), end="")
