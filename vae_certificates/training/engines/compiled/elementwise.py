"""What the dense kernels of both precisions do to one vector of units or of weights."""

from vae_certificates.training.engines.compiled.layer import (
    DISTANCE,
    DROP_GAIN,
    DROP_RATE,
    EXCESS,
    NOISE_PRICE,
    NOISE_PULL,
    PULL,
    Layer,
    Weights,
    adam,
)
from vae_certificates.training.engines.compiled.writer import LANES, Array, Value

FLAT_TANH = 10.0  # from here on it is 1 in float32


class Units:
    """A layer's outputs. With an `activation`, `slopes` gets its derivative, and the dropout's."""

    def __init__(self, activation: str | None, dropping: bool, arrays: list[Array]) -> None:
        self.activation, self.dropping = activation, dropping
        self.out, self.slopes, self.uniforms, scalars = arrays
        self.rate, self.gain = ((scalars + k).load() for k in (DROP_RATE, DROP_GAIN))
        self.streams = arrays[: 2 + dropping] if activation else arrays[:1]

    def finish(self, place: Value, value: Value) -> None:
        zero = value.code.zeros(value.lanes)
        if self.activation == "tanh":
            grown = (value.clamp(FLAT_TANH) * 2).exp()
            value = (grown - 1) / (grown + 1)
            slope = zero + 1 - value * value
        elif self.activation:
            slope = value.test(">", 0).choose(zero + 1, 0)
            value = value.test("<", 0).choose(zero, value)
        if self.activation and self.dropping:
            uniforms = (self.uniforms + place).load(value.lanes)
            kept = uniforms.test(">=", self.rate).choose(zero + self.gain, 0)
            value, slope = value * kept, slope * kept
        if self.activation:
            (self.slopes + place).store(slope)
        (self.out + place).store(value)


def kl_places(layer: Layer) -> list[int]:
    """The scalars that hold a layer's terms of the KL."""
    return [DISTANCE, EXCESS, NOISE_PRICE][: layer.centred + 2 * layer.per_weight]


def add_to(scalars: Array, places: list[int], sums: list[Value]) -> None:
    for place, total in zip(places, sums, strict=True):
        (scalars + place).store((scalars + place).load() + total.sum())


def draw(
    weights: Weights, start: Value, drawn: Array, lanes: int, number: Value, *sums: Value
) -> list[Value]:
    """Put a vector of the weights after `start` in `drawn`. `sums` are as in `kl_places`."""
    place = start + number * LANES
    value, position = weights.load(place, lanes), (weights.position + place).load(lanes)
    terms = [position * position]
    if weights.layer.per_weight:
        ratio = weights.ratio(place, lanes)
        excess = ratio * ratio - 1
        terms += [excess, excess * 0.5 - (weights.stretch + place).load(lanes)]
    (drawn + number * LANES).store(value)
    return [total + term.padded() for total, term in zip(sums, terms, strict=False)]


class Learner:
    """Adam on a layer's weights. The four `moments` are the position's and then the stretch's."""

    def __init__(self, weights: Weights, moments: list[Array], scalars: Array) -> None:
        self.weights, self.scalars = weights, scalars
        self.means = [weights.position, *moments[:2]]
        self.stretches = [weights.stretch, *moments[2:]]
        layer = weights.layer
        self.streams = self.means + [weights.draws] * layer.centred
        self.streams += self.stretches * layer.per_weight

    def move(self, place: Value, gradient: Value, along: Value) -> list[Value]:
        """`gradient` is the loss's in the drawn weights; `weight_noise.py` derives the noise's.

        A centred layer with one noise level adds gradient * draws to `along`.
        """
        weights, scalars, lanes = self.weights, self.scalars, gradient.lanes
        if weights.layer.centred:
            noisy = gradient * (weights.draws + place).load(lanes)
            if weights.layer.per_weight:
                ratio = weights.ratio(place, lanes)
                pull = (ratio * ratio - 1) * (scalars + NOISE_PULL).load()
                adam(self.stretches, place, noisy * ratio * weights.noise + pull, scalars)
            else:
                along += noisy.padded()
            gradient += (weights.position + place).load(lanes) * (scalars + PULL).load()
        adam(self.means, place, gradient, scalars)
        return [along]
