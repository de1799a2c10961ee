"""Holding a page's numbers to the values that they quote.

A tie names one place on a page, a table's row or a phrase, and the values that belong there.
`check` compares them, and then looks for numbers that no tie accounts for.
"""

import re
from dataclasses import dataclass, field

NUMBER = r"−?\d+(?:,\d{3})*(?:\.\d+)?"
_ANY_NUMBER = re.compile(rf"(?<![\w.]){NUMBER}")
_NOT_PROSE = re.compile(r"```.*?```|`[^`]*`|\]\([^)]*\)", re.DOTALL)  # code, and links' targets
_SETTING = re.compile(rf"\b(?:[βσδλκanp] [=≥]|Figure|Theorem)\s{NUMBER}(?:/\d+)?")


class Up(float):
    """A bound, whose last digit is rounded upward."""


class Roughly(float):
    """A value shown with zeros for its last digits, as 40 for 41.5."""


@dataclass
class Page:
    """A page's ties, and the phrases whose numbers need none."""

    ties: list
    given: list[str] = field(default_factory=list)  # settings, thresholds, hardware
    no_cell: list[str] = field(default_factory=list)  # measured, but in no committed table
    tables_only: bool = False  # look for untied numbers only in cells that start with one
    section: str = ""  # read only what stands under this heading


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    tied: list[tuple[int, int]] = field(default_factory=list)  # the numbers that were compared
    exempt: list[tuple[int, int]] = field(default_factory=list)  # text whose numbers need no tie


def phrase(template, *values):
    """A phrase that occurs once, with {} for each of the values. Line breaks do not matter."""
    pattern = re.compile(_pattern(template).replace(r"\{\}", f"({NUMBER})"))

    def tie(text, tables, outcome):
        found = list(pattern.finditer(text))
        if len(found) != 1:
            outcome.problems.append(f"{template!r} occurs {len(found)} times, not once")
            return
        spans = [found[0].span(group + 1) for group in range(pattern.groups)]
        _compare(text, spans, values, repr(template), outcome)

    return tie


def row(label, columns):
    """A table's row, and for each column's heading the value or values in that cell.

    `label` is part of the row's first cell, or a dict from headings to parts of their cells.
    A value that is a string must be the cell's whole text.
    """

    def tie(text, tables, outcome):
        found = []
        for cells in (cells for cells in tables if columns.keys() <= cells.keys()):
            parts = label if isinstance(label, dict) else {next(iter(cells)): label}
            starts = [text.find(part, *cells.get(name, (0, 0))) for name, part in parts.items()]
            if -1 not in starts:
                found.append(cells)
                spans = zip(starts, parts.values(), strict=True)
                outcome.exempt += [(start, start + len(part)) for start, part in spans]
        if len(found) != 1:
            outcome.problems.append(f"{len(found)} rows {label!r} have columns {list(columns)}")
            return
        for heading, values in columns.items():
            (start, end), place = found[0][heading], f"row {label!r}, column {heading!r}"
            if not isinstance(values, str):
                spans = [number.span() for number in _ANY_NUMBER.finditer(text, start, end)]
                values = values if isinstance(values, list | tuple) else [values]
                _compare(text, spans, values, place, outcome)
            elif text[start:end].strip() != values:
                outcome.problems.append(f"{place} shows {text[start:end]!r}, not {values!r}")

    return tie


def check(text, page):
    """Compare each tie with the text, and list the numbers that nothing accounts for."""
    if page.section:
        start = text.index(f"## {page.section}\n")
        text = " " * start + text[start:].partition("\n## ")[0]
    outcome, tables = Outcome(), list(_rows(text))
    for tie in page.ties:
        tie(text, tables, outcome)
    for words in [*page.given, *page.no_cell]:
        spans = [found.span() for found in re.finditer(_pattern(words), text)]
        outcome.exempt += spans
        if not spans:
            outcome.problems.append(f"{words!r} is no longer on the page")
    if not outcome.problems:  # a tie that has lost its place would report its numbers twice
        outcome.problems += _untied(text, tables, page.tables_only, outcome)
    return outcome


def _pattern(words):
    return r"\s+".join(map(re.escape, words.split()))


def _rows(text):
    """Each row of each table, as a dict from its columns' headings to its cells' spans."""
    for table in re.finditer(r"^(\|.*)\n\|[-:| ]+\n((?:\|.*\n?)+)", text, re.MULTILINE):
        headings = [heading.strip() for heading in table[1].split("|")[1:-1]]
        for line in re.compile(r".+").finditer(text, *table.span(2)):
            bars = [bar.start() for bar in re.compile(r"(?<!\\)\|").finditer(text, *line.span())]
            yield {h: (a + 1, b) for h, a, b in zip(headings, bars, bars[1:], strict=False)}


def _compare(text, spans, values, place, outcome):
    if len(spans) != len(values):
        outcome.problems.append(f"{place} has {len(spans)} numbers for {len(values)} values")
        return
    outcome.tied += spans
    for (start, end), value in zip(spans, values, strict=True):
        if not _shows(text[start:end], value):
            outcome.problems.append(f"{place} shows {text[start:end]}, but its cell gives {value}")


def _shows(text, value):
    """Whether `text` is `value`, rounded to the digits that it has."""
    unit = 10.0 ** -len(text.partition(".")[2])
    if isinstance(value, Roughly) and "." not in text:
        digits = text.replace(",", "")
        unit = 10.0 ** (len(digits) - len(digits.rstrip("0")))
    excess = (float(text.replace(",", "").replace("−", "-")) - value) / unit
    return -1e-9 <= excess < 1 if isinstance(value, Up) else abs(excess) <= 0.5 + 1e-9


def _untied(text, tables, tables_only, outcome):
    prose = _NOT_PROSE.sub(lambda found: " " * len(found[0]), text)
    places = [(0, len(text))]
    if tables_only:
        cells = (span for cells in tables for span in cells.values())
        places = [(start, end) for start, end in cells if re.match(r"[ *−]*\d", text[start:end])]
    settings = [found.span() for found in _SETTING.finditer(prose)]
    known = {at for span in [*outcome.tied, *outcome.exempt, *settings] for at in range(*span)}
    for place in places:
        for number in _ANY_NUMBER.finditer(prose, *place):
            if number.start() not in known:
                around = " ".join(text[max(0, number.start() - 30) : number.end() + 30].split())
                yield f"{number[0]} has no cell, in {around!r}: add it to published_numbers.py"
