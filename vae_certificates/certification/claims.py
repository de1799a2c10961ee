"""From losses and divergences to itemised claims, in nats per image. No network is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gibbsvi import bounds

Losses = NDArray[np.float64]

_OF_EACH_LOSS = {"product": bounds.product, "betting": bounds.betting}
_OF_THE_MEAN: dict[str, Callable[[float, float, int, float], float]] = {
    "kl": bounds.kl_single_draw,
    "renyi": bounds.renyi,
    "averaged": bounds.averaged,
}
COMPLEXITY_NAMES = {
    "kl": "log-ratio r",
    "product": "log-ratio r",
    "betting": "log-ratio r",
    "renyi": "Rényi divergence 2K",
    "averaged": "KL divergence",
}


def bound_in_nats(
    bound: str, losses: Losses, complexity: float, delta: float, loss_range: float
) -> float:
    """One bound on the expected loss of a new image, rounded upward."""
    unit = losses / loss_range
    if bound in _OF_EACH_LOSS:
        value = _OF_EACH_LOSS[bound](unit, complexity, delta)
    else:
        value = _OF_THE_MEAN[bound](float(unit.mean()), complexity, len(unit), delta)
    # The factor covers the rounding in the change of units and in the mean.
    return min(value * loss_range * (1 + 2.0**-45), loss_range)


def losses_key(bound: str) -> str:
    """The array of evidence.npz on which a bound rests."""
    return "averaged_losses" if bound == "averaged" else "losses"


def claim(
    bound: str, evidence: Mapping[str, Any], facts: Mapping[str, Any], delta: float
) -> dict[str, Any]:
    """A certificate and its terms, from a certificate's `evidence` and its other fields.

    The terms add up: the mean loss; the sampling term, which is what the bound would add for a
    network chosen without these images; and the complexity term, which is the rest. The hold-out
    bound is the same bound for the unperturbed prior network, at the same delta.
    """
    losses, loss_range = evidence[losses_key(bound)], facts["loss_range"]
    of_draw = bound not in ("renyi", "averaged")
    others = {"renyi": 2 * facts["distance"], "averaged": facts["stochastic_kl"]}
    complexity = facts["log_ratio"] if of_draw else others[bound]
    certificate = bound_in_nats(bound, losses, complexity, delta, loss_range)
    unmoved = bound_in_nats(bound, losses, 0.0, delta, loss_range)
    empirical = math.fsum(losses) / len(losses)
    holdout_bound = bound if of_draw else "kl"
    return {
        "bound": bound,
        "certificate_nats": certificate,
        "empirical_nats": empirical,
        "sampling_nats": unmoved - empirical,
        "complexity_nats": certificate - unmoved,
        "complexity": complexity,
        "delta": delta,
        "prior_holdout_nats": bound_in_nats(
            holdout_bound, evidence["prior_losses"], 0.0, delta, loss_range
        ),
        "certifies": "stochastic network" if bound == "averaged" else "drawn network",
    }
