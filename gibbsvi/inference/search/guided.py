"""The same posteriors for SMC, on a path that starts at the modes as well as at the prior.

With a mixture g in the prior's place, and risk + log(g / prior) / beta in the risk's, the density
at beta is unchanged, and so is Z. Particles then begin in every mode, however rare under the prior.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.target import Target
from gibbsvi.inference.numerics.proposal import Mixture, gaussian_of
from gibbsvi.inference.search.peaks import Modes

PRIOR, EARLIER_DRAWS = 0.15, 0.15  # their shares of g; the modes have the rest
SURROUNDINGS = (2.0, 4.0, 10.0)  # times as wide as the earlier draws


@dataclass(frozen=True)
class Guided(Target):
    guide: Mixture = field(kw_only=True)

    def take(self, rows: np.ndarray) -> Self:
        return replace(super().take(rows), guide=self.guide.take(rows))

    def start_draws(self, rng: np.random.Generator, *shape: int) -> Tensor:
        return self.guide.sample(rng, int(np.prod(shape))).unflatten(1, shape)

    def log_start(self, u: Tensor) -> Tensor:
        return self.guide.log_density(u.flatten(1, -2)).view(u.shape[:-1])

    def risk(self, u: Tensor) -> Tensor:
        detour = (self.log_start(u) - self.prior.log_prior(u)).nan_to_num(torch.inf, torch.inf)
        return super().risk(u) + detour / self.beta[:, None]


def guided(target: Target, modes: Modes, earlier: Tensor) -> Guided:
    """`earlier` are draws (r, m, p) that may know of mass that the modes do not."""
    mean, chol = gaussian_of(earlier)
    lost = ~(mean.isfinite().all(1) & (chol.diagonal(dim1=1, dim2=2) > 0).all(1))
    mean[lost], chol[lost] = modes.mean[lost, 0], modes.chol[lost, 0]
    if not target.continuous:  # a step loss has islands near one another, which no climb finds
        wider = chol[:, None] * torch.tensor(SURROUNDINGS).double()[:, None, None]
        log_mass = modes.log_mass.amax(1, keepdim=True).clamp(min=-1e299).expand(wider.shape[:2])
        around = mean[:, None].expand(wider.shape[:3])
        modes = modes.beside(replace(modes, mean=around, chol=wider, log_mass=log_mass))
    # Laplace's masses can be far out, so half of the modes' share is dealt evenly.
    used = (modes.log_mass > -1e300).double()
    shares = modes.log_mass.softmax(1) + used / used.sum(1, keepdim=True)
    rest = torch.tensor([EARLIER_DRAWS, PRIOR]).double().expand(len(target), -1)
    shares = torch.cat([shares * (1 - rest.sum(1, keepdim=True)) / 2, rest], 1)
    mean = torch.cat([modes.mean, mean[:, None]], 1)
    chol = torch.cat([modes.chol, chol[:, None]], 1)
    parts = {part.name: getattr(target, part.name) for part in fields(Target)}
    return Guided(**parts, guide=Mixture(target.prior, mean, chol, shares))
