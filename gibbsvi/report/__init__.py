"""The look of results: figures for a paper, tables in three formats, and one HTML page."""

from gibbsvi.report.figures import COLOURS, MARKERS, paper_style, plain_text, save_figure
from gibbsvi.report.page import Page
from gibbsvi.report.panels import Panel, write_panels
from gibbsvi.report.tables import print_table, write_table

__all__ = [
    "COLOURS",
    "MARKERS",
    "Page",
    "Panel",
    "paper_style",
    "plain_text",
    "print_table",
    "save_figure",
    "write_panels",
    "write_table",
]
