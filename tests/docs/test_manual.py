"""The rate pages' examples run, the reference is complete, and no page has a broken link."""

import inspect
import re
from pathlib import Path

import pytest

import gibbsvi
from gibbsvi.cli import app
from gibbsvi.problems.catalogue import PROBLEMS
from gibbsvi.runs import run_cli
from gibbsvi.study.metric_names import METRICS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = (ROOT / "docs" / "rate-studies.md").read_text("utf-8")
REFERENCE = (ROOT / "docs" / "reference.md").read_text("utf-8")


def examples(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_ten_line_example_and_the_single_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code in examples(GUIDE, "python"):
        exec(code, names)
    rates = names["study"].rates
    assert rates["exponent"].between(0.7, 0.85).all()
    assert set(rates["bound_holds"]) == {"holds"}
    assert (tmp_path / "out" / "mine" / "rates.pdf").exists()
    assert 1 - 2**-0.5 < names["fit"].certificate().risk < 0.5


def test_every_problem_and_metric_is_in_the_guide():
    assert [name for name in [*PROBLEMS, *METRICS] if f"`{name}`" not in GUIDE] == []


@pytest.mark.parametrize("package", [gibbsvi, gibbsvi.theory])
def test_every_public_name_is_in_the_reference_with_its_arguments(package):
    for name in package.__all__:
        assert re.search(rf"`{name}[`(]", REFERENCE), name
        value = getattr(package, name)
        if name == "rate_study":
            for key in inspect.signature(value).parameters:
                assert f"| `{key}` |" in REFERENCE
        elif inspect.isfunction(value) or name == "Problem":
            (listed,) = re.findall(rf"^\| `{name}\((.*?)\)`", REFERENCE, re.MULTILINE)
            assert re.findall(r"\w+", listed) == list(inspect.signature(value).parameters)


@pytest.mark.parametrize("command", ["study", "status", "report", "fit", "list"])
def test_every_command_and_flag_is_in_the_reference(command, capsys):
    assert run_cli(app, [command, "--help"]) == 0
    assert f"| `{command}" in REFERENCE
    for flag in re.findall(r"--[a-z-]+", capsys.readouterr().out):
        assert f"`{flag}`" in REFERENCE


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
