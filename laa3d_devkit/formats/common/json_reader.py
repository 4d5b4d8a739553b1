"""Read JSON files as typed records and extract their fields as columns."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import Arrow
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.parallel import disable_gc
from laa3d_devkit.utils.typing import FloatArray

Vector3 = tuple[float, float, float]
Vector4 = tuple[float, float, float, float]
Matrix3 = tuple[Vector3, Vector3, Vector3]
Id = int | str
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class JsonRecord(msgspec.Struct, gc=False):
    """A JSON object, of which only the declared fields are read."""


def read_json(path: Path, schema: Any) -> Any:
    """Decode the file `path` as the type `schema`."""
    with translate_read_errors(path):
        text: Any = path.read_bytes()
        if not text.isascii():  # ASCII needs no decoding, which would copy it
            text = text.decode("utf-8-sig")
    try:
        with disable_gc():
            try:
                return msgspec.json.decode(text, type=schema, strict=False)
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError:  # Python writes NaN for an unknown velocity, which msgspec rejects
                return msgspec.convert(json.loads(text), schema, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise LAA3DError(f"{path}: {error}. Correct that field, or check the format.") from error
    except RecursionError as error:
        raise LAA3DError(f"{path} is nested too deeply for this format. Check the path and the format.") from error
    except ValueError as error:
        raise LAA3DError(f"{path} is not valid JSON: {error}. Write or copy it again.") from error


def extract_numbers(records: Sequence[Any], field: str, *shape: int) -> FloatArray:
    """Return `field` of each record as an (N, *shape) array, with NaN for None."""
    values: Any = list(map(attrgetter(field), records))
    if (null_count := values.count(None)) == len(values):
        return np.full((len(values), *shape), np.nan)
    if null_count:
        fill_value = np.full(shape, np.nan).tolist()
        values = [fill_value if value is None else value for value in values]
    for _ in shape:
        values = itertools.chain.from_iterable(values)
    return np.fromiter(values, np.float64, len(records) * math.prod(shape)).reshape(len(records), *shape)


def extract_strings(records: Sequence[Any], field: str) -> Arrow:
    """Return `field` of each record as a string array."""
    return pa.array([None if value is None else str(value) for value in map(attrgetter(field), records)], pa.string())
