"""Measure both error rates of the search for near copies between `seen` and the other images.

Each trial draws two sets from a real data set, and gives each a form: grey, thresholded or
binarised at random. In an honest trial the sets share no image. In the others, all or a tenth of
the smaller set are images of the larger one, in another form or orientation.

    python scripts/vae_near_copies.py
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from cyclopts import App

from gibbsvi.report import print_table
from gibbsvi.runs import run_cli
from vae_certificates.data import binarise, load_dataset
from vae_certificates.data.dataset import Pixels
from vae_certificates.data.near_copies import have_near_copies
from vae_certificates.data.split import distinct, fingerprints

SIZES = ((100, 400), (1000, 1000), (500, 5000))
FORMS = [
    ("grey", "grey"),
    ("threshold", "threshold"),
    ("threshold", "random"),
    ("random", "threshold"),
    ("random", "random"),
]
SHARES = {"honest": 0.0, "all copies": 1.0, "a tenth copies": 0.1}
SHAPE = (28, 28)

app = App(help=__doc__)


def in_form(images: Pixels, form: str, rng: np.random.Generator) -> Pixels:
    if form == "threshold":
        images = (images > 0.5).astype(np.float32)
    elif form == "random":
        images = binarise(images, int(rng.integers(2**32)))
    return images[distinct(fingerprints(images))]


def turned(images: Pixels, rng: np.random.Generator) -> Pixels:
    """All transposed, flipped or inverted."""
    planes = images.reshape(-1, *SHAPE)
    choices = planes.transpose(0, 2, 1), planes[:, :, ::-1], planes[:, ::-1], 1 - planes
    return choices[rng.integers(len(choices))].reshape(images.shape)


def trials(name: str, data_dir: Path | None, repeats: int) -> Iterator[dict[str, object]]:
    dataset, rng = load_dataset(name, data_dir), np.random.default_rng(0)
    assert dataset.test is not None
    forms = FORMS[:1] if dataset.binary else FORMS
    for (few, many), (first, second), _ in itertools.product(SIZES, forms, range(repeats)):
        pool = dataset.train[rng.permutation(len(dataset.train))[:many]]
        others = dataset.test[rng.permutation(len(dataset.test))[:few]]
        large = in_form(pool, second, rng)
        for kind, share in SHARES.items():
            copies = pool[: round(share * few)]
            if first == second != "random" and share:
                copies = turned(copies, rng)
            small = in_form(np.concatenate([copies, others[len(copies) :]]), first, rng)
            yield {"data": name, "trial": kind, "refused": have_near_copies(small, large, SHAPE)}


@app.default
def main(*datasets: str, data_dir: Path | None = None, repeats: int = 4) -> None:
    """Count the trials in which near copies are found."""
    names = datasets or ("mnist", "omniglot-rebuilt", "fashion-mnist", "strokes")
    table = pd.DataFrame(row for name in names for row in trials(name, data_dir, repeats))
    counts = table.groupby(["data", "trial"])["refused"].agg(lambda r: f"{r.sum()} of {len(r)}")
    print_table(counts.unstack()[list(SHARES)].reset_index(), "Trials that were refused")


if __name__ == "__main__":
    sys.exit(run_cli(app))
