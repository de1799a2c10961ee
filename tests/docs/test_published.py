"""What the manual publishes is in the committed tables, and the scripts give those again.

published_numbers.py ties each number to its cell, and says how to add one.
"""

import importlib
import re
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest

sys.path.insert(0, str(Path(__file__).parent))

from published_numbers import PAGES
from published_paper import core_of, dropout_models, dropout_of
from published_records import record
from published_tables import DATASETS, RESULTS, ROOT, table
from published_ties import Page, Roughly, Up, check, phrase, row


def read(page):
    return (ROOT / page).read_text("utf-8")


@pytest.mark.parametrize("dataset", DATASETS)
def test_the_findings_follow_from_the_bound_tables(dataset, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "studies")
    published = RESULTS / "vae_paper" / dataset
    for file in set(published.glob("*.csv")) - {published / "findings.csv"}:
        shutil.copy(file, tmp_path)
    assert importlib.import_module("vae_paper").paper(dataset=dataset, results=tmp_path) == 0
    for file in ("findings.md", "long-runs.md"):
        assert (tmp_path / file).read_bytes() == (published / file).read_bytes()
    assert {file.name for file in tmp_path.glob("*.png")} == {"figure1.png", "figure2.png"}


@pytest.mark.parametrize("dataset", DATASETS)
def test_the_cores_findings_follow_from_its_bound_table(dataset, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "studies")
    grid, published = (table(f"{core_of(dataset)}/{name}.csv") for name in ("grid", "findings"))
    judged = importlib.import_module("vae_findings").judge(grid, reading="authors")
    for column in ("verdict", "numbers"):
        shown = published[column].str.removesuffix(", on the core")
        assert list(shown) == list(judged[column].head(len(published)))


@pytest.mark.parametrize("dataset", DATASETS)
def test_the_verdict_on_dropout_follows_from_its_tables(dataset, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "studies")
    bounds, rise = table(f"{dropout_of(dataset)}.csv"), dropout_models(dataset).rise[0.03, 0]
    study = importlib.import_module("vae_overfitting")
    judged = study.dropout_verdict(bounds, "authors", rise, short=True)
    assert list(judged.values()) == verdict_on_dropout(dataset)


def verdict_on_dropout(dataset):
    """The cells of the table's one row."""
    text = (RESULTS / f"{dropout_of(dataset)}.md").read_text("utf-8")
    return text.splitlines()[-1].strip("| ").split(" | ")


def test_the_manual_gives_the_tables_verdicts():
    folders = [f"vae_paper/{dataset}" for dataset in DATASETS] + list(map(core_of, DATASETS))
    columns = [table(f"{each}/findings.csv").set_index("finding")["verdict"] for each in folders]
    verdicts = pd.concat(columns, axis=1, ignore_index=True).fillna("not run")
    for column, dataset in enumerate(DATASETS, len(DATASETS)):
        finding, verdict, *_ = verdict_on_dropout(dataset)
        verdicts.loc[finding, column] = verdict
    words = {
        ", (on the core|with a short posterior)": "",
        "not testable at this budget": "too short",
        "not testable: ": "",
    }
    rows = verdicts.replace(words, regex=True).itertuples()
    unlinked = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", read("docs/results.md"))
    assert not {f"| {' | '.join(each)} |" for each in rows} - set(unlinked.splitlines())


@pytest.mark.parametrize("page", PAGES)
def test_every_published_number_is_its_cell(page):
    problems = check(read(page), PAGES[page]()).problems
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("page", PAGES)
def test_swapping_two_numbers_fails(page):
    text, ties = read(page), PAGES[page]()
    places = sorted(check(text, ties).tied)
    assert len(places) > 5
    for (a, b), (c, d) in pairwise(places):
        if text[a:b] != text[c:d]:
            swapped = text[:a] + text[c:d] + text[b:c] + text[a:b] + text[d:]
            assert check(swapped, ties).problems, text[a:d]


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_quoting_a_neighbouring_cell_fails(page):
    mnist, omniglot = record("mnist"), record("omniglot")
    for neighbour in (mnist.train_nats, omniglot.test_nats):
        text = read(page).replace(f"| {mnist.test_nats:.2f} |", f"| {neighbour:.2f} |")
        (problem,) = check(text, PAGES[page]()).problems
        assert f"shows {neighbour:.2f}" in problem


def test_swapping_two_headings_fails():
    text = read("docs/results.md").replace("| Test loss | Training", "| Training loss | Test")
    assert check(text, PAGES["docs/results.md"]()).problems


@pytest.mark.parametrize(
    ("page", "addition"),
    [
        ("docs/results.md", "Twice the width saves 3 nats."),
        ("docs/results.md", "The certificate is 35.67."),  # true, but not tied in this place
        ("docs/performance.md", "A step takes 4.2 ms."),
        ("README.md", "| Data | Certificate |\n|---|---|\n| Clothes | **88.10** |"),
    ],
)
def test_a_new_number_without_a_cell_is_noticed(page, addition):
    (problem,) = check(f"{read(page)}\n{addition}\n", PAGES[page]()).problems
    assert "has no cell" in problem


@pytest.mark.parametrize(
    ("shown", "value", "right"),
    [
        ("1,234.6", 1234.56, True),
        ("1,235", 1234.56, True),
        ("1,234.5", 1234.56, False),
        ("−0.5", -0.5, True),
        ("0.5", -0.5, False),
        ("35.67", Up(35.661), True),
        ("35.66", Up(35.661), False),
        ("40", Roughly(41.5), True),
        ("40", Roughly(46), False),
        ("40", 41.5, False),
        ("40", float("nan"), False),
    ],
)
def test_a_number_must_be_right_to_the_digits_shown(shown, value, right):
    assert (not check(f"It is {shown}.", Page([phrase("It is {}.", value)])).problems) == right


@pytest.mark.parametrize(
    "ties",
    [
        Page([phrase("It was {}.", 1)]),
        Page([row("MNIST", {"Loss": 1})]),
        Page([], given=["2 layers"]),
    ],
)
def test_a_tie_whose_place_has_gone_is_noticed(ties):
    assert len(check("Nothing is left.", ties).problems) == 1
