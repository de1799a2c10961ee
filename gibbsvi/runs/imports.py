"""The user's modules that code imports only once it runs, and all that they import in turn.

They need not be loaded when a run is planned, so they are found and read as source, never run.
"""

import ast
import contextlib
import dis
import importlib.util
import pkgutil
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from gibbsvi.runs.keys import digest
from gibbsvi.runs.user_code import OUR_PACKAGES, is_user_file

_BY_NAME = {"import_module", "__import__"}  # beside these, any text may name a module
_when_loaded: dict[str, tuple[object, str]] = {}  # a loaded module's spec, and its first digest


def imported_by(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[str]:
    """Names that may be modules which this code imports as it runs, nested code aside."""
    package = namespace.get("__package__")
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield from _spelt_out("." * level.argval + step.argval, members.argval or (), package)
    if _BY_NAME & {*code.co_names, *code.co_varnames, *code.co_freevars}:
        for value in (*code.co_consts, *map(namespace.get, code.co_names)):
            if isinstance(value, str):
                yield from _spelt_out(value, (), package)


def source_digests(names: Iterable[str], known: Iterable[str] = ()) -> dict[str, str]:
    """A digest for each of the user's modules among `names`, and for each that those reach.

    Comments do not count. The files of `known` modules are followed, but are listed only if what
    this process has loaded is no longer what the file holds.
    """
    found: dict[str, str] = {}
    waiting, seen, known = list(names), set(), set(known)
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        parent, _, last = name.rpartition(".")
        waiting += [parent] if parent else []
        if last == "*":
            folders = getattr(_find(parent), "submodule_search_locations", None) or []
            waiting += [f"{parent}.{module.name}" for module in pkgutil.iter_modules(folders)]
        elif (spec := _find(name)) and spec.has_location:
            package = name if spec.submodule_search_locations is not None else parent
            now, reached = _read(Path(spec.origin or ""), package)
            waiting += reached
            if (loaded := _as_loaded(name, now)) != now:
                found[name] = digest([loaded, now])
            elif name not in known:
                found[name] = now
    return dict(sorted(found.items()))


def _spelt_out(module: str, members: Iterable[str], package: str | None) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        name = importlib.util.resolve_name(module, package)
        if all(map(str.isidentifier, name.split("."))):
            yield from (name, *(f"{name}.{member}" for member in members))


def _find(name: str) -> ModuleSpec | None:
    """Where a module of the user's lies. Unlike `find_spec`, this imports none of its packages."""
    top, *inner = name.split(".")
    try:
        spec = None if top in OUR_PACKAGES else importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in inner:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(part, list(filter(is_user_file, folders)))
    if spec is None or (spec.has_location and not is_user_file(spec.origin or "")):
        return None
    return spec


def _read(path: Path, package: str) -> tuple[str, list[str]]:
    """The digest of a module's file, and the names that it may import."""
    try:
        source = path.read_bytes()
    except OSError:  # inside an archive
        return "unread", []
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # compiled, or broken
        return digest(source), []
    nodes, names = list(ast.walk(tree)), []
    by_name = any(getattr(node, "id", getattr(node, "attr", None)) in _BY_NAME for node in nodes)
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            members = [alias.name for alias in node.names]
            names += _spelt_out("." * node.level + (node.module or ""), members, package)
        elif by_name and isinstance(node, ast.Constant) and isinstance(node.value, str):
            names += _spelt_out(node.value, (), package)
    return digest(ast.dump(tree)), names


def _as_loaded(name: str, now: str) -> str:
    """Python keeps running a module as it first read it, until it is loaded again."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or _when_loaded.get(name, (None,))[0] is not spec:
        _when_loaded[name] = spec, now
    return _when_loaded[name][1]
