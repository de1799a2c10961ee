"""docs/results.md: the ties of its three parts, and the numbers that need none."""

from functools import cache

import published_paper
import published_records
import published_theory
from published_ties import Page


@cache
def results():
    return Page(
        [*published_records.ties(), *published_paper.ties(), *published_theory.ties()],
        given=[
            *("Zen 3", "2.6 GHz", "the paper's 500,000", "dropout 0.3", "within 1% of the largest"),
            *("2 × (training loss)", "95% intervals", "correlated at 0.5", "α/((1 − α)n)"),
            *("exponent is 1/4", "against 2/3", "1/(κλn), of exponent 5/6", "p − 1"),
            *("by over 5%", "within 5% of the best", "from 100 starts", "λ = n^−1/2"),
            *("posterior's to 4%", "0.03, 0.1 and 3;"),
            *("Zen 4", "2.1 GHz", "slope −1", "At most 88", "At most 32", "at most 112"),
            *("Within 2 nats", "Within 0.05", "Within 10%", "of its 600,000", "over 1 nat"),
        ],
        no_cell=[
            *("30 and 15 minutes", "(6 minutes)", "(15 minutes)", "(16 minutes)"),
            *("about 90 minutes", "38 minutes", "110 minutes", "75 minutes", "about 80 minutes"),
            *("about 3 minutes", "about 2 minutes", "about 10 minutes", "about 100 minutes"),
            *("| 39 min |", "| 25 min |", "| 3 min |", "| 4 min |", "(4 minutes)"),
            *("certified 88.14", "K = 16, and 34.11", "gave 31.37"),
        ],
    )
