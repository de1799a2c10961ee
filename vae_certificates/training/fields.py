"""Settings as dataclass fields, each of which carries its default and its check.

A field is `later` if the first stored formats lack it. At its default it then stays out of keys
and files, so that adding it changes no stored result's name.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import Field, field, fields
from functools import partial
from typing import Any

from gibbsvi.runs import check_choice, check_number


def setting(default: Any, check: Callable[[str, Any], Any], later: bool = False) -> Any:
    """`check(name, value)` gives the value in its canonical spelling, or raises InputError."""
    return field(default=default, metadata={"check": check, "later": later})


def choice(*names: str, later: bool = False) -> Any:
    """One of `names`, by default the first."""
    return setting(names[0], partial(check_choice, choices=names), later)


def number(default: float | None, later: bool = False, **limits: Any) -> Any:
    return setting(default, partial(check_number, **limits), later)


def checked(declared: Field[Any], value: Any) -> Any:
    """`value` after its field's check. A setting whose default is None may be left so."""
    if not declared.metadata or (value is None and declared.default is None):
        return value
    return declared.metadata["check"](declared.name, value)


def check_fields(settings: Any) -> None:
    for each in fields(settings):
        object.__setattr__(settings, each.name, checked(each, getattr(settings, each.name)))


def later_defaults(kind: Any) -> dict[str, Any]:
    return {each.name: each.default for each in fields(kind) if each.metadata.get("later")}
