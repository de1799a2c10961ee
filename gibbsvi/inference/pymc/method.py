"""Method `pymc`: PyMC's samplers on any problem, as a check on ours.

For PyMC's SMC the prior is a variable and -beta * empirical risk a Potential, so only the loss is
tempered. NUTS works in coordinates whitened at the main mode, since its tuning cannot span the
scales of a large beta. Its chains start at different modes, where there are several, so that R-hat
shows if they cannot cross.

PyTensor only calls our densities and has nothing to compile, so it is kept from its compilers and
from the folder and lock that parallel workers would otherwise share.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.posteriors import CHAINS, Posteriors
from gibbsvi.core.prior import whiten
from gibbsvi.core.target import Target
from gibbsvi.inference.method import Bound, Method
from gibbsvi.inference.pymc.sampling import Sample, quiet_pymc, sample_nuts, sample_smc
from gibbsvi.inference.search.audit import missed_by_chains, suspects
from gibbsvi.inference.search.modes import find_modes
from gibbsvi.inference.smc import needs_particles

MIN_TUNE, MAX_TUNE = 100, 1000
STARTS = 4
NOTABLE = 0.01  # the share of the mass at which a mode gets a chain


def _nuts(pm: Any, target: Target, rng: np.random.Generator, draws: int) -> Sample:
    from gibbsvi.inference.pymc.ops import TorchDensity

    modes = find_modes(target, rng, STARTS)
    centre, frame = modes.mean[0, 0], modes.chol[0, 0]
    peaks = whiten(modes.mean[0, modes.log_mass[0].softmax(0) >= NOTABLE], centre, frame).numpy()
    stats, beta = target.risk_blocks.stats[target.index], float(target.beta[0])

    def log_density(z: Tensor) -> Tensor:
        u = centre + frame @ z
        risk = target.risk_blocks.function(u[None, None].to(stats.device), stats)
        return target.prior.log_prior(u) - beta * risk[0, 0].cpu()

    with pm.Model() as model:
        pm.Potential("density", TorchDensity(log_density, True)(pm.Flat("z", shape=len(centre))))
    start = [{"z": peaks[chain % len(peaks)]} for chain in range(CHAINS)]
    found = sample_nuts(model, rng, draws, min(MAX_TUNE, max(MIN_TUNE, draws // CHAINS)), start)
    u = centre.numpy() + found.variables["z"] @ frame.numpy().T
    return replace(found, variables={"u": u}, converged=found.converged and not modes.failed[0])


def _smc(pm: Any, target: Target, rng: np.random.Generator, draws: int) -> Sample:
    from gibbsvi.inference.pymc.ops import TorchDensity

    prior, beta = target.prior, float(target.beta[0])
    density = TorchDensity(prior.log_prior, False)
    loss = TorchDensity(lambda u: -beta * target.risk(u[None, None])[0, 0], False)
    with pm.Model() as model:
        u = pm.CustomDist(
            "u",
            logp=lambda value: pm.math.ones_like(value) * density(value) / prior.dimension,
            shape=(prior.dimension,),
        )
        pm.Potential("loss", loss(u))
    start = prior.sample(rng, CHAINS, draws // CHAINS).numpy()
    return sample_smc(model, rng, draws, [{"u": island} for island in start])


def pymc(target: Target, rng: np.random.Generator, *, draws: int) -> Posteriors:
    """NUTS, or PyMC's SMC where the loss is discontinuous, on one data set after another."""
    sample = _nuts if target.continuous else _smc
    with quiet_pymc() as pm:
        import pytensor

        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx="", floatX="float64"):
            fits = [sample(pm, target.take(np.array([i])), rng, draws) for i in range(len(target))]
    u = torch.from_numpy(np.stack([fit.variables["u"] for fit in fits]))
    report = {
        name: np.array([fit.diagnostics[name] for fit in fits]) for name in fits[0].diagnostics
    }
    report |= missed_by_chains(
        target, u, report["ess"], suspects(target, u.flatten(1, 2), rng), rng
    )
    log_z = None if target.continuous else np.array([fit.log_normalizer for fit in fits])
    return Posteriors.of(target.prior, u, np.array([fit.converged for fit in fits]), report, log_z)


PYMC = Method(
    "pymc",
    "PyMC's NUTS, or its SMC on a discontinuous loss",
    pymc,
    needs=(lambda method, problem, nuts: None if nuts else needs_particles(method, problem, nuts),),
    minimises=lambda options: Bound(),
    revision=2,
    cost=200.0,
    batch=5,
)
