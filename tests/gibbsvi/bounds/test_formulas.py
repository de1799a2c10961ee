"""Each bound against its formula in high precision, published values and brute force."""

import math

import mpmath
import numpy as np
import pytest
from mpmath import mpf
from scipy import optimize, special

from gibbsvi import bounds


@pytest.fixture(autouse=True)
def _fifty_digits():
    with mpmath.workdps(50):
        yield


def inverse(q, c):
    low, high = mpf(q), mpf(1)
    for _ in range(120):
        p = (low + high) / 2
        inside = q * mpmath.log(q / p) + (1 - mpf(q)) * mpmath.log((1 - mpf(q)) / (1 - p)) <= c
        low, high = (p, high) if inside else (low, p)
    return low


@pytest.mark.parametrize("seed", range(6))
def test_each_bound_is_just_above_its_formula(seed):
    rng = np.random.default_rng(seed)
    n, kl, delta = int(rng.integers(20, 400)), rng.uniform(0, 9), rng.uniform(0.001, 0.2)
    losses, r, lam = rng.beta(1, 9, n), rng.uniform(-1, 9), rng.uniform(0.01, 2)
    q, log_delta, root_n = float(losses.mean()), -mpmath.log(delta), mpmath.sqrt(n)
    budget = (kl + mpmath.log(2 * root_n) + log_delta) / n
    mean_log = mpmath.fsum(mpmath.log(1 - mpf(loss)) for loss in losses) / n
    pairs = [
        (bounds.kl_bound(q, kl, n, delta), inverse(q, budget)),
        (bounds.mcallester(q, kl, n, delta), q + mpmath.sqrt(budget / 2)),
        (
            bounds.quadratic(q, kl, n, delta),
            (mpmath.sqrt(budget / 2) + mpmath.sqrt(q + budget / 2)) ** 2,
        ),
        (
            bounds.averaged(q, kl, n, delta),
            inverse(inverse(q, mpmath.log(2 / mpf(delta)) / n), budget + mpmath.log(2) / n),
        ),
        (bounds.catoni(q, kl, n, lam, 3), q + mpf(kl) / lam / n + mpf(lam) * 9 / 8),
        (bounds.catoni(q, kl, n, lam, delta=delta), q + (kl + log_delta) / lam / n + lam / 8),
        (bounds.kl_single_draw(q, r, n, delta), inverse(q, budget + (mpf(r) - kl) / n)),
        (
            bounds.renyi(q, kl, n, delta),
            inverse(q, (kl + mpmath.log(16 * root_n / mpf(delta) ** 3)) / n),
        ),
        (bounds.product(losses, r, delta), 1 - mpmath.exp(mean_log - (r + log_delta) / n)),
    ]
    for ours, exact in pairs:
        assert exact <= ours <= exact * (1 + 1e-12)


@pytest.mark.parametrize(
    ("kl_over_n", "risk", "published"),
    [(0.1383, 0.0951, 0.3155), (0.1856, 0.0742, 0.3275), (0.1039, 0.0157, 0.1453)],
)
def test_table_1_of_tighter_risk_certificates(kl_over_n, risk, published):
    ours = bounds.kl_bound(risk, kl_over_n * 60_000, 60_000, 0.025)
    assert ours == pytest.approx(published, abs=1e-4)


@pytest.mark.parametrize("shape", [(1, 30), (2, 2), (0.2, 0.2), (30, 1)])
def test_betting_agrees_with_a_search_over_a_grid_of_stakes(shape):
    n, r, delta = 60, 1.5, 0.05
    losses = np.random.default_rng(0).beta(*shape, n)
    budget = r + math.log(math.sqrt(math.pi) * math.gamma(n + 1) / (delta * math.gamma(n + 0.5)))

    def excess_wealth(risk):
        stakes = np.linspace(-1 / risk, 1 / (1 - risk), 8_001)[:, None]
        factors = np.maximum(1 + stakes * (risk - losses), 1e-300)
        return np.log(factors).sum(axis=1).max() - budget

    expected = optimize.brentq(excess_wealth, losses.mean(), 1 - 1e-9, xtol=1e-12)
    assert bounds.betting(losses, r, delta) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("ones", "n"), [(0, 1), (0, 50), (7, 50), (49, 50), (900, 30_000)])
def test_betting_on_coin_flips_is_the_kl_bound_with_its_own_constant(ones, n):
    log_xi = math.log(math.pi) / 2 + math.log(special.poch(n + 0.5, 0.5))
    expected = bounds.kl_inverse(ones / n, (2 + log_xi + math.log(20)) / n)
    assert bounds.betting(np.arange(n) < ones, 2, 0.05) == pytest.approx(expected, rel=1e-10)


def test_extreme_evidence_stays_in_range():
    assert bounds.product([0.0, 1.0], 0, 0.05) == bounds.betting([1.0, 1.0], 0, 0.05) == 1
    assert bounds.product([0.1], math.inf, 0.05) == bounds.betting([0.1], math.inf, 0.05) == 1
    assert bounds.product([0.1], -1e9, 0.05) == 0
    assert bounds.kl_single_draw(0.1, -1e9, 10, 0.05) == 0.1
    assert bounds.betting([0.1, 0.3], -1e9, 0.05) == pytest.approx(0.2)


@pytest.mark.parametrize("lam", [0.002, 0.01, 0.1, 2])
@pytest.mark.parametrize(("c", "d", "r0"), [(1, 1, 1), (2, 2.5, 0.3)])
def test_prior_mass_bound_is_the_best_radius_that_the_condition_covers(lam, c, d, r0):
    radii = np.geomspace(1e-5, r0, 200_001)
    expected = np.min(radii + d * np.log(c / radii) / (100 * lam)) + lam * 4 / 8
    assert bounds.prior_mass_bound(100, lam, c, d, r0, 2) == pytest.approx(expected, rel=1e-8)


GOOD_ARGUMENTS = {
    bounds.kl_bound: (0.1, 1, 10, 0.05),
    bounds.mcallester: (0.1, 1, 10, 0.05),
    bounds.quadratic: (0.1, 1, 10, 0.05),
    bounds.averaged: (0.1, 1, 10, 0.05, 10),
    bounds.catoni: (0.1, 1, 10, 0.5, 1, 0.05),
    bounds.prior_mass_bound: (10, 0.5, 1, 1, 1, 1),
    bounds.kl_single_draw: (0.1, 1, 10, 0.05),
    bounds.renyi: (0.1, 1, 10, 0.05),
    bounds.product: ([0.1], 1, 0.05),
    bounds.betting: ([0.1], 1, 0.05),
}


@pytest.mark.parametrize("bound", GOOD_ARGUMENTS)
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_nan_never_becomes_a_number(bound, bad):
    good = GOOD_ARGUMENTS[bound]
    assert bound(*good) > 0
    for place, value in enumerate(good):
        with pytest.raises(ValueError, match="nan|inf"):
            bound(*good[:place], [bad] if isinstance(value, list) else bad, *good[place + 1 :])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.catoni(0.1, 1, 10, 0.5, None), "bounded loss"),
        (lambda: bounds.prior_mass_bound(10, 0.5, 1, 1, None, math.inf), "bounded loss"),
        (lambda: bounds.prior_mass_bound(10, 0.5, 1, 1, 2), "mass above 1"),
        (lambda: bounds.kl_bound(0.1, -1, 10, 0.05), "kl must"),
        (lambda: bounds.kl_bound(0.1, 1, 10.5, 0.05), "whole number"),
        (lambda: bounds.kl_bound(0.1, 1, 10, 1), "delta"),
        (lambda: bounds.product([], 0, 0.05), "non-empty"),
        (lambda: bounds.betting([0.5, 71.2], 0, 0.05), "loss 1 is 71.2"),
    ],
)
def test_impossible_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
