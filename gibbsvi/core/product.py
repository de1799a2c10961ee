"""The chart of a prior by name: independent parts side by side, each in its own coordinates."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch import distributions as dist

from gibbsvi.core.charts import Chart, Map, chart_of


def flat_chart(prior: dist.Distribution) -> tuple[Chart, int]:
    """A chart of any shape as one of vectors, and u's size. Densities keep an axis of factors."""
    chart, shape = chart_of(prior), prior.batch_shape + prior.event_shape
    free = chart.sample(torch.Size([2])).shape[1:]

    def on_vectors(function: Map, inner: torch.Size) -> Map:
        def flat(x: Tensor) -> Tensor:
            result = function(x.reshape(x.shape[:-1] + inner))
            return result.reshape(*x.shape[:-1], result.shape[x.ndim - 1 :].numel())

        return flat

    flat = replace(
        chart,
        log_density=on_vectors(chart.log_density, free),
        sample=lambda size: chart.sample(size).double().reshape(*size, free.numel()),
    )
    if not chart.is_identity:
        to_theta, to_free = on_vectors(chart.to_theta, free), on_vectors(chart.to_free, shape)
        flat = replace(flat, to_theta=to_theta, to_free=to_free)
    if chart.gaussian is not None:
        mean, root = chart.gaussian
        factors = root.reshape(-1, *root.shape[-2:]) if root.ndim > mean.ndim else None
        root = root.reshape(-1) if factors is None else torch.block_diag(*factors)
        flat = replace(flat, gaussian=(mean.reshape(-1), root))
    return flat, free.numel()


def _gaussian(parts: Sequence[Chart]) -> tuple[Tensor, Tensor] | None:
    found = [part.gaussian for part in parts if part.gaussian is not None]
    if len(found) < len(parts):
        return None
    means, roots = zip(*found, strict=True)
    if all(root.ndim == 1 for root in roots):
        return torch.cat(means), torch.cat(roots)
    factors = (root.diag() if root.ndim == 1 else root for root in roots)
    return torch.cat(means), torch.block_diag(*factors)


def product(parts: Sequence[Chart], free_sizes: list[int], sizes: list[int]) -> Chart:
    """Flat charts side by side. The sizes are those of each one's u, and of its theta."""

    def joined(functions: list[Map], lengths: list[int]) -> Map:
        def whole(x: Tensor) -> Tensor:
            pairs = zip(functions, x.split_with_sizes(lengths, -1), strict=True)
            return torch.cat([function(part) for function, part in pairs], -1)

        return whole

    chart = Chart(
        joined([part.log_density for part in parts], free_sizes),
        lambda size: torch.cat([part.sample(size) for part in parts], -1),
        gaussian=_gaussian(parts),
        continuous=all(part.continuous for part in parts),
    )
    if all(part.is_identity for part in parts):
        return chart
    return replace(
        chart,
        to_theta=joined([part.to_theta for part in parts], free_sizes),
        to_free=joined([part.to_free for part in parts], sizes),
    )
