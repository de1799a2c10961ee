"""What the two kernels of a layer share: its description, its weights and their panels."""

from typing import NamedTuple

from vae_certificates.training.engines.compiled.writer import LANES, Array, Value

# Where a perceptron's scalars lie, in the array that its kernels read and add to.
NOISE, DROP_RATE, DROP_GAIN, STEP, EPSILON, PULL, DISTANCE, ALONG = SCALARS = range(8)

Panel = list[tuple[int, int]]  # the first column and the lanes of each of some adjacent vectors


class Layer(NamedTuple):
    """All that a kernel is specialised to. The bias is the row after the matrix."""

    batch: int
    inputs: int
    outputs: int
    noisy: bool  # the weights are position + noise * draws
    centred: bool  # ... + centre, and the KL pulls `position` towards zero


class Weights:
    """A layer's weights in this step. They are formed as they are read, and never stored whole."""

    def __init__(self, layer: Layer, arrays: list[Array], scalars: Array) -> None:
        self.layer, self.noise = layer, (scalars + NOISE).load()
        self.position, self.draws, self.centre = arrays
        self.streams = arrays[: 1 + layer.noisy + layer.centred]

    def load(self, place: Value, lanes: int) -> Value:
        value = (self.position + place).load(lanes)
        if self.layer.noisy:
            value += (self.draws + place).load(lanes) * self.noise
        return value + (self.centre + place).load(lanes) if self.layer.centred else value


def panels(width: int, most: int) -> list[Panel]:
    """A row's vectors, in even groups of at most `most`, which can stay in registers."""
    vectors = [(start, min(LANES, width - start)) for start in range(0, width, LANES)]
    count = -(-len(vectors) // most)
    ends = [len(vectors) * number // count for number in range(count + 1)]
    return [vectors[ends[number] : ends[number + 1]] for number in range(count)]
