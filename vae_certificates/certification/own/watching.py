"""Running a user's module with its random numbers known, and watching what it computes.

PyTorch lets a *function mode* stand between a module and every torch function that it calls. Two
are used here. One replaces normal draws by fixed numbers, and notes which tensors are handed to a
loss. The other drives a decoder's last sigmoid or tanh to its two limits.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vae_certificates.certification.own.whole import DECODERS, tensors_in

_SQUASHES = ("sigmoid", "expit", "tanh", "hardtanh", "hardsigmoid", "clamp", "clip")
_ERRORS = ("mse_loss", "l1_loss")
_LOSSES = ("binary_cross_entropy_with_logits", "binary_cross_entropy", *_ERRORS)
_FAR = 1e4
DECODED = "decoded"  # begins the path of what a decoder returned within `forward`
# These end the path of what an error compares with the pixels on [0, 1], or with anything else.
AGAINST_UNIT, AGAINST_OTHER = "<error on unit scale>", "<error against others>"


def known_noise(shape: torch.Size, strength: float) -> Tensor:
    """The numbers that stand in for a standard normal draw."""
    draws = torch.randn(math.prod(shape), generator=torch.Generator().manual_seed(0))
    return strength * draws.reshape(shape)


class KnownNoise(TorchFunctionMode):
    """Normal draws are `known_noise`, and dropout drops nothing."""

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength
        self.scored: list[tuple[str, Tensor, Tensor]] = []  # each loss function and its arguments

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name in _LOSSES and len(args) > 1:
            self.scored.append((name, args[0].clone(), args[1].clone()))
        result = func(*args, **kwargs)
        if name in ("randn", "randn_like"):
            result.copy_(known_noise(result.shape, self.strength))
        elif name in ("normal", "normal_"):
            given = dict(zip(("mean", "std"), args[name == "normal_" :], strict=False)) | kwargs
            noise = known_noise(result.shape, self.strength)
            result.copy_(given.get("mean", 0) + given.get("std", 1) * noise)
        return result


class ForwardPass:
    """A module's own `forward` on a few images, in whichever of the usual ways it takes them."""

    def __init__(self, model: nn.Module, inputs: list[Tensor], unit: Tensor) -> None:
        """`inputs` are the images in each shape to try, and `unit` is them on the scale [0, 1]."""
        self.passed, self.unit = inputs[0], unit
        self.model, self.failure = model, "it has no `forward`"
        self.call: Callable[[], Any] | None = None
        self.decoder_takes: tuple[int, ...] | None = None  # one latent's shape, once it has run
        self._passes: dict[tuple[float, bool], dict[str, Tensor]] = {}
        if inspect.getattr_static(model, "forward") is nn.Module.forward:
            return
        options = {}
        with suppress(ValueError, TypeError):  # diffusers decodes the mean unless it is told
            if "sample_posterior" in inspect.signature(model.forward).parameters:
                options = {"sample_posterior": True}

        def run(x: Tensor, in_a_dict: bool = False) -> Any:  # pythae's take a dict
            return model({"data": x.clone()} if in_a_dict else x.clone(), **options)

        calls = [*(partial(run, x) for x in inputs), partial(run, inputs[0], in_a_dict=True)]
        for number, call in enumerate(calls):
            try:
                with KnownNoise(0):
                    call()
            except Exception as error:
                if not number:
                    self.failure = f"its `forward` failed on the images alone, with {error!r}"
            else:
                self.call = call
                return

    def tensors(self, strength: float, training: bool = False) -> dict[str, Tensor]:
        """What it returns, scores and decodes, by path. Those that vary even so are left out."""
        if (strength, training) not in self._passes:
            first, again = (self._once(strength, training) for _ in range(2))
            same = {k: v for k, v in first.items() if k in again and torch.equal(v, again[k])}
            self._passes[strength, training] = same
        return self._passes[strength, training]

    def _once(self, strength: float, training: bool) -> dict[str, Tensor]:
        if self.call is None:
            return {}
        decoded: dict[str, Any] = {}
        try:
            mode = KnownNoise(strength)
            with _sampling(self.model, training), self._recording(decoded), mode:
                returned = self.call()
        except Exception as error:
            self.failure = f"its `forward` failed with {error!r}"
            return {}
        found = tensors_in({"returned": returned})
        for number, arguments in enumerate(mode.scored):
            ending, scored = self._what_is_scored(*arguments)
            found[f"{number}.{ending}"] = scored
        return found | {f"{DECODED}.{path}": each for path, each in decoded.items()}

    def _what_is_scored(self, name: str, first: Tensor, second: Tensor) -> tuple[str, Tensor]:
        """An error shows that outputs are pixels only if it compares them with those passed."""
        if name not in _ERRORS:
            return f"<{name}>", first
        for ending, pixels in ((f"<{name}>", self.passed), (AGAINST_UNIT, self.unit)):
            for scored, target in ((first, second), (second, first)):
                if _same_values(target, pixels):
                    return ending, scored
        return AGAINST_OTHER, first

    @contextmanager
    def _recording(self, decoded: dict[str, Tensor]) -> Iterator[None]:
        """Note what the decoder returns, for a `forward` that gives back nothing but its loss."""

        def record(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], Tensor):
                self.decoder_takes = tuple(args[0].shape[1:])
            result = method(*args, **kwargs)
            decoded.update({k: v.clone() for k, v in tensors_in({name: result}).items()})
            return result

        with ExitStack() as restore:
            for name in DECODERS:
                found = getattr(self.model, name, None)
                owner, key = (
                    (found, "forward") if isinstance(found, nn.Module) else (self.model, name)
                )
                if callable(found) and key not in vars(owner):
                    vars(owner)[key] = partial(record, name, getattr(owner, key))
                    restore.callback(vars(owner).pop, key)
            yield


def _same_values(found: Tensor, pixels: Tensor) -> bool:
    """In any layout."""
    theirs, ours = (each.flatten().float().sort().values for each in (found, pixels))
    rounding = 1e-5 * ours.abs().max().item()
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=0, atol=rounding)


@contextmanager
def _sampling(model: nn.Module, training: bool) -> Iterator[None]:
    """Many VAEs draw z only while `self.training`. Layers with statistics are not told."""
    own = [
        layer
        for layer in model.modules()
        if training and not layer.training and not hasattr(layer, "running_mean")
        if not type(layer).__module__.startswith("torch.nn")
    ]
    for layer in own:
        layer.training = True
    try:
        yield
    finally:
        for layer in own:
            layer.training = False


class _Driven(TorchFunctionMode):
    """Counts the squashing functions that are called, and gives the chosen one another input."""

    def __init__(self, chosen: int = 0, value: float = 0) -> None:
        super().__init__()
        self.chosen, self.value, self.count = chosen, value, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removeprefix("special_")
        if name.rstrip("_") in _SQUASHES and args:
            self.count += 1
            if self.count == self.chosen:
                given = args[0] if name.endswith("_") else torch.empty_like(args[0])
                args = given.fill_(self.value), *args[1:]
        return func(*args, **(kwargs or {}))


def limits_of(decode: Callable[[], Tensor]) -> tuple[float, float] | None:
    """The range that a decoder's last step confines its outputs to, if it does.

    With the input of the last squashing function at either extreme, all outputs are then equal.
    """
    with _Driven() as mode:
        decode()
    for chosen in range(mode.count, max(0, mode.count - 3), -1):  # a clamp may follow a sigmoid
        ends = []
        for value in (-_FAR, _FAR):
            with suppress(Exception), _Driven(chosen, value):
                ends.append(decode())
        if len(ends) == 2 and all(end.min() == end.max() for end in ends):
            low, high = sorted(end.max().item() for end in ends)
            if -_FAR / 2 < low < high < _FAR / 2:
                return low, high
    return None
