"""Gradient-based MCMC, for losses that are continuous in theta.

Gradients locate the modes. Most posteriors of a sweep are then close to the Laplace mixture, so an
independence Metropolis sampler mixes well, and all its proposals can be scored in one pass over
the data. Where it does not, a mode may have been missed, so the search is repeated from more
starts, and in few dimensions the proposal is reshaped. Posteriors that it still serves badly go on
to Hamiltonian Monte Carlo. Every earlier attempt is warm-up for the next; the draws returned all
come from one fixed kernel. With w = posterior / proposal, the first sampler goes from u to v with
probability min(1, w(v) / w(u)) (Tierney, "Markov chains for exploring posterior distributions").
"""

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.posteriors import CHAINS, Posteriors
from gibbsvi.core.problem import Problem
from gibbsvi.core.target import Target
from gibbsvi.inference.method import ESS, STARTS, Bound, Method
from gibbsvi.inference.numerics import hmc, tiling
from gibbsvi.inference.numerics.diagnostics import chain_diagnostics, well_mixed
from gibbsvi.inference.numerics.proposal import Mixture
from gibbsvi.inference.search.audit import missed_by_chains
from gibbsvi.inference.search.modes import EXHAUSTED, find_modes
from gibbsvi.inference.search.peaks import Modes
from gibbsvi.inference.search.widening import widened
from gibbsvi.runs import InputError

BURN_IN = 6
ESS_SHARE = 0.5  # the bulk ESS asked for by default, as a share of the draws
MAX_WEIGHT = 8.0  # an importance weight this far above the mean marks a tail that is under-proposed
MORE_STARTS = 4  # times as many, in the second search
FEW_DIMENSIONS = 10  # in which draws lie near enough to a mode for its curvature to serve
TILINGS = 3  # each costs far less than HMC
HMC_THINNING = (1, 2, 4, 8, 16)
CHAIN_ESS = 50  # of each of HMC's chains. With less, R-hat could not tell if they agree.
MAX_CHAINS = 256


def _independence(
    target: Target, mixture: Mixture, rng: np.random.Generator, length: int, thin: int
) -> tuple[Tensor, np.ndarray]:
    """Independence Metropolis chains (r, CHAINS, length, p), and their largest relative weight."""
    count, steps = len(target), (BURN_IN + length) * thin
    points = mixture.sample(rng, steps * CHAINS)
    log_weights = target.log_density(points) - mixture.log_density(points)
    heaviest = (log_weights.softmax(1).amax(1) * steps * CHAINS).numpy()

    weights = log_weights.view(count, steps, CHAINS).permute(1, 0, 2).contiguous().numpy()
    offers = weights + rng.standard_exponential(weights.shape)
    accepted = np.zeros(weights.shape, bool)
    current = weights[0].copy()
    for t in range(1, steps):
        np.greater(offers[t], current, out=accepted[t])
        np.copyto(current, weights[t], where=accepted[t])
    latest = np.maximum.accumulate(accepted * np.arange(steps)[:, None, None])
    kept = torch.from_numpy(latest[BURN_IN * thin :: thin]).permute(1, 2, 0)
    proposals = points.view(count, steps, CHAINS, -1).transpose(1, 2)
    return proposals.take_along_dim(kept[..., None], 2), heaviest


class _Attempts:
    """The latest chains of each posterior, and whether they will do."""

    def __init__(self, target: Target, rng: np.random.Generator, draws: int, ess: float) -> None:
        self.target, self.rng = target, rng
        count, self.length, self.wanted = len(target), draws // CHAINS, ess
        self.u = torch.empty(
            count, CHAINS, self.length, target.prior.dimension, dtype=torch.float64
        )
        names = ("ess", "r_hat", "thinning", "hamiltonian", "missed_mass", "funnel")
        self.report = {name: np.zeros(count) for name in names}
        self.done, self.search_failed = np.zeros((2, count), bool)

    def _keep(self, rows: np.ndarray, chains: Tensor, thin: int) -> None:
        found = chain_diagnostics(chains.numpy())
        self.u[rows], self.done[rows] = chains, well_mixed(found, self.wanted)
        self.report["ess"][rows], self.report["r_hat"][rows] = found["ess"], found["r_hat"]
        self.report["thinning"][rows] = thin

    def independent(
        self, rows: np.ndarray, starts: int, known: Modes | None = None
    ) -> tuple[np.ndarray, Mixture, Modes]:
        """Find modes and propose from them. Returns the rows still undone, with their modes."""
        modes = find_modes(self.target.take(rows), self.rng, starts, known=known)
        self.search_failed[rows] = modes.failed
        self.report["missed_mass"][rows] = modes.unexhausted * (modes.unexhausted > EXHAUSTED)
        self.report["funnel"][rows] = modes.unsliced
        if known is not None and self.target.prior.dimension > FEW_DIMENSIONS:
            modes = widened(self.target.take(rows), modes, self.rng)
        mixture = Mixture.around(self.target.prior, modes.mean, modes.chol, modes.log_mass)
        return self.propose(rows, mixture, modes, (1, 3))

    def propose(
        self, rows: np.ndarray, mixture: Mixture, modes: Modes, thinning: tuple[int, ...]
    ) -> tuple[np.ndarray, Mixture, Modes]:
        hopeful = np.ones(len(rows), bool)
        for thin in thinning:
            if hopeful.any():
                some, proposal = rows[hopeful], mixture.take(np.flatnonzero(hopeful))
                chains, heaviest = _independence(
                    self.target.take(some), proposal, self.rng, self.length, thin
                )
                self._keep(some, chains, thin)
                self.done[some] &= heaviest <= MAX_WEIGHT * thin
            undone = np.flatnonzero(~self.done[rows])
            rows, mixture, modes = rows[undone], mixture.take(undone), modes.take(undone)
            if not len(rows):
                break
            mixture = mixture.reweighted(self.u[rows].flatten(1, 2))
            hopeful = self.report["ess"][rows] > self.wanted / 5
        return rows, mixture, modes

    def _keep_short(self, rows: np.ndarray, short: Tensor, thin: int) -> None:
        """Keep many chains (r, chains, t, p), end to end. They are judged both apart and joined."""
        joined = short.reshape(len(rows), CHAINS, -1, short.shape[-1])[:, :, : self.length]
        self._keep(rows, joined, thin)
        found = chain_diagnostics(short.numpy())
        self.done[rows] &= well_mixed(found, self.wanted)
        self.report["ess"][rows] = np.minimum(self.report["ess"][rows], found["ess"])
        self.report["r_hat"][rows] = np.maximum(self.report["r_hat"][rows], found["r_hat"])

    def hamiltonian(self, rows: np.ndarray, mixture: Mixture) -> None:
        self.report["hamiltonian"][rows] = 1
        each = int(np.clip(self.wanted // (CHAINS * CHAIN_ESS), 1, MAX_CHAINS // CHAINS))
        length = -(-self.length // each)
        start = self.u[rows][:, :, np.linspace(self.length - 1, 0, each, False).astype(int)]
        target, rng = self.target.take(rows), self.rng
        state = hmc.warm_up(target, mixture, start.flatten(1, 2), rng)
        short = hmc.run(target, mixture, state, rng, length)
        for thin in HMC_THINNING:
            self._keep_short(rows, short, thin)
            # Thinning cannot raise the ESS by more than its own factor.
            within_reach = self.report["ess"][rows] * 2 * HMC_THINNING[-1] / thin >= self.wanted
            undone = np.flatnonzero(~self.done[rows] & (within_reach | (thin == 1)))
            if not len(undone) or thin == HMC_THINNING[-1]:
                break
            rows, state, short = rows[undone], state.take(undone), short[undone]
            target, mixture = target.take(undone), mixture.take(undone)
            mixture = mixture.reweighted(short.flatten(1, 2))
            earlier = short[:, :, (length + 1) % 2 :: 2]
            if thin == 1 and np.median(self.report["ess"][rows]) < self.wanted / 2:
                hmc.retune(target, mixture, state, short, rng)
                earlier = short[:, :, :0]
            later = hmc.run(target, mixture, state, rng, length - earlier.shape[2], 2 * thin)
            short = torch.cat([earlier, later], 2)


def mcmc(
    target: Target, rng: np.random.Generator, *, draws: int, starts: int, ess: float | None = None
) -> Posteriors:
    """Sample until the bulk ESS reaches `ess`, or the effort allowed is spent."""
    attempts = _Attempts(target, rng, draws, ESS_SHARE * draws if ess is None else ess)
    rows, mixture, modes = attempts.independent(np.arange(len(target)), starts)
    if len(rows):
        rows, mixture, modes = attempts.independent(rows, MORE_STARTS * starts, modes)
    for _ in range(TILINGS if target.prior.dimension <= tiling.MAX_DIMENSION else 0):
        if len(rows):
            mixture = tiling.tiled(target.take(rows), mixture, rng)
            rows, mixture, modes = attempts.propose(rows, mixture, modes, (1, 3, 10))
    report = attempts.report
    if len(rows):  # HMC may stay where it is; the first sampler weighs every mode at every step
        attempts.hamiltonian(rows, mixture)
        found = missed_by_chains(
            target.take(rows), attempts.u[rows], report["ess"][rows], modes, rng
        )
        for name, values in found.items():
            report[name][rows] = np.maximum(report[name][rows], values)
    return Posteriors.of(target.prior, attempts.u, attempts.done & ~attempts.search_failed, report)


def _needs_gradients(method: Method, problem: Problem, continuous: bool) -> None:
    if not continuous:
        raise InputError(
            "mcmc needs gradients, and this loss is discontinuous or has none: use smc"
        )


MCMC = Method(
    "mcmc",
    "Metropolis moves from the modes, then HMC",
    mcmc,
    options={"starts": STARTS, "ess": ESS},
    needs=(_needs_gradients,),
    minimises=lambda options: Bound(),
    revision=2,
)
