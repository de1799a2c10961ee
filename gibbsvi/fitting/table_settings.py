"""The settings of `fit_table` and of `gibbsvi fit`. This file is light, for the sake of --help."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class TableSettings:
    """The settings are those of `table_problem` and `fit`, and a few more.

    Args:
        loss: zero-one or clipped-hinge for two classes; welsch for regression.
        lam: A number, a schedule such as n^-0.25, or a rule: gpc, safebayes or information.
        method: One of those that `gibbsvi list` shows.
        seed: Decides the split and the draws.
        delta: The probability that the certificate is allowed to fail.
        test_fraction: The share of rows to keep aside and measure the risk on.
        h: The Welsch loss's scale, in standard deviations of the target.
        prior_sd: The prior's standard deviation, for standardised features.
        target: The column to predict, by name or by position from 0. Default: the last.
        features: The columns to predict it from. Default: all others.
        header: Whether the file has a header, where that is ambiguous.
        decimal: The decimal mark, where that is ambiguous.
        repeats: drop or keep: what to do with copies of rows that chance does not explain.
    """

    loss: str = "zero-one"
    lam: str | float = 1.0
    method: str = "smc"
    seed: int = 0
    _: KW_ONLY
    delta: float = 0.05
    test_fraction: float = 0.0
    h: float = 1.0
    prior_sd: float = 1.0
    target: str | int | None = None
    features: list[str | int] | None = None
    header: bool | None = None
    decimal: str | None = None
    repeats: str = "drop"
