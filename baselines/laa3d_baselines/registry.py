"""Registries of user-defined models and trackers, and the import of the modules that define them."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from laa3d_devkit.errors import LAA3DError, NotFoundError, log_warning
from laa3d_devkit.utils.config import convert_settings
from laa3d_devkit.utils.files import resolve_path

ClassT = TypeVar("ClassT", bound=type)

ENTRY_POINT_GROUP = "laa3d_baselines.plugins"
IMPORT_HINT = "For a user-defined one, import the module that registers it (--import MODULE)."

_NAME_PATTERN = re.compile(r"\w[\w-]*")
_SETTING_TYPES = (bool, int, float, str, tuple, list, dict, type(None))


@dataclass(frozen=True)
class Plugin:
    """A registered class and the schema of its settings."""

    name: str
    user_class: type
    settings_type: type[msgspec.Struct]

    @property
    def module_name(self) -> str:
        """The name under which the defining module can be imported; `__main__` for a notebook."""
        script_path = getattr(sys.modules["__main__"], "__file__", None)
        is_script = self.user_class.__module__ == "__main__"
        return Path(script_path).stem if is_script and script_path else self.user_class.__module__

    def convert_settings(self, values: Mapping[str, Any]) -> msgspec.Struct:
        """Validate `values`, and add the defaults of the other settings."""
        return convert_settings(values, self.settings_type, f"A setting of {self.name}")

    def create_instance(self, values: Mapping[str, Any], **arguments: Any) -> Any:
        """Call the constructor with the settings `values`, and with those of `arguments` that it declares."""
        settings = msgspec.structs.asdict(self.convert_settings(values))
        parameters = inspect.signature(self.user_class).parameters
        return self.user_class(**settings, **{name: value for name, value in arguments.items() if name in parameters})


class Registry:
    """The user-defined classes of one role, by name."""

    def __init__(self, role: str, method_name: str, supplied_parameters: Collection[str]) -> None:
        """Create a registry whose classes define `method_name` and may declare `supplied_parameters` in `__init__`."""
        self._role, self._method_name, self._supplied_parameters = role, method_name, supplied_parameters
        self.plugins: dict[str, Plugin] = {}

    def make_decorator(self, name: str, builtin_names: Collection[str]) -> Callable[[ClassT], ClassT]:
        """Return a class decorator that registers under `name`, which must not be one of `builtin_names`."""
        if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
            raise LAA3DError(
                f'name must consist of letters, digits, _ and -, as in @register_{self._role}("my-{self._role}"), '
                f"got {name!r}."
            )
        if name.casefold() in builtin_names:
            raise LAA3DError(f"The {self._role} name {name!r} is built in. Choose another name.")

        def register_class(user_class: ClassT) -> ClassT:
            if not inspect.isclass(user_class) or not callable(getattr(user_class, self._method_name, None)):
                raise LAA3DError(
                    f"The {self._role} {name!r} must be a class with the method {self._method_name}, "
                    f"got {user_class!r}."
                )
            plugin = Plugin(name, user_class, self._build_settings_type(name, user_class))
            # A notebook cell that runs again, or a module that is reloaded, replaces its own class.
            if (previous := self.plugins.get(name)) and previous.module_name != plugin.module_name:
                raise LAA3DError(
                    f"The {self._role} name {name!r} is already registered by the module {previous.module_name}. "
                    f"Choose another name in {plugin.module_name}."
                )
            self.plugins[name] = plugin
            return user_class

        return register_class

    def find_plugin(self, name: str) -> Plugin | None:
        """Return the plugin registered as `name`, loading the installed entry points if there is none yet."""
        if name not in self.plugins:
            _load_entry_points()
        return self.plugins.get(name)

    def _build_settings_type(self, name: str, user_class: type) -> type[msgspec.Struct]:
        """Build a struct of the constructor's parameters whose defaults can be stored in a settings file."""
        fields = []
        for parameter in inspect.signature(user_class).parameters.values():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_variadic or parameter.name in self._supplied_parameters:
                continue
            if parameter.default is parameter.empty:
                raise LAA3DError(
                    f"The parameter {parameter.name} of {user_class.__name__} has no default. Add one, to make it a "
                    f"setting. Only {', '.join(self._supplied_parameters)} is passed without a default."
                )
            if isinstance(parameter.default, _SETTING_TYPES):
                with suppress(TypeError):  # a container of other objects is not a setting
                    msgspec.to_builtins(parameter.default)
                    default = msgspec.field(default_factory=lambda value=parameter.default: value)  # type: ignore[misc]
                    fields.append((parameter.name, _resolve_setting_type(user_class, parameter), default))
        return msgspec.defstruct(name, fields, frozen=True, kw_only=True, forbid_unknown_fields=True)


def _resolve_setting_type(user_class: type, parameter: inspect.Parameter) -> Any:
    """Return the annotation of `parameter` if it describes the default, otherwise the type of the default."""
    annotation, default = parameter.annotation, parameter.default
    if annotation is not parameter.empty:
        # An annotation may name a type that is imported only for type checkers, or that msgspec does not support.
        with suppress(NameError, TypeError, msgspec.ValidationError):
            if isinstance(annotation, str):
                annotation = eval(annotation, vars(sys.modules[user_class.__module__]))
            annotation = annotation | None if default is None else annotation
            msgspec.json.schema(annotation)
            msgspec.convert(default, annotation)
            return annotation
    return Any if default is None else next(each for each in _SETTING_TYPES if isinstance(default, each))


MODELS = Registry("model", "forward", ("categories",))
TRACKERS = Registry("tracker", "update", ("frame_rate_hz",))


@cache
def _load_entry_points() -> None:
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # one broken package must not disable the other plugins
            log_warning(f"The plugin {entry_point.name} ({entry_point.value}) failed to load: {error!r}.")


def import_user_module(source: str) -> None:
    """Import `source`: a .py path, or a module name, which is also searched for in the working directory."""
    if source.endswith(".py"):
        _import_file(resolve_path(source))
        return
    missing_error = NotFoundError(f"--import {source}: there is no such module. Pass a module name or a .py path.")
    if not all(map(_NAME_PATTERN.fullmatch, source.split("."))):
        raise missing_error
    if (path := Path(f"{source}.py")).is_file():
        _import_file(resolve_path(path))
        return
    _add_search_path(Path.cwd())
    try:
        import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):  # a dependency of the module is missing
            raise
        raise missing_error from error


def _import_file(path: Path) -> None:
    spec = util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise NotFoundError(f"--import {path}: there is no such file. Check the path.")
    if (loaded_module := sys.modules.get(path.stem)) is not None:
        if resolve_path(getattr(loaded_module, "__file__", None) or ".") == path:
            return
        raise LAA3DError(f"--import {path}: another module named {path.stem} is already imported. Rename the file.")
    _add_search_path(path.parent)  # as for a script, so that the file can import its siblings
    sys.modules[path.stem] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _add_search_path(directory: Path) -> None:
    # Last, so that the user's other files cannot shadow a dependency that is imported later.
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
