"""Calibration documents in YAML, XML and JSON, with the keys of OpenCV, ROS, Kalibr and the SLAM systems.

`cv2.FileStorage` is not used: one stray character in such a file can make it corrupt the heap.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.calibration.lens_models import COEFFICIENT_NAMES, FISHEYE_NAMES, classify_model
from laa3d_devkit.formats.common.camera_columns import make_intrinsic_columns
from laa3d_devkit.utils.files import read_text
from laa3d_devkit.utils.text import format_list

_MAX_FILE_MB = 2
_MAX_KEYS = 100_000
_MAX_NUMBERS = len(COEFFICIENT_NAMES)

# Patterns match keys in lower case without punctuation. Each has the counts of numbers that a value must hold for the
# key to match; with None, every value matches and is validated later.
_FIELD_PATTERNS: tuple[tuple[str, str, tuple[int, ...] | None], ...] = (
    ("matrix", r"(cam(era)?|intrinsics?|cameraintrinsics?|calibration|k)(matrix|mat|mtx)|mtx", None),
    ("matrix", r"k|m|cm|camk|matrix|(camera)?intri(nsics?)?", (9,)),
    ("intrinsics", r"(camera)?intrinsics?", (4,)),
    ("coefficients", r"(cam(era)?)?dist(ortion)?(co[a-z]*|param[a-z]*|matrix|vector)", None),
    ("coefficients", r"(cam(era)?|lens)?dist(ort(ion)?)?|d|kc|coeffs|coefficients", (4, 5, 8, 12, 14)),
    ("size", r"(image|img|frame|camera|cam)?(size|resolution|dim|dimensions?)|resolution", (2,)),
    ("image_width", r"(image|img|frame|camera)?(width|w)|cols", (1,)),
    ("image_height", r"(image|img|frame|camera)?(height|h)|rows", (1,)),
    ("fx", r"(camera)?(fx|fu|mu)", (1,)),
    ("fy", r"(camera)?(fy|fv|mv)", (1,)),
    ("cx", r"(camera)?(cx|cu|u0|ppx)", (1,)),
    ("cy", r"(camera)?(cy|cv|v0|ppy)", (1,)),
    *((name, name.replace("_", ""), (1,)) for name in (*COEFFICIENT_NAMES, "skew", "xi")),
    ("distortion_model", r"(dist(ortion)?|lens)(model|type)", (0,)),
    ("camera_model", r"(cam(era)?|projection)?(model|type|modeltype)", (0,)),
    ("is_fisheye", r"(is|use)?fisheye(model)?", None),
)
_CAMERA_AFFIX = r"left|right|color|rgb|depth|ir|cam(?:era)?\d+"
_GROUP_KEY = re.compile(
    r"camera|lens|image|(camera)?intrinsics?|(projection|dist(ortion)?|intrinsic|camera)?(param(eter)?s|coeff[a-z]*)?"
    r"|(image|frame|calib)?(size|resolution|dimension)|cameramatrix|rosparameters"
    r"|focallength|principalpoint|radial|tangential"
)


@dataclass(frozen=True)
class _Entry:
    key: str
    """The path of keys as the file spells them."""
    scope: tuple[str, ...]
    """The path of the camera that the entry describes. A camera inherits the entries of its parent scopes."""
    field: str | None
    value: Any


def is_document(path: Path) -> bool:
    """Return whether `path` is a calibration document, as opposed to a calibration table."""
    if path.suffix.lower() == ".json":
        return read_text(path).lstrip().startswith("{")
    return path.suffix.lower() in (".yaml", ".yml", ".xml")


def read_camera(path: Path, camera_name: str | None = None) -> dict[str, Any]:
    """Read a camera as a row of a calibration table. `camera_name` selects one of several."""
    fields = _select_camera(path, _read_entries(path), camera_name)

    def get_numbers(field: str) -> list[float]:
        numbers = _parse_numbers(fields[field].value) if field in fields else []
        if numbers is None:
            raise LAA3DError(
                f"{path}: {fields[field].key} must hold up to {_MAX_NUMBERS} finite numbers, with decimal points."
            )
        return numbers

    scalar_names = ("fx", "fy", "cx", "cy", "skew", "image_width", "image_height", *COEFFICIENT_NAMES)
    row: dict[str, Any] = {name: get_numbers(name)[0] for name in scalar_names if name in fields}
    row |= dict(zip(("image_width", "image_height"), get_numbers("size"), strict=False))
    row |= dict(zip(("fx", "fy", "cx", "cy"), get_numbers("intrinsics"), strict=False))
    model = _detect_model(path, fields)
    if "matrix" in fields:
        if len(matrix := get_numbers("matrix")) != 9:
            raise LAA3DError(f"{path}: {fields['matrix'].key} must hold a 3x3 matrix, not {len(matrix)} numbers.")
        columns = make_intrinsic_columns(np.reshape(matrix, (1, 3, 3)), lambda _: str(path), fields["matrix"].key)
        row |= {name: values.item() for name, values in columns.items()} | {"skew": matrix[1]}
    if missing := [name for name in ("fx", "fy", "cx", "cy") if name not in row]:
        raise LAA3DError(f"{path} is missing the intrinsics {format_list(missing)}. Add them, in pixels.")
    if model == "fisheye" and "k5" in row and "k1" not in row:  # CamOdoCal numbers the coefficients from k2
        row |= {name: row.pop(f"k{index}", 0) for index, name in enumerate(FISHEYE_NAMES, 2)}
    if values := get_numbers("coefficients"):
        if model is None and len(values) == 4 and any(values[2:]):
            raise LAA3DError(
                f"{path}: the 4 values of {fields['coefficients'].key} may be k1, k2, p1, p2 or a fisheye's k1 to k4. "
                "Add the key distortion_model, with the value radtan or equidistant."
            )
        if model == "fisheye" and any(values[4:]):
            raise LAA3DError(f"{path}: a fisheye has 4 coefficients, but {fields['coefficients'].key} has more.")
        row |= dict(zip(FISHEYE_NAMES if model == "fisheye" else COEFFICIENT_NAMES, values, strict=False))
    # OpenCV puts the first pixel's center at 0, and the devkit puts it at 0.5.
    return row | {"cx": row["cx"] + 0.5, "cy": row["cy"] + 0.5, "distortion_model": model}


def _detect_model(path: Path, fields: dict[str, _Entry]) -> str | None:
    """Return "opencv", "fisheye", or None if the document states no distortion model."""
    models = []
    for entry in (fields[name] for name in ("distortion_model", "camera_model", "xi") if name in fields):
        name = str(entry.value).strip('"')
        model = classify_model(name)
        if entry.field == "xi":
            model = "unsupported" if float(name) else None
        elif model is None and entry.field == "distortion_model" and name.casefold() not in ("", "pinhole"):
            model = "unsupported"
        if model == "unsupported":
            raise LAA3DError(
                f"{path}: {entry.key} is {name!r}, an unsupported lens model. "
                "Calibrate with the model radtan (plumb_bob), rational_polynomial or equidistant (fisheye)."
            )
        models.append(model)
    if "is_fisheye" in fields:
        models.append("fisheye" if str(fields["is_fisheye"].value).casefold() in ("1", "true", "yes") else "opencv")
    if "coefficients" in fields and "fisheye" in fields["coefficients"].key.casefold():
        models.append("fisheye")
    return "fisheye" if "fisheye" in models else next(filter(None, models), None)


def _select_camera(path: Path, entries: list[_Entry], camera_name: str | None) -> dict[str, _Entry]:
    """Return one camera's entries by field."""
    anchors = [entry for entry in entries if entry.field in ("matrix", "intrinsics", "fx")]
    scopes = {".".join(entry.scope) or "root": entry.scope for entry in anchors}
    if not scopes:
        _detect_model(path, {entry.field: entry for entry in entries if entry.field})
        raise LAA3DError(
            f"{path} is no OpenCV calibration. It needs a 3x3 camera_matrix or K, intrinsics [fx, fy, cx, cy], or the "
            f"keys fx, fy, cx and cy, but has the keys {format_list(entry.key for entry in entries)}."
        )
    if camera_name is None:
        selected = list(scopes.values())
    else:
        selected = [scope for name, scope in scopes.items() if _normalize_key(name) == _normalize_key(camera_name)]
    if len(selected) != 1:
        raise LAA3DError(
            f"{path} has the cameras {format_list(scopes)}. Select one, "
            f"as in --camera '{path.name}#{next(iter(scopes))}'."
        )
    scope, fields = selected[0], dict[str, _Entry]()
    for entry in sorted(entries, key=lambda entry: len(entry.scope)):
        if entry.field and entry.scope == scope[: len(entry.scope)]:
            if entry.scope != scope and entry.scope in scopes.values() and not entry.field.startswith("image_"):
                continue  # belongs to another camera
            previous = fields.get(entry.field)
            is_duplicate = previous is not None and previous.scope == entry.scope
            if previous and is_duplicate and _parse_numbers(previous.value) != _parse_numbers(entry.value):
                raise LAA3DError(f"{path}: {previous.key} and {entry.key} contradict each other. Remove one.")
            if not (is_duplicate and entry.field == "camera_model" and classify_model(str(entry.value)) is None):
                fields[entry.field] = entry
    if "coefficients" not in fields:
        for entry in (entry for entry in entries if fields.get(entry.field or "") != entry):
            numbers = _parse_numbers(entry.value) or []
            is_lens = entry.field in ("coefficients", *COEFFICIENT_NAMES) or (
                len(numbers) > 1 and re.search(r"dist(?!ance)|coef|radial|tangential|(\.|^)d$", entry.key.casefold())
            )
            if is_lens and any(numbers) and (entry.scope == scope or entry.scope not in scopes.values()):
                raise LAA3DError(
                    f"{path} has {entry.key}, whose coefficients cannot be assigned. Put them beside the camera matrix "
                    "as distortion_coefficients: [k1, k2, p1, p2, k3], or remove the key."
                )
    return fields


def _read_entries(path: Path) -> list[_Entry]:
    text, suffix = read_text(path, _MAX_FILE_MB), path.suffix.lower()
    try:
        if suffix == ".xml":
            tree = _convert_xml(ElementTree.XML(text.lstrip()))
        else:
            tree = json.loads(text) if suffix == ".json" else _parse_yaml(text)
        leaves = list(islice(_iter_leaves(tree, ()), _MAX_KEYS + 1))
    except RecursionError as error:
        raise LAA3DError(f"{path} is no OpenCV calibration: it is nested too deeply.") from error
    except (ElementTree.ParseError, ValueError, OverflowError) as error:
        raise LAA3DError(f"{path} is no OpenCV calibration: {error}. Correct that line.") from error
    if len(leaves) > _MAX_KEYS:
        raise LAA3DError(f"{path} is no OpenCV calibration: it has over {_MAX_KEYS:,} keys.")
    return [_classify_entry(keys, value) for keys, value in leaves if keys]


def _convert_xml(element: ElementTree.Element) -> Any:
    return {child.tag: _convert_xml(child) for child in element} if len(element) else (element.text or "").strip()


def _parse_yaml(text: str) -> Any:
    import yaml

    # OpenCV writes `%YAML:1.0` and `data:[`, which are not YAML. The base loader ignores tags.
    text = re.sub(r"(?m)^( *\w+:)(?=\[)", r"\1 ", re.sub(r"(?m)^%YAML.*", "", text))
    try:
        return next((document for document in yaml.load_all(text, yaml.BaseLoader) if document), None)
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{error.problem}, in line {error.problem_mark.line + 1}") from error
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from error


def _iter_leaves(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each scalar, list and matrix with its path. `Camera.fx` is a path of two keys."""
    if isinstance(node, list) and node and isinstance(node[0], dict):
        node = dict(enumerate(node))
    if isinstance(node, dict) and isinstance(node.get("data"), list | str):
        yield keys, node["data"]
    elif isinstance(node, dict) and node:
        for key, child in node.items():
            yield from _iter_leaves(child, (*keys, *str(key).split(".")))
    else:
        yield keys, node


def _normalize_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def _classify_entry(keys: tuple[str, ...], value: Any) -> _Entry:
    *parents, name = map(_normalize_key, keys)
    scope = tuple(parent for parent in parents if not _GROUP_KEY.fullmatch(parent))
    number_count = len(_parse_numbers(value) or ())
    for field, pattern, counts in _FIELD_PATTERNS:
        # A suffix names the camera of a matrix, as in K1. On a scalar, it is part of the name, as in k1.
        suffix = _CAMERA_AFFIX + (r"|\d+|l|r" if field in ("matrix", "coefficients") else "")
        match = re.fullmatch(f"(?P<prefix>{_CAMERA_AFFIX})?(?:{pattern})(?P<suffix>{suffix})?", name)
        if match and (counts is None or number_count in counts) and (counts != (0,) or isinstance(value, str)):
            return _Entry(".".join(keys), (*scope, *filter(None, match.group("prefix", "suffix"))), field, value)
    return _Entry(".".join(keys), scope, None, value)


def _parse_numbers(value: Any) -> list[float] | None:
    """Flatten a number, a list or a list of rows. Return None for anything else, and above `_MAX_NUMBERS`."""
    if isinstance(value, str):
        value = re.findall(r"[^\s,\[\]]+", value) if "[" in value else value.split()
    rows = value[: _MAX_NUMBERS + 1] if isinstance(value, list) else [] if value is None else [value]
    try:
        numbers = [float(cell) for row in rows for cell in (row if isinstance(row, list) else [row])]
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if len(numbers) <= _MAX_NUMBERS and np.isfinite(numbers).all() else None
