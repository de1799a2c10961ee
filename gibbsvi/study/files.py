"""Read a study file: the arguments of `rate_study`, for one study or for several parts."""

import inspect
import os
import re
from pathlib import Path
from typing import Any

from gibbsvi.problems.catalogue import PROBLEMS, builtin
from gibbsvi.problems.table import table_problem
from gibbsvi.runs import InputError, check_choice, check_keys, load_object, read_toml
from gibbsvi.study.settings import Folder, Settings

PRESETS = Path(__file__).parent.parent / "presets"
TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".data", ".gz")


def presets() -> dict[str, str]:
    """Each preset's description, which is the first line of its file."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        for path in sorted(PRESETS.glob("*.toml"))
    }


def _locate(source: Folder) -> Path:
    text = os.fspath(source)
    if text.lower().endswith(".toml") or os.sep in text or Path(text).is_file():
        return Path(text).expanduser()
    return PRESETS / f"{check_choice('preset', text, presets())}.toml"


def _own_problem(reference: str, options: dict[str, Any], base: Path) -> Any:
    """The Problem that a Python file holds, or that a function in it makes from the options."""
    found = load_object(reference, base)
    if not callable(found):
        if options:
            raise InputError(f"{reference} is not a function, so it cannot take [options]")
        return found
    try:
        return found(**options)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"calling {reference} failed: {type(error).__name__}: {error}") from error


def _problem(name: Any, options: Any, base: Path) -> Any:
    if not isinstance(options, dict):
        raise InputError("options must be a table, headed [options]")
    if isinstance(name, str) and (".py:" in name.lower() or name.lower().endswith(".py")):
        return _own_problem(name, options, base)
    if isinstance(name, str) and name.lower().endswith(TABLE_ENDINGS):
        allowed = list(inspect.signature(table_problem).parameters)[1:]
        return table_problem(
            base / Path(name).expanduser(), **check_keys("[options]", options, allowed)
        )
    return builtin(check_choice("problem", name, PROBLEMS), **options)


def _part_name(name: Any, taken: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,63}", name):
        raise InputError(
            f"each [[part]] needs a name of small letters, digits and '-', not {name!r}"
        )
    if name in taken or name in ("records", "tasks"):
        raise InputError(f"the part name {name!r} is taken")
    return name


def read_study(source: Folder) -> tuple[str, dict[str, dict[str, Any]]]:
    """The study's name, and the arguments of each part. A file without parts has one, named ""."""
    path = _locate(source)
    optional = inspect.signature(Settings).parameters.keys() - {"n", "out", "execution"}
    keys = ["problem", "n", "options", *sorted(optional)]
    common = check_keys(path.name, read_toml(path), [*keys, "part"])
    listed = common.pop("part", None)
    if listed is not None and not (isinstance(listed, list) and listed):
        raise InputError(f"{path.name}: each part must be headed [[part]]")
    parts: dict[str, dict[str, Any]] = {} if listed else {"": common}
    for table in listed or []:
        own = check_keys(f"a [[part]] of {path.name}", table, [*keys, "name"])
        name = _part_name(own.pop("name", None), parts)
        parts[name] = common | own
    for given in parts.values():
        for key in ("problem", "n"):
            if key not in given:
                raise InputError(f"{path.name} must set {key}, above any [table] heading")
        given["problem"] = _problem(given["problem"], given.pop("options", {}), path.parent)
    return path.stem, parts
