"""The methods by name: what each needs of a problem, its options, and how to run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gibbsvi.core.posteriors import CHAINS, MAX_DRAWS, Posteriors
from gibbsvi.core.problem import Family, Problem
from gibbsvi.core.target import Target
from gibbsvi.inference.discrepancy import discrepancy_vi
from gibbsvi.inference.exact import exact
from gibbsvi.inference.mcmc import mcmc
from gibbsvi.inference.numerics import penalties
from gibbsvi.inference.numerics.energy import Penalty
from gibbsvi.inference.numerics.flags import judged
from gibbsvi.inference.numerics.gaussian_descent import FAMILIES
from gibbsvi.inference.pymc.method import pymc
from gibbsvi.inference.smc import smc
from gibbsvi.inference.vi import vi
from gibbsvi.runs import InputError, check_choice, check_keys, check_number

MAX_ESS_SHARE = 0.75  # even independent draws often show an ESS well below their number
MAX_FULL_COVARIANCE = 300
PARTICLES_PER_DIMENSION = 8


@dataclass(frozen=True)
class Method:
    run: Callable[..., Posteriors]
    description: str
    kind: str  # "gibbs" (the posterior itself), "vi", "gvi" or "dvi"
    options: Mapping[str, Any] = field(default_factory=dict)  # defaults, beside `draws`
    family: str | None = None  # where the name fixes it
    penalty: Callable[..., Any] = penalties.kl
    revision: int = 2  # raise it with a correction: studies then recompute what they had stored


def _ordinary(family: str, covariance: str) -> Method:
    description = f"Gaussian VI with {covariance} covariance"
    return Method(partial(vi, family=family), description, "vi", {"starts": 4}, family)


def _generalised(penalty: Callable[..., Any], name: str, **extra: float) -> Method:
    def run(target: Target, rng: np.random.Generator, **options: Any) -> Posteriors:
        shaped = partial(penalty, **{key: options.pop(key) for key in extra})
        return vi(target, rng, penalty=shaped, **options)

    options = {"starts": 4, "family": "full", **extra}
    return Method(run, f"generalised VI with a {name} penalty", "gvi", options, penalty=penalty)


METHODS: dict[str, Method] = {
    "exact": Method(exact, "closed form, else quadrature for p <= 2", "gibbs"),
    "smc": Method(
        smc, "adaptive tempered SMC; needs no gradients; gives log Z", "gibbs", {"ess": None}
    ),
    "mcmc": Method(
        mcmc, "Metropolis moves from the modes, then HMC", "gibbs", {"starts": 4, "ess": None}
    ),
    "pymc": Method(pymc, "PyMC's NUTS, or its SMC on a discontinuous loss", "gibbs"),
    "vi-isotropic": _ordinary("isotropic", "isotropic"),
    "vi-diagonal": _ordinary("diagonal", "diagonal (mean-field)"),
    "vi-full": _ordinary("full", "full"),
    "gvi-renyi": _generalised(penalties.renyi, "Renyi", order=2.0),
    "gvi-chi2": _generalised(penalties.chi_squared, "chi-squared"),
    "gvi-wasserstein": _generalised(penalties.wasserstein, "squared Wasserstein"),
    "dvi-kl": Method(
        discrepancy_vi, "discrepancy VI: minimises KL(posterior || q)", "dvi", {"family": "full"}
    ),
    "dvi-renyi": Method(
        discrepancy_vi,
        "discrepancy VI: minimises a Renyi divergence D(q || posterior)",
        "dvi",
        {"family": "full", "order": 0.5},
    ),
}


def method_options(name: str, given: Mapping[str, Any], draws: int) -> dict[str, Any]:
    """All of a method's options, checked, with defaults filled in."""
    defaults = {"draws": draws, **METHODS[name].options}
    options = defaults | check_keys(f"the options of method {name}", given, list(defaults))
    wanted = check_number("draws", options["draws"], low=100, high=MAX_DRAWS, integer=True)
    options["draws"] = -(-int(wanted) // CHAINS) * CHAINS
    if options.get("ess") is not None:
        most = MAX_ESS_SHARE * options["draws"]
        check_number(f"ess, with {options['draws']} draws,", options["ess"], low=20, high=most)
    if "starts" in options:
        options["starts"] = check_number("starts", options["starts"], low=1, high=256, integer=True)
    if "family" in options:
        options["family"] = check_choice("family", options["family"], FAMILIES)
    if "order" in options:
        high = 1 if name == "dvi-renyi" else 100
        what = f"the order of {name}"
        check_number(what, options["order"], low=0, high=high, low_open=True, high_open=True)
        if options["order"] == 1:
            raise InputError("the Renyi divergence of order 1 is KL: use vi-full or its kin")
    return options


def revision_of(name: str, problem: Problem | Family) -> int:
    """The revision of the code that fits a problem. Closed forms have needed no correction."""
    if isinstance(problem, Family) or (
        name == "exact" and problem.closed_forms.posterior is not None
    ):
        return 1
    return METHODS[name].revision


def family_of(name: str, options: Mapping[str, Any]) -> str | None:
    return METHODS[name].family or options.get("family")


def dominating_penalty(name: str, options: Mapping[str, Any]) -> Penalty | None:
    """The penalty that a variational method minimises, if it is at least KL; else None."""
    method = METHODS[name]
    if method.kind == "dvi" or name == "gvi-wasserstein" or options.get("order", 2) < 1:
        return None
    return partial(method.penalty, order=options["order"]) if "order" in options else method.penalty


def check_pairing(
    name: str, options: Mapping[str, Any], problem: Problem, continuous: bool
) -> None:
    """Refuse a method that cannot serve a problem, and name one that can."""
    kind, forms, prior = METHODS[name].kind, problem.closed_forms, problem.free_prior
    p = prior.dimension
    if name == "exact" and forms.posterior is None and p > 2:
        raise InputError(f"exact needs a closed form or p <= 2, and here p = {p}: use smc")
    if name == "mcmc" and not continuous:
        raise InputError(
            "mcmc needs gradients, and this loss is discontinuous or has none: use smc"
        )
    if kind in ("vi", "gvi") and not continuous and forms.gaussian_risk is None:
        raise InputError(
            f"{name} needs gradients, and this loss is discontinuous or has none: "
            "use smc, or dvi-kl for a Gaussian approximation"
        )
    if kind in ("vi", "dvi") and not prior.continuous:
        raise InputError(f"{name} needs a prior whose density has no jumps or gaps: use smc")
    if kind == "gvi" and prior.gaussian is None:
        raise InputError(f"{name} needs a Gaussian prior: use vi-full, which takes any prior")
    if name == "gvi-wasserstein" and not prior.is_identity:
        raise InputError(f"{name} needs a Gaussian prior: use gvi-renyi, which takes a uniform one")
    if family_of(name, options) == "full" and p > MAX_FULL_COVARIANCE:
        raise InputError(
            f"a full covariance is limited to p <= {MAX_FULL_COVARIANCE}, and here p = {p}: "
            + ("use vi-diagonal" if kind == "vi" else 'use family = "diagonal"')
        )
    uses_smc = name == "smc" or (name == "pymc" and not continuous)
    if uses_smc and options["draws"] < PARTICLES_PER_DIMENSION * p:
        raise InputError(
            f"{name} fits a covariance to its particles, so for p = {p} "
            f"use draws = {PARTICLES_PER_DIMENSION * p} or more"
        )


def run_method(name: str, target: Target, seed: int, options: Mapping[str, Any]) -> Posteriors:
    """Fit every posterior of a batch."""
    return judged(target, METHODS[name].run(target, np.random.default_rng(seed), **options))
