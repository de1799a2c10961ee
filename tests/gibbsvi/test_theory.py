"""The oracle inequality and the prior-mass conditions, against closed forms."""

import dataclasses
import math

import numpy as np
import pytest
from scipy import optimize, stats

import gibbsvi
from gibbsvi import theory


def quadratic(p):
    """Excess risk |theta - theta*|^2 / 2. Only the price lam C^2 / 8 uses the declared range."""
    return dataclasses.replace(gibbsvi.builtin("gaussian-location", p=p), loss_range=2.0)


@pytest.mark.parametrize(
    ("p", "method"), [(1, "exact"), (3, "smc"), (3, "vi-isotropic"), (3, "vi-full"), (40, "mcmc")]
)
def test_oracle_bound_on_a_quadratic_risk(p, method):
    n, lam = 1000, 0.01
    beta = lam * n
    infimum = (p * math.log(1 + beta) + beta / (1 + beta)) / (2 * beta)
    found = theory.oracle_bound(quadratic(p), n, lam, method) - lam * 4 / 8
    assert found == pytest.approx(infimum, rel=0.05 if method == "smc" else 1e-3)


def test_oracle_bound_with_a_chi_squared_penalty():
    def objective(x):
        mean, variance = x[0], math.exp(x[1])
        chi2 = math.exp(mean**2 / (2 - variance)) / math.sqrt(variance * (2 - variance)) - 1
        return ((mean - 1) ** 2 + variance) / 2 + chi2 / 100

    expected = optimize.minimize(objective, [0.8, -3], method="Nelder-Mead").fun + 0.1 * 4 / 8
    assert theory.oracle_bound(quadratic(1), 1000, 0.1, "gvi-chi2") == pytest.approx(
        expected, rel=1e-3
    )


def test_the_oracle_is_below_the_prior_mass_bound():
    problem, n, lam = gibbsvi.builtin("threshold"), 4096, 1 / 64
    rate = 0.3 * lam * n
    expected = -math.log(-math.expm1(-rate) / rate) / (lam * n) + lam / 8
    assert theory.oracle_bound(problem, n, lam) == pytest.approx(expected, rel=1e-3)
    assert expected < gibbsvi.bounds.prior_mass_bound(n, lam, *problem.prior_mass)


def test_bounds_that_do_not_apply_are_refused():
    with pytest.raises(gibbsvi.InputError, match="bounded loss.*renyi"):
        theory.oracle_bound(gibbsvi.builtin("gaussian-location"), 100, 0.5)
    for method in ("gvi-wasserstein", "dvi-kl"):
        with pytest.raises(gibbsvi.InputError, match="no PAC-Bayes bound"):
            theory.oracle_bound(gibbsvi.builtin("welsch"), 100, 0.5, method)
    with pytest.raises(gibbsvi.InputError, match="infinite KL"):
        theory.extended_prior_mass(gibbsvi.builtin("threshold"), 0.1)


def test_prior_mass_against_the_noncentral_chi_squared():
    mass = theory.prior_mass(quadratic(3), np.geomspace(1e-4, 1, 6))
    exact = stats.ncx2.logcdf(2 * mass.radii, 3, 1)
    np.testing.assert_allclose(mass.log_mass, exact, atol=0.15)
    assert mass.d == pytest.approx(1.5, abs=0.05)
    assert (mass.d * np.log(mass.radii / mass.c) <= exact + 0.05).all()


def test_extended_prior_mass_on_a_quadratic_risk():
    excess, kl = theory.extended_prior_mass(quadratic(3), 0.1)
    assert excess == pytest.approx(3 * 0.01 / 2, rel=2e-3)
    assert kl == pytest.approx(3 * math.log(10) + (3 * 0.01 + 1) / 2 - 3 / 2)
