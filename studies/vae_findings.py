"""The findings of "On PAC-Bayesian reconstruction guarantees for VAEs", each with a fixed rule.

The paper states them in words, so the thresholds below are ours. They were set before any run at
a budget that can test them. As in the paper, test losses and gaps are those of the unperturbed
networks, certificates are by the `kl` bound, and "McAllester" is Theorem 3.1 ("two-roots").
"""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from gibbsvi.bounds import format_up

COMPARABLE = 1.05  # a loss at most this many times another "matches" it
USUALLY = 0.8  # a comparison holds if it holds in this share of the matched pairs
VACUOUS = 0.99  # a certificate above this share of the loss's range says nothing
FEWEST_STEPS = 20_000  # below this, nothing is judged
PAPER_STEPS = 500_000  # a claim about over-fitting needs the paper's length of training
PAPER_SIGMA = 0.01
_MATCH = ["prior", "beta", "dropout", "posterior_dropout", "objective", "attenuation"]

Outcome = tuple[bool, str]


@dataclass(frozen=True)
class Finding:
    statement: str
    rule: str
    judge: Callable[[pd.DataFrame], Outcome]
    needs_steps: int = FEWEST_STEPS


def _at_paper_sigma(models: pd.DataFrame) -> pd.DataFrame:
    return models[~models["baseline"] & (models["sigma"] == PAPER_SIGMA)]


def _learnt(models: pd.DataFrame) -> pd.DataFrame:
    return _at_paper_sigma(models).query("prior == 'beta-vae'")


def _pairs(models: pd.DataFrame, setting: str, a: object, b: object) -> pd.DataFrame:
    """Models that differ only in `setting`, side by side: columns test_a, test_b and so on."""
    keys = [name for name in _MATCH if name != setting]
    left, right = (models[models[setting] == value] for value in (a, b))
    return left.merge(right, on=keys, suffixes=("_a", "_b"))


def _usually(holds: pd.Series) -> bool:
    return bool(holds.mean() >= USUALLY)


def _count(holds: pd.Series) -> str:
    return f"{holds.sum()} of {len(holds)}"


def _vacuity(models: pd.DataFrame) -> Outcome:
    baselines = models.query("objective == 'beta-vae'")["vacuous"]
    ours = _learnt(models).query("attenuation == 1")
    return baselines.all() and not ours["vacuous"].any(), (
        f"vacuous: {_count(baselines)} β-VAEs, {_count(ours['vacuous'])} PAC-Bayes models "
        f"(the highest is {format_up(ours['certificate_nats'].max())})"
    )


def _gaps(models: pd.DataFrame) -> Outcome:
    baselines = models.query("objective == 'beta-vae'")
    pairs = _learnt(models).merge(baselines, on="beta", suffixes=("_a", "_b"))
    smaller = pairs["gap_a"] < pairs["gap_b"]
    return _usually(smaller), (
        f"smaller in {_count(smaller)}; mean gap {pairs['gap_a'].mean():.2f} against "
        f"{pairs['gap_b'].mean():.2f}"
    )


def _matches(models: pd.DataFrame) -> Outcome:
    ours = _learnt(models).query("attenuation == 1")["test"].min()
    theirs = models.query("objective == 'beta-vae'")["test"].min()
    return ours <= COMPARABLE * theirs, f"{ours:.2f} against {theirs:.2f}"


def _attenuation(models: pd.DataFrame) -> Outcome:
    pairs = _pairs(_at_paper_sigma(models), "attenuation", 1e-4, 1)
    better, vacuous = pairs["test_a"] < pairs["test_b"], pairs["vacuous_a"]
    numbers = f"lower loss in {_count(better)}; vacuous in {_count(vacuous)}"
    return _usually(better) and _usually(vacuous), numbers


def _quadratic(models: pd.DataFrame) -> Outcome:
    pairs = _pairs(_learnt(models).query("attenuation < 1"), "objective", "quadratic", "two-roots")
    better, wider = pairs["test_a"] < pairs["test_b"], pairs["gap_a"] > pairs["gap_b"]
    numbers = f"lower loss in {_count(better)}; larger gap in {_count(wider)}"
    return _usually(better) and _usually(wider), numbers


def _data_free(models: pd.DataFrame) -> Outcome:
    best = _at_paper_sigma(models).groupby("prior")["test"].min()
    numbers = f"zero {best['zero']:.2f}, random {best['random']:.2f}, learnt {best['beta-vae']:.2f}"
    return max(best["zero"], best["random"]) <= COMPARABLE * best["beta-vae"], numbers


def _large_beta(models: pd.DataFrame) -> Outcome:
    pairs = _pairs(_learnt(models), "beta", models["beta"].max(), 0.1)
    under = (pairs["test_a"] > pairs["test_b"]) & (pairs["gap_a"] < pairs["gap_b"])
    return _usually(under), f"both in {_count(under)}"


def _dropout(models: pd.DataFrame) -> Outcome:
    pairs = _pairs(_learnt(models), "dropout", 0, models["dropout"].max())
    gains = (pairs["test_a"] - pairs["test_b"]).groupby(pairs["beta"]).mean()
    small, large = gains.iloc[0], gains.iloc[-1]
    return small > max(large, 0), f"gain {small:.2f} at the smallest β, {large:.2f} at the largest"


def _sigma(models: pd.DataFrame) -> Outcome:
    swept = models[~models["baseline"] & (models["sigma"] != PAPER_SIGMA)]
    sweep = models.merge(swept[_MATCH].drop_duplicates(), on=_MATCH)
    table = sweep.pivot_table("certificate_nats", "sigma_encoder", "sigma_decoder")
    wins = pd.concat([table.idxmin(axis=0), table.idxmin(axis=1)]) == PAPER_SIGMA
    return wins.mean() > 0.5, f"lowest in {_count(wins)}"


FINDINGS = [
    Finding(
        "β-VAE bounds are vacuous and PAC-Bayes ones are not",
        "every β-VAE's certificate is vacuous, and none with a learnt prior and no attenuation is",
        _vacuity,
    ),
    Finding(
        "PAC-Bayes models have smaller generalisation gaps",
        "usually smaller than the β-VAE's at the same β",
        _gaps,
        PAPER_STEPS,
    ),
    Finding(
        "PAC-Bayes models match the best β-VAE's test loss",
        "the best with a learnt prior and no attenuation is within 5%",
        _matches,
    ),
    Finding(
        "Attenuation improves reconstruction and makes certificates vacuous",
        "usually a lower test loss, and usually vacuous",
        _attenuation,
    ),
    Finding(
        "With attenuation, quadratic reconstructs better and generalises worse than McAllester",
        "with learnt priors, usually a lower test loss and usually a larger gap",
        _quadratic,
    ),
    Finding(
        "Zero and random priors are competitive",
        "the best of each is within 5% of the best with a learnt prior",
        _data_free,
    ),
    Finding(
        "Large β under-fits",
        "the largest β usually has a higher test loss and a smaller gap than β = 0.1",
        _large_beta,
    ),
    Finding(
        "Dropout matters most at small β",
        "it lowers the mean test loss at the smallest β, and by more than at the largest",
        _dropout,
    ),
    Finding(
        "σ = 0.01 is usually best",
        "it gives the lowest certificate in most rows and columns of the sweep",
        _sigma,
    ),
]


def judge(table: pd.DataFrame) -> pd.DataFrame:
    """A verdict on each finding, from the bounds.csv of the paper's grid on one data set.

    Models trained for longer than the rest judge only the findings that need their length.
    """
    models = table.query("row == 'model' and bound == 'kl'").assign(
        test=lambda t: t["unperturbed_test_nats"],
        gap=lambda t: t["unperturbed_test_nats"] - t["unperturbed_train_nats"],
        vacuous=lambda t: t["certificate_nats"] > VACUOUS * t["loss_range"],
    )
    lengths = sorted(models["steps"].unique())
    rows = []
    for finding in FINDINGS:
        long_run = finding.needs_steps == PAPER_STEPS
        steps = lengths[-1] if long_run else lengths[0]
        chosen = models[models["steps"] == steps]
        if missing := int((chosen["status"] != "done").sum()):
            verdict, numbers = "not testable", f"{missing} of {len(chosen)} models have no result"
        else:
            holds, numbers = finding.judge(chosen)
            verdict = "reproduced" if holds else "not reproduced"
            if steps < finding.needs_steps:
                verdict = "not testable at this budget"
        rows.append([finding.statement, verdict, numbers, f"{steps:,}", finding.rule])
    return pd.DataFrame(rows, columns=["finding", "verdict", "numbers", "steps", "rule"])
