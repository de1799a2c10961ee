"""The log density and its gradient, estimated without bias from a minibatch of rows.

The gradient's noise is about sqrt(lam * n / batch) posterior sds, so it grows with n. An anchor, a
point whose gradient on all rows is known, removes that: a minibatch then estimates only the change
from the anchor, whose noise is about 1 / sqrt(batch) for each sd of distance, whatever n and lam.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.losses.batching import Blocks
from gibbsvi.core.losses.compiled.blocks import CompiledBlocks
from gibbsvi.core.target import Target
from gibbsvi.runs import out_of_memory


def on_rows(target: Target, picked: np.ndarray) -> Target:
    """The same prior and beta, with the risk of some rows for that of all."""
    assert target.minibatches is not None
    whole = target.minibatches.whole
    stats = torch.from_numpy(target.minibatches.data[:, picked]).to(whole.stats.device)
    stats = stats.mT.contiguous().mT
    blocks = Blocks(target.minibatches.risk, stats, additive=True)
    if isinstance(whole, CompiledBlocks):
        blocks = CompiledBlocks(blocks, target.prior, whole.plain, whole.sloped)
    return replace(target, risk_blocks=blocks, minibatches=None, summarised=False)


def is_sampled(target: Target, batch: int | None) -> bool:
    """Whether batches of this size leave out some rows."""
    return batch is not None and target.minibatches is not None and batch < target.rows


class NoisyScore:
    """Call it at points (r, m, p), which share a minibatch. A `batch` of None takes all rows.

    Rows come in shuffled passes through the data, over which their noise cancels. If they are
    `independent`, each call draws them with replacement, and for each posterior apart.
    """

    def __init__(
        self, target: Target, rng: np.random.Generator, batch: int | None, independent: bool = False
    ) -> None:
        self.target, self.rng, self.independent = target, rng, independent
        self.batch = batch if is_sampled(target, batch) else None
        self.beta, self.queue = target.beta.numpy()[:, None], np.zeros(0, int)
        self.anchor: tuple[Tensor, Tensor, Tensor] | None = None
        self.anchor_variance = np.zeros(len(target))  # of its log density, if rows were left out

    def anchor_at(self, points: np.ndarray, rows: int | None = None) -> None:
        """Take the risk and gradient at points (r, p) on all rows, or on about so many."""
        if self.batch is None:
            return
        u = torch.from_numpy(points)[:, None].clone()
        if rows is None or not is_sampled(self.target, rows):
            search = self.target.for_search()
            self.anchor = u, *search.risk_blocks.evaluate(u, search.index, gradient=True)
            return
        calls, risks, slope = max(4, rows // self.batch), [], 0 * u
        for _ in range(calls):
            risk, part = self._on_a_batch(u)
            risks.append(risk)
            slope += part / calls
        variance, risk = torch.var_mean(torch.stack(risks), 0)
        self.anchor = u, risk, slope
        self.anchor_variance = (self.beta**2 * variance.numpy())[:, 0] / calls

    def _pick(self, size: int) -> np.ndarray:
        if self.independent:
            return self.rng.integers(self.target.rows, size=(len(self.target), size))
        if len(self.queue) < size:
            self.queue = np.concatenate([self.queue, self.rng.permutation(self.target.rows)])
        picked, self.queue = self.queue[:size], self.queue[size:]
        return picked

    def _on_a_batch(self, u: Tensor) -> tuple[Tensor, Tensor]:
        target, picked = self.target, None if self.batch is None else self._pick(self.batch)
        try:
            if picked is None:
                return target.risk_blocks.evaluate(u, target.index, gradient=True)
            return target.minibatch(u, picked)
        except Exception as error:  # a step may stray where the loss raises, and is then undefined
            if out_of_memory(error):
                raise
        some = target if picked is None else on_rows(target, np.atleast_2d(picked)[0])
        return some.for_search().risk_blocks.evaluate(u, target.index, gradient=True)

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log densities (r, m) and gradients (r, m, p). Where either is undefined, NaN and 0."""
        u = torch.from_numpy(points)
        if self.anchor is None:
            risk, slope = (part.numpy() for part in self._on_a_batch(u))
        else:
            anchor, whole_risk, whole_slope = self.anchor
            risk, slope = (part.numpy() for part in self._on_a_batch(torch.cat([u, anchor], 1)))
            risk = risk[:, :-1] - risk[:, -1:] + whole_risk.numpy()
            slope = slope[:, :-1] - slope[:, -1:] + whole_slope.numpy()
        prior, prior_slope = self.target.prior.prior_score(u)
        values = prior.numpy() - self.beta * risk
        slopes = prior_slope.numpy() - self.beta[..., None] * slope
        undefined = ~(np.abs(values + slopes.sum(-1)) < 1e100)
        values[undefined], slopes[undefined] = np.nan, 0.0
        return values, slopes
