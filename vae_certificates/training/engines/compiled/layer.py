"""What the kernels of a layer share: its description, its weights, their panels and Adam."""

from typing import NamedTuple

from vae_certificates.training.engines.compiled.writer import LANES, Array, Value
from vae_certificates.training.state import ADAM_DECAYS

# Where a perceptron's scalars lie, in the array that its kernels read and add to.
SCALARS = range(11)
NOISE, DROP_RATE, DROP_GAIN, STEP, EPSILON, PULL, NOISE_PULL = SCALARS[:7]
DISTANCE, ALONG, EXCESS, NOISE_PRICE = SUMS = SCALARS[7:]
TILE = 5  # rows by vectors in a dense product: 25 sums, of the 32 registers of AVX-512
LONGEST_STRETCH = 80.0  # `Value.exp` goes no further

Panel = list[tuple[int, int]]  # the first column and the lanes of each of some adjacent vectors


class Layer(NamedTuple):
    """All that a kernel is specialised to. The bias is the row after the matrix."""

    batch: int
    inputs: int
    outputs: int
    noisy: bool  # the weights are position + noise * draws
    centred: bool  # ... + centre, and the KL pulls `position` towards zero
    per_weight: bool  # the draws are multiplied by exp(stretch)


class Weights:
    """A layer's weights in this step. They are formed as they are read, and never stored whole."""

    def __init__(self, layer: Layer, arrays: list[Array], scalars: Array) -> None:
        self.layer, self.noise = layer, (scalars + NOISE).load()
        self.position, self.draws, self.centre, self.stretch = arrays
        self.streams = arrays[: 1 + layer.noisy + layer.centred]

    def load(self, place: Value, lanes: int) -> Value:
        value = (self.position + place).load(lanes)
        if self.layer.noisy:
            noise = self.ratio(place, lanes) * self.noise if self.layer.per_weight else self.noise
            value += (self.draws + place).load(lanes) * noise
        return value + (self.centre + place).load(lanes) if self.layer.centred else value

    def ratio(self, place: Value, lanes: int) -> Value:
        """s/sigma, for a layer with an s for each weight."""
        return (self.stretch + place).load(lanes).clamp(LONGEST_STRETCH).exp()


def adam(arrays: list[Array], place: Value, gradient: Value, scalars: Array) -> None:
    """Move one vector. `arrays` are what is learnt, and its two moments."""
    step, epsilon = ((scalars + k).load() for k in (STEP, EPSILON))
    keep_first, keep_second = ADAM_DECAYS
    learnt, first, second = ((array + place).load(gradient.lanes) for array in arrays)
    first = first * keep_first + gradient * (1 - keep_first)
    second = second * keep_second + gradient * gradient * (1 - keep_second)
    learnt -= first * step / (second.apply("sqrt") + epsilon)
    for array, value in zip(arrays, (learnt, first, second), strict=True):
        (array + place).store(value)


def panels(width: int, most: int) -> list[Panel]:
    """A row's vectors, in even groups of at most `most`, which can stay in registers."""
    vectors = [(start, min(LANES, width - start)) for start in range(0, width, LANES)]
    count = -(-len(vectors) // most)
    ends = [len(vectors) * number // count for number in range(count + 1)]
    return [vectors[ends[number] : ends[number + 1]] for number in range(count)]
