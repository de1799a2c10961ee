"""Tables, figures and pages: numbers survive, and names stay text."""

import base64
import csv
import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from gibbsvi.report import Page, paper_style, plain_text, print_table, save_figure, write_table

NAMES = [
    "<script>alert(1)</script>",
    "a|b",
    "*x* _y_ `z`",
    "[a](b)",
    "$5 & 10%",
    r"\input{x}",
    "&lt;",
]
SCHEDULES = ["n^-0.5", "n**-0.5", "1", "1e-3", "2*n^(-1/3)", "-log(1/n)/n", "+0.1", "-1.5e-07"]


class Parsed(HTMLParser):
    """The tags, attributes and table cells that a browser would find."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.cells, self.inside = set(), [], [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self.inside = tag in ("td", "th")
        self.cells += [""] * self.inside

    def handle_endtag(self, tag):
        self.inside = False

    def handle_data(self, data):
        if self.inside:
            self.cells[-1] += data


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    stem = tmp_path_factory.mktemp("tables") / "beta-0.1"

    def write(columns, suffix):
        (path,) = write_table(pd.DataFrame(columns), stem, formats=[suffix])
        assert path.name == f"beta-0.1.{suffix}"
        return path

    return write


def csv_cells(path, delimiter=","):
    with open(path, newline="", encoding="utf-8") as stream:
        return [cell for row in csv.reader(stream, delimiter=delimiter) for cell in row]


def test_schedules_and_numbers_read_back_from_csv_exactly(written):
    numbers = [-0.1 - 0.2, 1e-300, np.nan, -np.inf, 2 / 3, 0.0, -5.0, 1e22]
    columns = {"lam": SCHEDULES, "mean": numbers, "n": [-(2**60) - 1] * 8, "ok": [True] * 8}
    path = written(columns, "csv")
    frame = pd.read_csv(path, dtype={"lam": str}, converters={"mean": lambda x: float(x or "nan")})
    pd.testing.assert_frame_equal(frame, pd.DataFrame(columns), check_exact=True)


@pytest.mark.parametrize(
    "name", ["=1+1", "@SUM(A1)", "+SUM(A1)", "-2+A1|B1", " =A1", "\t=A1", "-A1"]
)
def test_a_formula_in_a_name_becomes_text(written, name):
    for cell in csv_cells(written({name: [name]}, "csv")):
        assert cell.lstrip("\t").startswith("'")
        assert cell.replace("'", "") == name


def test_a_formula_cannot_begin_where_another_separator_would_split(written):
    cells = csv_cells(written({"name": ["a;=A1", "b;-2+A1", "c; -3"]}, "csv"), delimiter=";")
    assert cells == ["name", "a", "'=A1", "b", "'-2+A1", "c", " -3"]


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0'"), min_size=1))
def test_any_name_stays_one_csv_cell(written, name):
    *_, cell, last = csv_cells(written({"name": [name], "n": [1]}, "csv"))
    assert (cell.replace("'", ""), last) == (name, "1")
    assert not cell.lstrip().startswith(("=", "@"))


def test_markdown_renders_names_as_they_are(written):
    text = written({"n_bound": NAMES + SCHEDULES}, "md").read_text()
    parsed = Parsed(MarkdownIt().enable("table").render(text))
    assert parsed.cells == ["n_bound", *NAMES, *SCHEDULES]
    assert parsed.tags == {"table", "thead", "tbody", "tr", "th", "td"}


def test_latex_has_no_command_from_a_name(written):
    columns = {"λ_1": [r"\input{x}", "[2] 50% & #1 $", "n^-0.5"], "x": [-1.23456, np.nan, 4153.88]}
    assert written(columns, "tex").read_text().splitlines()[1:-2] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"$\lambda$\_1 & x \\",
        r"\midrule",
        r"$\backslash$input\{x\} & $-$1.235 \\",
        r"{[}2] 50\% \& \#1 \$ &  \\",
        r"n\^{}-0.5 & 4154 \\",
    ]


def draw(stem):
    with paper_style():
        figure = Figure(figsize=(2, 1.5))
        figure.subplots().set(title=plain_text(r"λ from $\nonsense$"), xticks=[], yticks=[])
    return save_figure(figure, stem)


def test_figures_are_the_same_bytes_whatever_the_users_style_and_the_date(tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    draw(tmp_path / "a.1")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1000000")
    with matplotlib.rc_context({"font.size": 30, "savefig.transparent": True}):
        draw(tmp_path / "b.1")
        assert matplotlib.rcParams["font.size"] == 30
    for suffix in ("png", "pdf"):
        assert (tmp_path / f"a.1.{suffix}").read_bytes() == (
            tmp_path / f"b.1.{suffix}"
        ).read_bytes()
    assert b"/Type3" not in (tmp_path / "a.1.pdf").read_bytes()


def test_a_page_holds_its_pictures_and_shows_names_as_text(tmp_path):
    name, png = '"><script>x</script>', draw(tmp_path / "figure")
    page = Page(name).heading(name).text(name).notice(name).figure(png, name)
    path = page.table(pd.DataFrame({name: NAMES})).write(tmp_path / "report.html")
    parsed = Parsed(path.read_text())
    assert parsed.cells == [name, *NAMES]
    assert not parsed.tags & {"script", "link", "a"}
    (source,) = (value for key, value in parsed.attributes if key in ("src", "href"))
    assert base64.b64decode(source.removeprefix("data:image/png;base64,")) == png.read_bytes()


@pytest.mark.parametrize("terminal", [False, True])
def test_a_wide_table_is_printed_with_every_cell_whole(capsys, monkeypatch, terminal):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    numbers = {f"column_{i}": [1234567 + i] for i in range(12)}
    print_table(pd.DataFrame({"name": ["[red]a\x07"], **numbers}), "[bold]title")
    output = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    wanted = {"[red]a", "[bold]title", *numbers, *(str(cell) for (cell,) in numbers.values())}
    assert wanted <= set(output.split())
    assert "\x07" not in output
    assert (max(map(len, output.splitlines())) <= 60) == terminal
