"""Assignment of split names to the roles `train`, `val` and `test`, for formats whose loaders know only those."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.text import format_list

_ROLE_KEYWORDS = {  # in order of precedence: `val_test` is a test split
    "test": {"test", "testing", "testset"},
    "val": {"val", "valid", "validate", "validation", "valset"},
    "train": {"train", "training", "trainset"},
}


def infer_role(split_name: str) -> str | None:
    """Return the role that a token of `split_name` indicates, such as `val` for `Validation_2`, or None."""
    tokens = {token.lower() for token in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", split_name)}
    roles = [role for role, keywords in _ROLE_KEYWORDS.items() if tokens & keywords]
    return None if roles in ([], ["val", "train"]) else roles[0]


def assign_roles(split_names: Sequence[str], stated_roles: Mapping[str, str]) -> dict[str, str]:
    """Return the split name for each role that an exported split fills.

    Args:
        split_names: The exported splits. If the frames are in no split, `all` is the training split.
        stated_roles: The split name that the caller gave for some roles.

    Raises:
        LAA3DError: `train` or `val` is ambiguous, or is stated as a test split.
    """
    roles = dict(stated_roles)
    for role, name in stated_roles.items():
        if role != "test" and (infer_role(name) == "test" or name == stated_roles.get("test")):
            raise LAA3DError(
                f"{_format_option(role)} is {name!r}, which is a test split. Name another split, or create one with "
                "`laa3d split`."
            )
    unassigned = [name for name in split_names if name not in stated_roles.values() and name != "unsplit"]
    unrecognized = [name for name in unassigned if infer_role(name) is None]
    if list(split_names) == ["all"]:
        return roles if "train" in roles or not unassigned else {"train": "all", **roles}
    for role in ("train", "val", "test"):
        candidates = [role] if role in unassigned else [name for name in unassigned if infer_role(name) == role]
        if role in roles:
            continue
        if len(candidates) == 1:
            roles[role] = candidates[0]
        elif role != "test" and (candidates or (unrecognized and not stated_roles)):
            raise LAA3DError(
                f"The format needs a {role} split, and it is ambiguous which of the exported splits "
                f"({format_list(split_names)}) that is. Name it with {_format_option(role)}. --train-split, "
                f"--val-split "
                "and --test-split each assign one role."
            )
    return roles


def _format_option(role: str) -> str:
    return f"--{role}-split ({role}_split=)"
