"""The record's claim to its whole delta rests on trials that never meet a bound image."""

import runpy
from pathlib import Path

import numpy as np

from gibbsvi.runs import Execution
from vae_certificates.cell import build_cells
from vae_certificates.grid import read_grid
from vae_certificates.split import fingerprints

ROOT = Path(__file__).parents[2]


def test_the_trials_use_only_the_priors_images(data_dir, tmp_path):
    script = runpy.run_path(str(ROOT / "studies" / "vae_record.py"))["trials"].__globals__
    used = {}

    def watch(name, function):
        def watched(vae, images, *args, **kwargs):
            used[name] = images
            return function(vae, images[:100], *args, **kwargs)

        return watched

    script.update({name: watch(name, script[name]) for name in ("train", "score")})
    del script["TRIALS"][1:]
    script["trials"](script["Study"](data_dir, tmp_path, tmp_path, 1e-4, Execution()))

    (cell,) = build_cells(read_grid("record-mnist"), data_dir)
    prior = cell.images.dataset.train[cell.split.prior]
    assert (len(used["train"]), len(used["score"])) == (45_000, 5_000)
    both = np.concatenate([used["train"], used["score"]])
    assert sorted(fingerprints(both)) == sorted(fingerprints(prior))
