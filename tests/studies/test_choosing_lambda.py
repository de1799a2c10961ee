"""What the published study of a chosen lam must show."""

from pathlib import Path

import numpy as np
import pandas as pd

RESULTS = Path(__file__).parents[2] / "studies" / "results"
SUMMARY = pd.read_csv(RESULTS / "choosing-lambda" / "summary.csv", dtype={"lam": str})


def test_gpcs_intervals_cover_where_those_of_lam_1_do_not():
    covered = SUMMARY.query("metric == 'coverage'")
    gpc, plain = covered.query("lam == 'gpc'"), covered.query("lam == '1'")
    assert gpc[["n", "replicates"]].to_numpy().tolist() == [[100, 400], [400, 400]]
    assert gpc["mean"].between(0.92, 0.98).all()
    assert (plain["mean"] < 0.85).all()


def test_bayess_risk_rises_and_safebayess_does_not():
    def largest_rise(lam):
        """In standard errors, from any n to a larger one."""
        rows = SUMMARY.query("part == 'inliers' and lam == @lam")
        mean, se = rows["mean"].to_numpy(), rows["se"].to_numpy()
        later, earlier = np.tril_indices(len(rows), -1)
        return ((mean[later] - mean[earlier]) / np.hypot(se[later], se[earlier])).max()

    assert SUMMARY.query("part == 'inliers'")["n"].unique().tolist() == [2, 4, 8, 16, 32, 64]
    assert largest_rise("1") > 3 > largest_rise("safebayes")  # the rule of every statement
