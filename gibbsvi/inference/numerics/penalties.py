"""Divergences from q = N(mean, chol chol^T) to a Gaussian prior, batched and differentiable."""

import torch
from torch import Tensor

from gibbsvi.core.prior import log_det, whiten

Gaussian = tuple[Tensor, Tensor]


def _relative(q: Gaussian, prior: Gaussian) -> Gaussian:
    """q in the coordinates where the prior is standard normal."""
    return whiten(q[0], *prior), torch.linalg.solve_triangular(prior[1], q[1], upper=False)


def kl(q: Gaussian, prior: Gaussian) -> Tensor:
    mean, chol = _relative(q, prior)
    squares = mean.square().sum(-1) + chol.square().sum((-2, -1))
    return (squares - mean.shape[-1]) / 2 - log_det(chol)


def renyi(q: Gaussian, prior: Gaussian, order: float) -> Tensor:
    """log(integral of q^order prior^(1 - order)) / (order - 1); infinite where q is too wide."""
    mean, chol = _relative(q, prior)
    identity = torch.eye(mean.shape[-1], dtype=mean.dtype)
    blend = order * identity + (1 - order) * chol @ chol.mT
    finite = torch.linalg.cholesky_ex(blend.detach()).info == 0
    root = torch.linalg.cholesky(torch.where(finite[:, None, None], blend, identity))
    distance = torch.linalg.solve_triangular(root, mean[..., None], upper=False).square()
    value = order / 2 * distance.sum((-2, -1)) - log_det(root) / (order - 1) - log_det(chol)
    return value.masked_fill(~finite, torch.inf)


def chi_squared(q: Gaussian, prior: Gaussian) -> Tensor:
    return renyi(q, prior, 2.0).expm1()


def wasserstein(q: Gaussian, prior: Gaussian) -> Tensor:
    """The squared 2-Wasserstein distance."""
    overlap = torch.linalg.svdvals((prior[1].mT @ q[1]).nan_to_num(0, 0, 0)).sum(-1)
    spread = q[1].square().sum((-2, -1)) + prior[1].square().sum()
    return (q[0] - prior[0]).square().sum(-1) + spread - 2 * overlap
