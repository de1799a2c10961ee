"""The numbers of docs/results.md on the theory and its open questions."""

import math

from published_tables import RESULTS, find, select, table
from published_ties import Up, phrase, row


def the_theory():
    runs = {file.parent.name: find(file) for file in RESULTS.glob("*/run.csv")}
    runs = {name: runs[name] for name in table("theory.csv").study.unique()[:8]}
    for name in runs:
        yield row(f"`{name}`", {"Seconds": runs[name].task_seconds})
    others = sum(run.unconverged for name, run in runs.items() if name != "divergences")
    unconverged = runs["divergences"].unconverged, others
    yield phrase("{} unconverged fits; the other studies have {}", *unconverged)
    sizes = table("gibbs-rates/summary.csv").query("lam == 'n^-0.75'")
    short = sizes[sizes.part == "massart"]
    yield phrase("λn is at most {}", Up((short.lam_value * short.n).max()))
    yield phrase("n up to {} million", sizes.n.max() / 1e6)
    exponent = find("theory.csv", case="tsybakov exact, λ = n^(-1/6)")
    yield phrase("exponent is {}, against", exponent.measured)
    d = find("theory.csv", case="classifier, p = 3")
    error = (d.high - d.measured) / 1.96
    yield phrase("d is {} standard errors", (d.measured - float(d.predicted)) / error)


def the_localisation():
    parts = {"κ = 1": "massart", "κ = 2": "tsybakov", "Welsch regression": "regression"}
    for label, part in parts.items():
        columns = {"The risk's exponent": find("localisation/rates.csv", part=part).exponent}
        for name in ("oracle", "Bernstein", "localised"):
            own = find("localisation/verdicts.csv", part=part, bound_name=name)
            columns[name.capitalize()] = own.bound_exponent, own.bound_ratio
        yield row({"Problem": label}, columns)


CHOSEN = {"1": "λ = 1", "gpc": "`gpc`", "information": "`information`"}
BUDGETS = {
    "one-row": ("one", "constant", "log n"),
    "root-batch": ("√n", "constant", "log n"),
    "all-rows": ("all", "constant", "log n"),
    "root-batch-small-steps": ("√n", "∝ 1/√n", "√n log n"),
    "one-row-tiny-steps": ("one", "∝ 1/n", "n log n"),
    "too-few-steps": ("all", "∝ 1/n", "log n"),
}


def the_chosen_lambda():
    def cell(lam, n, metric):
        return find("choosing-lambda/summary.csv", lam=lam, n=n, metric=metric)

    for lam, label in CHOSEN.items():
        for n in (100, 400):
            columns = {
                "Median λ": cell(lam, n, "coverage").lam_value,
                "Coverage of 95% intervals": 100 * cell(lam, n, "coverage")["mean"],
                "Joint coverage": 100 * cell(lam, n, "joint_coverage")["mean"],
                "Mean length": cell(lam, n, "interval_length")["mean"],
            }
            yield row({"Rule": label, "n": str(n)}, columns)
    yield phrase("to {} data sets at each n", cell("gpc", 400, "coverage").replicates)
    yield phrase("The calibrated λ is {}.", (2 * math.pi) ** -0.5)
    bayes = (cell("1", n, "excess_risk")["mean"] for n in (2, 16))
    yield phrase("from {} at n = 2 to {} at n = 16", *bayes)
    safe = (cell("safebayes", n, "excess_risk")["mean"] for n in (2, 4, 16))
    yield phrase("from {} to {} at n = 4, which is within its error, and falls to {} at", *safe)
    short = find("theory.csv", study="choosing-lambda", verdict="disagrees")
    yield phrase("are {}% too short", 100 * (1 - short.measured / float(short.predicted)))


def the_gradient_steps():
    for part, (batch, size, steps) in BUDGETS.items():
        found = select("gradient-steps/rates.csv", part=part, method="langevin").set_index("lam")
        columns = {"λ = 1": found.exponent["1"], "λ = n^−1/2": found.exponent["n^-0.5"]}
        yield row({"Batch B": batch, "Step size η": size, "Steps": steps}, columns)
    failures = select("gradient-steps/statements.csv", statement="One δ certifies every step")
    yield phrase("On {}% of the data sets", Up(5 * failures.measured.max()))  # in units of δ
    ends = (find("gradient-steps/statements.csv", case=f"Gaussian VI, step {k}") for k in (1, 256))
    yield phrase("from {}% of its certificate to {}%", *(100 * end.measured for end in ends))


def the_wide_models():
    linear = select("overparameterised/summary.csv", lam=1, gamma=2).set_index("method")["mean"]
    yield phrase("{} against the posterior's {} at", linear["vi-diagonal"], linear["exact"])
    fits = table("overparameterised/network.csv").set_index(["method", "width"])
    names = "importance sampling", "vi-stochastic", "langevin"
    exact, vi, langevin = (fits.loc[name] for name in names)
    yield phrase("on {} data sets.", vi.replicates[1])
    ends = exact["mean"][1], 1, exact["mean"][64], 64
    yield phrase("risk is {} at width {} and {} at width {}", *ends)
    yield phrase("stays at {}.", Up(exact.bound.max()))
    yield phrase("rises from {} to {}. Its", vi["mean"][1], vi["mean"][64])
    vacuous = vi.index[vi.bound >= vi.prior.mean()][0]
    yield phrase("excess risk, {}, by width {}.", vi.prior.mean(), vacuous)
    yield phrase("since {} of the {} fits", vi.failed.sum(), vi.replicates.sum())
    counts = langevin.replicates.sum(), langevin.failed.sum()
    yield phrase("with {} at width {}. Of its {} fits, {} did", langevin["mean"][64], 64, *counts)


def the_optima():
    optima = select("each-minimiser/optima.csv", n=16384)
    yield phrase("each of {} data sets. At", optima.data_sets.max())
    for each in optima.itertuples():
        columns = {"Share of the starts": 100 * each.share, "Excess risk": each.excess_risk}
        columns |= {"Risk": each.risk, "Certificate": Up(each.certificate)}
        yield row(each.optimum.capitalize(), columns)
    yield phrase(
        "factors of {} and {}:",
        *select("theory.csv", study="each-minimiser", verdict="violated").measured,
    )


def ties():
    parts = (
        the_theory,
        the_localisation,
        the_chosen_lambda,
        the_gradient_steps,
        the_wide_models,
        the_optima,
    )
    return [tie for part in parts for tie in part()]
