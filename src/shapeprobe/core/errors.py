"""Errors caused by invalid input. The command line prints each as one line, without a traceback."""

import importlib
from collections.abc import Iterable
from types import ModuleType

_MAX_LISTED_NAMES = 24


class InputError(ValueError):
    """A file, option or argument cannot be used; the message says why.

    Examples
    --------
    >>> try:
    ...     sp.scan(acts, labels, sites="block3")
    ... except sp.InputError as error:
    ...     print(error)
    there is no site 'block3'; available: layer
    """


def format_names(names: Iterable[object]) -> str:
    names = [str(name) for name in names]
    suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix if names else "none"


class UnknownNameError(InputError):
    kind: str
    name: object
    available: list[object]


def unknown(kind: str, name: object, available: Iterable[object]) -> UnknownNameError:
    available = list(available)
    error = UnknownNameError(f"there is no {kind} {name!r}; available: {format_names(available)}")
    error.kind, error.name, error.available = kind, name, available
    return error


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def import_extra(module_name: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an ``InputError`` that names the extra that installs it.

    Parameters
    ----------
    module_name
        The module to import.
    extra
        The extra of this package that provides it.
    purpose
        The operation that needs it, as the subject of the error message.
    """
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module_name}; install it in the shapeprobe checkout with: pip install '.[{extra}]'"
        ) from error
