"""A table's cells as text, and that text made inert in each format. Names never become code."""

import math
import numbers
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

_NUMBER = re.compile(r"[-+\u2212<>\u2264\u2265]? ?([\d,]*\.?\d+([eE][-+]?\d+)?%?|inf)( [(\[±].*)?")
# Arithmetic in n, such as the schedule "-log(1/n)/n". As a formula it could do nothing.
_ARITHMETIC = re.compile(r"[-+](?:[-+*/^()\[\].,%± \d]|\b(?:n|log|ln|sqrt|exp|inf)\b|(?<=\d)[eE])*")
_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_LATEX_MATHS = {
    **dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)),
    **{"≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∞": "infty", "→": "to", "‖": "|"},
    **{"±": "pm", "×": "times", "·": "cdot", "√": "surd", "ℓ": "ell", "†": "dagger"},
    **{"‡": "ddagger", "|": "vert", "\\": "backslash", "~": "sim"},
}
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"$\\{name}$" for sign, name in _LATEX_MATHS.items()},
        **{sign: f"{{{sign}}}" for sign in "[*"},  # after \\ or a rule they would be arguments
        **{"^": r"\^{}", "<": "$<$", ">": "$>$", "\u2212": "$-$"},
        **{sign: f"$^{plain}$" for sign, plain in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-", strict=True)},
        **{sign: f"$_{plain}$" for sign, plain in zip("₀₁₂₃₄₅₆₇₈₉ₙ", "0123456789n", strict=True)},
    }
)


@dataclass(frozen=True)
class Cells:
    """A table as people read it. `numeric` says which columns align to the right."""

    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]

    @classmethod
    def of(cls, frame: "DataFrame") -> "Cells":
        """Floats get four significant digits. Text stays as it is, so round a bound beforehand."""
        rows = [[_readable(value) for value in row] for row in rows_of(frame)]
        columns = [[row[i] for row in rows if row[i]] for i in range(len(frame.columns))]
        numeric = [bool(cells) and all(map(_NUMBER.fullmatch, cells)) for cells in columns]
        return cls([_readable(name) for name in frame.columns], rows, numeric)


def rows_of(frame: "DataFrame") -> list[list[Any]]:
    """The frame's rows without its index, with None wherever a value is missing."""
    rows = zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True)
    return [
        [None if absent else value for value, absent in zip(row, missing, strict=True)]
        for row, missing in rows
    ]


def _readable(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        number = float(value)
        return (
            f"{number:.0f}"
            if math.isfinite(number) and 1e3 <= abs(number) < 1e9
            else f"{number:.4g}"
        )
    return one_line(str(value))


def one_line(text: str) -> str:
    """With a space for each run of control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def for_csv(value: Any) -> str:
    """Numbers in full. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str) and isinstance(value, numbers.Real):
        return str(value) if isinstance(value, numbers.Integral) else repr(float(value))
    text = "" if value is None else str(value)
    # Where ; or a tab is the separator, a spreadsheet starts a new cell in mid-text.
    return "".join(map(_inert, re.split(r"(?<=[;\t\r\n])", text)))


def _inert(text: str) -> str:
    start = re.sub(r'^[\s"]+', "", text)
    risky = start.startswith(("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20"))
    return f"'{text}" if risky and not _ARITHMETIC.fullmatch(start.rstrip(";")) else text


def for_markdown(text: str) -> str:
    """Escape what Markdown would read as markup, a link or HTML; leave names like n_bound alone."""
    return re.sub(r"[\\`*|<$~&]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def for_latex(text: str) -> str:
    """Escape LaTeX's special characters, and spell Greek letters so that pdflatex can set them."""
    return re.sub(r"(?<![\w}$^-])-(?=\d)", "$-$", text.translate(_LATEX))
