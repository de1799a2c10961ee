"""The kernel that turns the decoder's logits into losses and their derivatives."""

from collections.abc import Callable
from functools import cache

from vae_certificates.likelihoods import SATURATED
from vae_certificates.training.engines.compiled.writer import LANES, Value, Writer

FACTORS = 100  # each is at most 2, so float32 holds the product of this many


@cache
def pixel_kernel(batch: int, pixels: int, rule: str, limit: float) -> Callable[..., None]:
    """kernel(logits, x, error, losses), with the results of `Bernoulli.slopes`.

    A pixel's loss at logit t is max(t, 0) - x t + log(1 + exp(-|t|)). One log serves the product
    of many pixels' factors.
    """
    code = Writer(4)
    logits, x, error, losses = code.arrays

    def vector(place: Value, total: Value, product: Value, lanes: int = LANES) -> list[Value]:
        logit, pixel, zero = (
            (logits + place).load(lanes),
            (x + place).load(lanes),
            code.zeros(lanes),
        )
        edge = logit.clamp(limit)
        p, small = _sigmoid(edge)
        slope = (_sigmoid(logit.clamp(SATURATED))[0] if rule == "none" else p) - pixel
        if rule == "hard":
            slope = edge.test("!=", logit).choose(zero, slope)
        elif rule == "leaky":
            slope = ((edge - logit) * slope).test(">", 0).choose(zero, slope)
        (error + place).store(slope)
        linear = edge.test("<", 0).choose(zero, edge) - pixel * edge
        return [total + linear.padded(), product * (small.padded() + 1)]

    def image(number: Value) -> None:
        total = code.zeros(LANES)
        for start in range(0, pixels, FACTORS * LANES):
            whole, rest = divmod(min(FACTORS * LANES, pixels - start), LANES)
            first = number * pixels + start

            def step(k: Value, total: Value, product: Value, first: Value = first) -> list[Value]:
                return vector(first + k * LANES, total, product)

            total, product = code.loop(whole, step, total, code.zeros(LANES) + 1)
            if rest:
                total, product = vector(first + whole * LANES, total, product, rest)
            total += product.apply("log")
        (losses + number).store(total.sum())

    code.loop(batch, image)
    return code.finish()


def _sigmoid(logit: Value) -> tuple[Value, Value]:
    """The sigmoid, and exp(-|logit|)."""
    small = (logit.apply("fabs") * -1).exp()
    return logit.test("<", 0).choose(small, 1) / (small + 1), small
