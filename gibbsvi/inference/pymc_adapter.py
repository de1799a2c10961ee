"""Method `pymc`: PyMC's samplers on any problem, as a check on ours.

For PyMC's SMC the prior is a variable and -beta * empirical risk a Potential, so only the loss is
tempered. Torch evaluates both. PyTensor has nothing to compile, so it is kept from its compilers
and from the folder and lock that parallel workers would otherwise share.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gibbsvi.inference.pymc_sampling import Sample, quiet_pymc, sample_nuts, sample_smc
from gibbsvi.posteriors import CHAINS, Posteriors
from gibbsvi.target import Target

MIN_TUNE, MAX_TUNE = 100, 1000


def _model(pm: Any, target: Target) -> Any:
    """The PyMC model of a single posterior, in free coordinates."""
    from gibbsvi.inference.pymc_ops import TorchDensity

    space, beta = target.space, float(target.beta[0])

    stats = target.risk_blocks.stats[target.index]

    def log_density(u: Tensor) -> Tensor:
        risk = target.risk_blocks.function(u[None, None].to(stats.device), stats)
        return space.log_prior(u) - beta * risk[0, 0].cpu()

    with pm.Model() as model:
        if target.continuous:
            u = pm.Flat("u", shape=space.dimension, initval=space.centre.numpy())
            pm.Potential("density", TorchDensity(log_density, smooth=True)(u))
            return model
        prior = TorchDensity(space.log_prior, smooth=False)
        loss = TorchDensity(lambda u: -beta * target.risk(u[None, None])[0, 0], smooth=False)
        u = pm.CustomDist(
            "u",
            logp=lambda value: pm.math.ones_like(value) * prior(value) / space.dimension,
            shape=(space.dimension,),
        )
        pm.Potential("loss", loss(u))
    return model


def _sample(target: Target, rng: np.random.Generator, draws: int) -> Sample:
    with quiet_pymc() as pm:
        import pytensor

        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx="", floatX="float64"):
            model = _model(pm, target)
            if target.continuous:
                tune = min(MAX_TUNE, max(MIN_TUNE, draws // CHAINS))
                return sample_nuts(model, rng, draws, tune)
            start = target.space.sample(rng, CHAINS, draws // CHAINS).numpy()
            return sample_smc(model, rng, draws, [{"u": island} for island in start])


def pymc(target: Target, rng: np.random.Generator, *, draws: int) -> Posteriors:
    """NUTS, or PyMC's SMC where the loss is discontinuous, on one data set after another."""
    fits = [_sample(target.take(np.array([row])), rng, draws) for row in range(len(target))]
    u = torch.from_numpy(np.stack([fit.variables["u"] for fit in fits]))
    return Posteriors(
        target.space.to_theta(u),
        np.array([fit.converged for fit in fits]),
        {name: np.array([fit.diagnostics[name] for fit in fits]) for name in fits[0].diagnostics},
        None if target.continuous else np.array([fit.log_normalizer for fit in fits]),
    )
