"""Each number that the manual publishes, and the cell in studies/results that it comes from.

To publish a number, add one entry to its page's function. Those of the two longest pages are in
published_performance.py, and in the three files that published_results.py joins.

    row("MNIST", {"Test loss": mnist.test_nats})       a table's cell, by its row and column
    phrase("gains {} nats", before.test_nats - after.test_nats)      a number in a sentence

`find(file, column=value)` gives a CSV's row, and `bench(benchmark, figure)` a benchmark's numbers.
Wrap a bound in `Up`. A number that is no result goes under `given`, and a measurement that no
table holds under `no_cell`. Settings such as "β = 0.1" and anything in backticks need no entry.
When only a table's figures change, nothing changes here: the test names what to correct.
"""

from functools import cache

from published_performance import performance
from published_records import OTHER_RECORDS, headline, in_unit, other_record, record
from published_results import results
from published_tables import bench, find, select, table
from published_ties import Page, Roughly, phrase, row


def other_headline(label, part, loss):
    columns = in_unit(other_record(part, loss), OTHER_RECORDS[part, loss])
    return row(label, {heading: columns[heading] for heading in ("Certificate", "Test loss")})


@cache
def readme():
    mnist, omniglot = record("mnist"), record("omniglot")
    nuts, fits = "mcmc against PyMC NUTS", find("differential/counts.csv", method="all fits")
    others = {
        "Binarised MNIST, negative": ("mnist-nll", "nll"),
        "Omniglot, rebuilt, negative": ("omniglot-nll", "nll"),
        "bits per dimension": ("fashion", "nll"),
        "squared error": ("fashion", "squared-error"),
    }
    ties = [
        row("MNIST", headline(mnist)),
        row("Omniglot", headline(omniglot)),
        *(other_headline(label, *key) for label, key in others.items()),
        phrase("{} and {} steps", mnist.steps, omniglot.steps),
        phrase("{} ms", bench(nuts, "our time for a fit")[0]),
        phrase("{} times faster", Roughly(bench(nuts, "speed-up (target 50x)")[0])),
        phrase("{}% of the fits", 100 * fits.right / fits.cases),
        phrase("and {} of {} are wrong", fits["wrong and converged"], fits.cases),
    ]
    return Page(ties, tables_only=True)


@cache
def methods():
    fits = find("differential/counts.csv", method="all fits")
    columns = {
        "Right": "right",
        "Flagged": "flagged",
        "Refused": "refused",
        "reference": "no reference",
        "Wrong": "wrong and converged",
        "All": "cases",
    }
    ties = [row(label, {"Fits": fits[column]}) for label, column in columns.items()]
    langevin = find("differential/counts.csv", method="langevin")
    ties.append(phrase("in {} of its {} fits", langevin.flagged, langevin.cases))
    wrong = select("differential/not-right.csv", outcome="wrong and converged").case.unique()
    shown = ["tail of 8% got 2–3%", "8 nats short", "0.07 too low", "0.6 too high"]  # by --show
    given = [*map(str, wrong), "0-1 loss", "shape 0.001"]
    return Page(ties, given, shown, tables_only=True, section="How often a fit is right")


@cache
def certificates():
    def audit(bounds, value, loss=""):
        rows = table("vae_audit/audit.csv").query("bound in @bounds")
        by_delta = rows[rows.loss.str.startswith(loss)].groupby("delta")
        return {f"δ = {delta}": value(each).max() for delta, each in by_delta}

    def failures(*bounds, loss=""):
        return audit(bounds, lambda rows: rows.failures, loss)

    ties = [
        phrase("Failures in {} repeats", table("vae_audit/audit.csv").repeats.min()),
        row("Allowed", audit(["product"], lambda rows: rows.delta * rows.repeats)),
        *(
            row(f"`product` on `{loss}`", failures("product", loss=loss))
            for loss in ("clamped", "reconstruction", "nll", "squared-error")
        ),
        row("`betting`", failures("betting")),
        row("`kl`, `renyi`, `averaged`", failures("kl", "renyi", "averaged")),
        row("Control", failures("control: bound-set loss")),
        phrase("which is {} for 784 pixels", record("mnist").loss_range),
    ]
    near_copies = [  # scripts/vae_near_copies.py only prints them
        "| MNIST | 0 of 60 | 60 of 60 | 54 of 60 |",
        "| `omniglot-rebuilt` | 0 of 60 | 60 of 60 | 58 of 60 |",
        "| Fashion-MNIST | 0 of 60 | 56 of 60 | 26 of 60 |",
        "| `strokes` | 0 of 12 | 12 of 12 | 12 of 12 |",
    ]
    return Page(ties, no_cell=near_copies, tables_only=True)


PAGES = {
    "README.md": readme,
    "docs/methods.md": methods,
    "docs/certificates.md": certificates,
    "docs/results.md": results,
    "docs/performance.md": performance,
}
