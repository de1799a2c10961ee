"""The tempered posterior of a user's own PyMC model: likelihood^lam * prior."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gibbsvi.inference.arviz_adapter import to_arviz
from gibbsvi.inference.pymc_sampling import quiet_pymc, sample_nuts, sample_smc
from gibbsvi.posteriors import CHAINS, MAX_DRAWS
from gibbsvi.runs import InputError, check_choice, check_number, derive_seed


@dataclass(frozen=True, eq=False)
class TemperedFit:
    """Draws from a tempered PyMC model.

    Attributes:
        draws: for each free variable and Deterministic, equally weighted draws (m, *its shape).
        log_normalizer: log of the prior's integral of likelihood^lam, from `smc`; else None.
        converged: whether the diagnostics are within their limits.
        diagnostics: ess, r_hat, and divergences or log_normalizer_se.
    """

    method: str
    lam: float
    draws: dict[str, np.ndarray] = field(repr=False)
    log_normalizer: float | None
    converged: bool
    diagnostics: dict[str, float]
    _labels: tuple[dict[str, tuple[str, ...]], dict[str, Any]] = field(repr=False)

    def to_arviz(self) -> Any:
        """The draws in four chains, with the model's dims and coords, in ArviZ's own container."""
        chains = {name: x.reshape(CHAINS, -1, *x.shape[1:]) for name, x in self.draws.items()}
        summary = {"method": self.method, "lam": self.lam, "converged": int(self.converged)}
        return to_arviz(chains, summary | self.diagnostics, *self._labels)


def _likelihood_terms(model: Any, names: str | Sequence[str] | None) -> list[Any]:
    terms = {term.name: term for term in model.observed_RVs + model.potentials}
    if names is None and model.potentials:
        raise InputError(
            "a Potential may belong to the prior or to the likelihood, so name the terms to "
            f"temper: likelihood=[...], out of {list(terms)}"
        )
    names = list(terms) if names is None else [names] if isinstance(names, str) else list(names)
    if not names:
        raise InputError("there is no likelihood to temper: no observed variable or Potential")
    for name in names:
        if name not in terms:
            raise InputError(
                f"likelihood names {name!r}, which is not among the model's observed variables "
                f"and Potentials, {list(terms)}"
            )
    return [term for name, term in terms.items() if name in names]


def _tempered(model: Any, terms: list[Any], lam: float) -> Any:
    """A twin of the model in which one Potential, lam * their log density, replaces some terms.

    It shares the model's variables. PyMC's own copy refuses a model that has initial values.
    """
    potential = lam * model.logp(vars=terms, jacobian=False)
    potential.name = "tempered likelihood"
    names = {term.name for term in terms}
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    twin.observed_RVs = [rv for rv in model.observed_RVs if rv.name not in names]
    twin.potentials = [term for term in model.potentials if term.name not in names] + [potential]
    return twin


def _labels(model: Any) -> tuple[dict[str, tuple[str, ...]], dict[str, Any]]:
    dims = {
        name: tuple(axis or f"{name}_dim_{number}" for number, axis in enumerate(axes))
        for name, axes in model.named_vars_to_dims.items()
    }
    return dims, {axis: list(ticks) for axis, ticks in model.coords.items() if ticks is not None}


def sample_tempered(
    model: Any,
    lam: float,
    *,
    draws: int = 4000,
    seed: int = 0,
    method: str = "nuts",
    tune: int = 1000,
    likelihood: str | Sequence[str] | None = None,
) -> TemperedFit:
    """Sample the posterior proportional to likelihood^lam * prior. The model is left unchanged.

    The densities of free variables and the Jacobians of their transforms are never tempered.

    Args:
        draws: in all, over four chains.
        method: "nuts", with Metropolis steps for discrete variables; or "smc", which needs no
            gradients and gives log Z, but needs priors that can be sampled.
        tune: warm-up steps of each NUTS chain.
        likelihood: names of the observed variables and Potentials to temper. By default all the
            observed variables. A model with Potentials must give it.

    A fit that has not converged is returned as it is, with a warning.
    """
    lam = check_number("lam", lam, low=0, high=1e12, low_open=True)
    method = check_choice("method", method, ("nuts", "smc"))
    draws = int(check_number("draws", draws, low=100, high=MAX_DRAWS, integer=True))
    tune = int(check_number("tune", tune, low=0, high=MAX_DRAWS, integer=True))
    seed = int(check_number("seed", seed, low=0, high=2**64, integer=True))
    draws, rng = draws + -draws % CHAINS, np.random.default_rng(derive_seed("tempered", seed))
    with quiet_pymc() as pm:
        if not isinstance(model, pm.Model):
            raise InputError(f"model must be a pymc.Model, not {type(model).__name__}")
        if not model.free_RVs:
            raise InputError("the model has no free variables to sample")
        improper = [
            rv.name for rv in model.free_RVs if isinstance(rv.owner.op, pm.Flat | pm.HalfFlat)
        ]
        if method == "smc" and improper:
            raise InputError(f'smc starts from prior draws, and {improper} are flat: use "nuts"')
        twin = _tempered(model, _likelihood_terms(model, likelihood), lam)
    if method == "nuts":
        found = sample_nuts(twin, rng, draws, tune)
    else:
        # PyMC would start every particle at a variable's initial value, and never leave it.
        twin.rvs_to_initial_values = dict.fromkeys(model.rvs_to_initial_values)
        found = sample_smc(twin, rng, draws)
    if not found.converged:
        warnings.warn(f"{method} has not converged: {found.diagnostics}", stacklevel=2)
    pooled = {name: x.reshape(draws, *x.shape[2:]) for name, x in found.variables.items()}
    return TemperedFit(
        method,
        lam,
        pooled,
        found.log_normalizer,
        found.converged,
        found.diagnostics,
        _labels(model),
    )
