"""A proposal of any shape in few dimensions: small Student t's laid over the posterior like tiles.

This is population Monte Carlo. Each round weighs draws of the last proposal, picks some by weight,
and gives each the spread of its nearest neighbours. Cliffs, curved ridges and mixed scales, which
one Gaussian at a mode cannot follow and which hold HMC to tiny steps, are covered alike.
"""

import numpy as np
import torch

from gibbsvi.core.posteriors import choose
from gibbsvi.core.target import Target
from gibbsvi.inference.numerics.proposal import Mixture, steady_cholesky

MAX_DIMENSION = 4
ROUNDS = 5
DRAWS, TILES, NEIGHBOURS = 768, 24, 16  # for each dimension
STAYS = 0.2  # the share that the first proposal keeps
BROAD = 4.0  # every fourth tile is this much wider, to reach what the draws have not


def tiled(target: Target, first: Mixture, rng: np.random.Generator) -> Mixture:
    count, p, mixture = len(target), target.prior.dimension, first
    size, tiles, search = DRAWS * p, TILES * p, target.for_search()
    widths = torch.where(torch.arange(tiles) % 4 == 0, BROAD, 1.0)[:, None, None]
    for _ in range(ROUNDS):
        if target.clock.is_up():
            break
        points = mixture.sample(rng, size)
        log_weights = (search.log_density(points) - mixture.log_density(points)).nan_to_num(-1e300)
        # Drawn by weight without replacement, so that no tile collapses onto one heavy point.
        order = (log_weights + torch.from_numpy(rng.gumbel(size=(count, size)))).topk(size // 3)
        points = points.take_along_dim(order.indices[..., None], 1)
        weights = (log_weights.gather(1, order.indices) - order.values[:, -1:]).clamp(0, 3).exp()
        comb = torch.from_numpy((rng.random((count, 1)) + np.arange(tiles)) / tiles)
        centres = points.take_along_dim(choose(weights, comb)[..., None], 1)

        spread = points.quantile(torch.tensor([0.25, 0.75]).double(), dim=1).diff(dim=0)[0, :, None]
        distance = torch.cdist(centres / spread, points / spread, p=1)
        nearest = distance.topk(NEIGHBOURS * p, largest=False).indices
        offsets = points[torch.arange(count)[:, None, None], nearest] - centres[:, :, None]
        chol = steady_cholesky(2 * offsets.mT @ offsets / offsets.shape[2]) * widths
        shares = torch.full((count, tiles), (1 - STAYS) / tiles, dtype=torch.float64)
        mixture = Mixture(
            target.prior,
            torch.cat([centres, first.mean], 1),
            torch.cat([chol, first.chol], 1),
            torch.cat([shares, STAYS * first.shares], 1),
        )
    return mixture
