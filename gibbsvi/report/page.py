"""One HTML page that holds its own pictures and style, and needs no script and no network."""

import base64
import os
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gibbsvi.report.cells import Cells
from gibbsvi.runs import atomic_write

if TYPE_CHECKING:
    from pandas import DataFrame

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f23; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1.25rem; }
h1 { font-size: 1.7rem; line-height: 1.25; }
h2 { font-size: 1.25rem; margin-top: 2.25rem; border-bottom: 1px solid #d0d7de; }
h1, p, figcaption { max-width: 50rem; overflow-wrap: anywhere; }
p { white-space: pre-line; }
.notice { background: #fff6e0; border-left: 4px solid #e69f00; padding: .6rem .9rem; }
.table { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-size: .875rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top; }
th { border-bottom: 2px solid #1b1f23; vertical-align: bottom; }
tbody tr:nth-child(even) { background: #f4f6f8; }
.number { text-align: right; }
td.number, td.short { white-space: nowrap; }
td.long { min-width: 16rem; }
figure { margin: 1.25rem 0; }
img { max-width: 100%; height: auto; }
figcaption { color: #57606a; font-size: .9rem; }
"""
_SHORT_CELL = 32  # characters; longer cells may wrap
_SCREEN_SCALE = 0.62  # figures are saved at 200 dots to the inch


class Page:
    """A report, built from top to bottom. All that it is given is shown as text, never as HTML."""

    def __init__(self, title: str) -> None:
        self._title = escape(title)
        self._blocks: list[str] = []

    def heading(self, text: str) -> Self:
        """Start a section."""
        return self._add(f"<h2>{escape(text)}</h2>")

    def text(self, text: str) -> Self:
        """Add a paragraph."""
        return self._add(f"<p>{escape(text)}</p>")

    def notice(self, text: str) -> Self:
        """Add something that the reader must not miss."""
        return self._add(f'<p class="notice" role="note">{escape(text)}</p>')

    def table(self, frame: "DataFrame") -> Self:
        """Add a table, without its index."""
        cells = Cells.of(frame)
        head = _row("th", cells.header, cells.numeric)
        body = "\n".join(_row("td", row, cells.numeric) for row in cells.rows)
        table = f"<table><thead>{head}</thead><tbody>\n{body}\n</tbody></table>"
        return self._add(f'<div class="table">{table}</div>')

    def figure(self, png_path: str | os.PathLike[str], caption: str = "") -> Self:
        """Add a picture, which is copied into the page."""
        png = Path(png_path).read_bytes()
        width = round(_SCREEN_SCALE * int.from_bytes(png[16:20]))  # where a PNG states its width
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        image = f'<img alt="{escape(caption)}" width="{width}" src="{source}">'
        return self._add(f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>")

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Write the page, and return its path."""
        lines = [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{self._title}</title><style>{_STYLE}</style></head><body>",
            f"<h1>{self._title}</h1>",
            *self._blocks,
            "</body></html>\n",
        ]
        atomic_write(path, "\n".join(lines).encode(errors="backslashreplace"))
        return Path(path)

    def _add(self, block: str) -> Self:
        self._blocks.append(block)
        return self


def _row(tag: str, cells: list[str], numeric: list[bool]) -> str:
    parts = []
    for cell, is_number in zip(cells, numeric, strict=True):
        kind = "number" if is_number else "short" if len(cell) <= _SHORT_CELL else "long"
        parts.append(f'<{tag} class="{kind}">{escape(cell)}</{tag}>')
    return f"<tr>{''.join(parts)}</tr>"
