"""A module of the user's counts as their code, however deep and however late it is imported."""

import sys

import pytest

from gibbsvi.runs import code_digest, load_object

FILES = {
    "first.py": "import second\ndef get(): return second.get()",
    "second.py": "def get():\n    from third import K\n    return K",
    "third.py": "import first, json\nK = 11",
    "kit/__init__.py": "from .base import K",
    "kit/base.py": "K = 12",
    "kit/extra.py": "def get():\n    from . import inner\n    return inner.get()",
    "kit/inner/__init__.py": "from ..last import *",
    "kit/last.py": "def get(): return 13",
    "plain/deeper/leaf.py": "K = 14",
    "named.py": "from importlib import import_module\nK = import_module('third').K",
    "lazy.py": "def __getattr__(name):\n    import third\n    return getattr(third, name)",
    "unused.py": "K = 15",
}
LOSSES = {
    "a chain": ("def loss():\n    import first\n    return first.get()", 11),
    "inside a helper": ("import first\ndef loss(): return first.get()", 11),
    "a nested function": (
        "def loss():\n  def f():\n    import first\n    return first\n  return f().get()",
        11,
    ),
    "a package": ("def loss():\n    import kit.extra\n    return kit.K", 12),
    "from a package": ("def loss():\n    from kit import extra\n    return extra.get()", 13),
    "relative": ("from kit.extra import get as loss", 13),
    "no __init__": ("import plain.deeper.leaf\ndef loss(): return plain.deeper.leaf.K", 14),
    "no __init__, late": ("def loss():\n    from plain.deeper import leaf\n    return leaf.K", 14),
    "by name": ("import importlib\ndef loss(): return importlib.import_module('named').K", 11),
    "globals": ("from kit.last import get\ndef loss(): return globals()['get']()", 13),
    "a computed name, in a script": (
        "from unused import K\nfrom kit.last import get as rho_huber\ndef main(): return K\n"
        "def loss(kind='huber'): return globals()[f'rho_{kind}']()",
        13,
    ),
    "eval": ("from first import get\ndef loss(): return eval('get')()", 11),
    "own module": (
        "import sys\nfrom first import get\ndef loss(): return sys.modules[__name__].get()",
        11,
    ),
    "a lazy module": ("import lazy\ndef loss(): return lazy.K", 11),
}


@pytest.fixture
def load(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])

    def write_and_load(source, old="K = ", new="K = "):
        write_and_load.folder = folder = tmp_path_factory.mktemp("model")
        for name, text in {**FILES, "model.py": source}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text.replace(old, new))
        return load_object("model.py:loss", folder)

    return write_and_load


@pytest.mark.parametrize(("source", "value"), LOSSES.values(), ids=LOSSES)
def test_the_digest_changes_with_the_value_and_not_otherwise(load, source, value):
    def digest_after_a_call(old, new, expected):
        loss = load(source, old, new)
        assert loss() == expected
        return code_digest(loss)

    first = code_digest(load(source))
    assert digest_after_a_call(str(value), "99", 99) != first
    assert digest_after_a_call("15", "99", value) == first


def test_a_comment_in_a_deeper_module_does_not_count(load):
    source = LOSSES["a chain"][0]
    assert code_digest(load(source)) == code_digest(load(source, "K = 11", "K = 11  # why"))


def test_a_module_edited_after_its_import_passes_for_neither_version(load):
    source = LOSSES["a chain"][0]
    edited = code_digest(load(source, "11", "999"))
    loss = load(source)
    assert loss() == 11
    original = code_digest(loss)
    (load.folder / "third.py").write_text(FILES["third.py"].replace("11", "999"))
    assert loss() == 11
    assert code_digest(loss) not in (original, edited)
