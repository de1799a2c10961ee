"""What a problem is: a loss, a prior and, for studies, a source of data."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.estimators import ClosedForms, make_target
from gibbsvi.core.losses.checks import check_loss
from gibbsvi.core.prior import Prior
from gibbsvi.core.target import Target
from gibbsvi.runs import InputError, check_number


@dataclass(frozen=True, eq=False)
class Problem:
    """The Gibbs posterior, proportional to exp(-lam * sum_i loss(theta, x_i)) * prior(theta).

    Args:
        loss: (theta of shape (p,), data of shape (n, k)) -> n losses, in torch, on float64.
        prior: a continuous torch distribution over theta.
        simulate: (numpy Generator, n) -> n independent rows. Only studies need it.
        excess_risk: theta -> L(theta) - L(theta*). Estimated on a large sample if omitted.
        loss_range: C, where every loss lies in [0, C]. Omit it for an unbounded loss.
        theta_star: the risk's minimiser. Estimated if omitted and a metric needs it.
        renyi: (theta, alpha) -> D_alpha(P_theta || P*). Giving it declares that the loss is the
            negative log-likelihood of a well-specified model.
        prior_mass: (c, d, r0), where prior(excess risk <= r) >= (r / c)^d for all r <= r0.
        continuous: whether the loss is continuous in theta. Detected if omitted.
        name: shown in reports.
    """

    loss: Callable[[Tensor, Tensor], Tensor]
    prior: torch.distributions.Distribution
    simulate: Callable[[np.random.Generator, int], Any] | None = None
    excess_risk: Callable[[Tensor], Any] | None = None
    loss_range: float | None = None
    _: KW_ONLY
    theta_star: Any = None
    renyi: Callable[[Tensor, float], Tensor] | None = None
    prior_mass: tuple[float, float, float] | None = None
    continuous: bool | None = None
    name: str = "custom"
    # Not an argument, so dataclasses.replace drops closed forms that would no longer be true.
    closed_forms: ClosedForms = field(default=ClosedForms(), init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("loss", "simulate", "excess_risk", "renyi"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "loss"):
                raise InputError(f"{name} must be a function, not {type(value).__name__}")
        if self.loss_range is not None:
            check_number("loss_range", self.loss_range, low=1e-300, high=1e150)
        if self.prior_mass is not None:
            if not isinstance(self.prior_mass, Sequence) or len(self.prior_mass) != 3:
                raise InputError("prior_mass must be three numbers, (c, d, r0)")
            for letter, number in zip(("c", "d", "r0"), self.prior_mass, strict=True):
                check_number(f"{letter} of prior_mass", number, low=1e-300, high=1e300)
        shape = self.free_prior.to_theta(self.free_prior.centre).shape
        if self.theta_star is not None:
            star = torch.atleast_1d(torch.as_tensor(self.theta_star, dtype=torch.float64))
            if star.shape != shape or not star.isfinite().all():
                raise InputError(f"theta_star must be {shape[0]} finite numbers, like a prior draw")
            object.__setattr__(self, "theta_star", star)

    @cached_property
    def free_prior(self) -> Prior:
        return Prior(self.prior)

    def check_loss(self, data: np.ndarray) -> bool:
        """Return whether the loss is continuous. Raise InputError if it breaks its contract."""
        return check_loss(self.loss, self.free_prior, data, self.loss_range, self.continuous)

    def target(self, data: np.ndarray, lam: float, continuous: bool, device: str = "cpu") -> Target:
        """The posteriors on a stack of data sets, (r, n, k)."""
        forms = self.closed_forms
        return make_target(self.loss, self.free_prior, forms, data, lam, continuous, device)

    def empirical_risk(self, theta: Any, data: Any) -> Tensor:
        """The mean loss at each theta (m, p), compiled where it can be.

        It has a gradient if theta asks for one, but no second derivative.
        """
        theta, like = torch.as_tensor(theta, dtype=torch.float64), self.free_prior
        if theta.shape[1:] != like.to_theta(like.centre).shape:
            raise InputError(f"theta must have shape (m, p), not {tuple(theta.shape)}")
        plain = Prior(torch.distributions.Normal(torch.zeros(theta.shape[1]), 1.0))  # u is theta
        # Closed forms are true only of rows like the problem's own, so this takes the loss itself.
        rows, slopes = as_data(data)[None], theta.requires_grad
        target = make_target(self.loss, plain, ClosedForms(), rows, 1.0, slopes, "cpu")
        return target.risk_blocks(theta[None], target.index)[0]


def with_closed_forms(problem: Problem, forms: ClosedForms) -> Problem:
    """Attach closed forms to a problem that has just been built."""
    object.__setattr__(problem, "closed_forms", forms)
    return problem


def as_data(data: Any, what: str = "data") -> np.ndarray:
    """One data set as a finite float64 array (n, k). A flat array is one column."""
    if isinstance(data, Tensor):
        data = data.detach().cpu()
    try:
        array = np.asarray(data, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be an array of numbers, of shape (n, k): {error}") from None
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or array.size == 0:
        raise InputError(f"{what} must have shape (n, k) with n, k >= 1, not {array.shape}")
    if not np.isfinite(array).all():
        row = int(np.flatnonzero(~np.isfinite(array).all(1))[0])
        raise InputError(f"{what} has a NaN or infinite value in row {row} (counting from 0)")
    return array


def simulate(problem: Problem, seed: int, n: int) -> np.ndarray:
    """The data set of size n that a seed names."""
    if problem.simulate is None:
        raise InputError("a study needs data: give the Problem a `simulate(rng, n)` function")
    data = as_data(problem.simulate(np.random.default_rng(seed), n), "the result of simulate")
    if len(data) != n:
        raise InputError(f"simulate(rng, {n}) returned shape {data.shape}; it must have {n} rows")
    return data
