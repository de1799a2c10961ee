"""The examples and the schedules on the page about input formats do what it says."""

import re
import runpy
from pathlib import Path

import pytest

from gibbsvi.core.schedules import parse_schedule
from gibbsvi.runs import InputError

PAGE = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")


def quoted_in_row(title):
    (row,) = [line for line in PAGE.splitlines() if line.startswith(f"| {title} |")]
    return re.findall("`(.*?)`", row)


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert examples
    for example in examples:
        assert "assert " in example
        Path("example.py").write_text(example, encoding="utf-8")
        runpy.run_path("example.py")


@pytest.mark.parametrize("text", quoted_in_row("Examples"))
def test_listed_schedules_are_accepted(text):
    assert 0 < parse_schedule(text)(100) < 1


@pytest.mark.parametrize("text", quoted_in_row("Refused as ambiguous"))
def test_ambiguous_schedules_are_refused(text):
    with pytest.raises(InputError, match="ambiguous|decimals"):
        parse_schedule(text)
