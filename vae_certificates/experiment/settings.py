"""The settings of one certified model, and which of them bear on it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gibbsvi.runs import InputError, check_choice, check_number
from vae_certificates.certification.identity import SPREADS
from vae_certificates.training import recipe

BOUNDS = ("kl", "renyi", "averaged", "product", "betting")
SMALLEST_SIGMA = 1e-6  # below it, float32 weights would round much of the noise away


_CHOICES = recipe.CHOICES | {
    "binarisation": ("dynamic", "static", "none"),
    "copies": ("drop", "keep"),
    "architecture": ("mlp", "conv"),
    "activation": ("relu", "tanh"),
    "objective_n": ("bound", "all"),
    "start": ("uniform", "clamped-normal"),
    "prior": ("beta-vae", "zero", "random"),
}
_SEED = {"low": 0, "high": 2**63 - 1, "integer": True}
_WIDTH = {"low": 1, "high": 16_384, "integer": True}
_SIGMA = {"low": 0, "high": 100}
_RANGES: dict[str, dict[str, Any]] = recipe.RANGES | {
    "size": {"low": 2, "integer": True},
    "hidden": _WIDTH,
    "latents": _WIDTH,
    "seed": _SEED,
    "split_seed": _SEED,
    "prior_fraction": {"low": 0, "high": 1, "low_open": True, "high_open": True},
    "baseline_fraction": {"low": 0, "high": 1, "low_open": True},
    "order": {"low": 0, "high": 1000, "integer": True},
    "prior_steps": recipe.RANGES["steps"],
    "posterior_steps": recipe.RANGES["steps"],
    "posterior_learning_rate": recipe.RANGES["learning_rate"],
    "posterior_dropout": recipe.RANGES["dropout"],
    "weight_noise": _SIGMA,
    "sigma": _SIGMA,
    "sigma_encoder": _SIGMA,
    "sigma_decoder": _SIGMA,
}
_OPTIONAL = ("size", "posterior_learning_rate", "sigma_encoder", "sigma_decoder")
_BETA_VAE = ("beta", "dropout", "learning_rate", "shift", "weight_noise", "clamp")
_POSTERIOR = ("posterior_learning_rate", "posterior_dropout", "attenuation")
# Settings that the first stored runs lack. At these defaults they stay out of a model's identity.
LATER_SETTINGS = recipe.LATER_FIELDS | {
    "activation": "relu",
    "objective_n": "bound",
    "baseline_fraction": 1,
}
_ANY_TRAINING = ("batch_size", "decay", "engine", "precision")


@dataclass(frozen=True, eq=False)
class Settings:
    """Those of one candidate. docs/vae-reference.md explains each setting."""

    dataset: Any = "binarized-mnist"
    test_images: Any = None
    size: int | None = None
    binarisation: str = "dynamic"
    copies: str = "drop"
    # The network
    architecture: str = "mlp"
    activation: str = "relu"
    hidden: int = 400
    latents: int = 50
    start: str = "uniform"
    model: Any = None
    seen: Any = None
    spread: str | None = None
    p_min: float = 0.005
    # Step 1: the prior
    prior: str = "beta-vae"
    prior_fraction: float = 0.5
    prior_steps: int = 250_000
    beta: float = 0.1
    dropout: float = 0.0
    learning_rate: float = 1e-3
    shift: int = 0
    shift_probability: float = 1.0
    weight_noise: float = 0.0
    clamp: str = "auto"
    # Step 2: the posterior
    objective: str = "two-roots"
    posterior_steps: int = 250_000
    posterior_learning_rate: float | None = None
    posterior_dropout: float = 0.0
    attenuation: float = 1.0
    attenuate: str = "distance"
    posterior_noise: str = "per-network"
    objective_n: str = "bound"
    zero_start: str = "random"
    baseline_fraction: float = 1.0
    # Step 3: the certificate
    bound: tuple[str, ...] = ("kl",)
    delta: float = 0.05
    sigma: float = 0.01
    sigma_encoder: float | None = None
    sigma_decoder: float | None = None
    # Both trainings
    batch_size: int = 100
    decay: str = "constant"
    engine: str = "auto"
    precision: str = "auto"
    seed: int = 0
    split_seed: int = 0
    order: int = 0

    def __post_init__(self) -> None:
        for name in KEYS:
            object.__setattr__(self, name, check_setting(name, getattr(self, name)))
        if self.posterior_learning_rate is None:
            # The paper's objectives keep its step size. The product bound pulls towards the prior
            # less than they do, and at that step size Adam's jitter alone would cost several nats.
            step_size = 1e-4 if self.objective == "product" else 1e-3
            object.__setattr__(self, "posterior_learning_rate", step_size)
        self._check_sigmas()
        if self.model is not None and self.seen is None:
            raise InputError(
                "A certificate is void if the model saw its images, so your own model needs "
                '`seen`: "none" if it is untrained or never saw any of these images (for early '
                "stopping or tuning either), else the indices of those it saw, or those images."
            )
        if self.model is not None and self.start != "uniform":
            raise InputError("`start` is for the built-in networks. Yours starts at its weights.")
        if self.model is not None and self.activation != "relu":
            raise InputError("`activation` is for the built-in networks. Yours has its own.")
        if self.model is None and self.seen is not None:
            raise InputError("`seen` describes your own `model`, and none is given.")
        if self.model is None and self.spread not in (None, "log-sd"):
            raise InputError("`spread` describes your own `model`, and none is given.")

    def _check_sigmas(self) -> None:
        if any(0 < sigma < SMALLEST_SIGMA for sigma in self.sigmas):
            raise InputError(f"sigma must be 0 or at least {SMALLEST_SIGMA:g}: {self.sigmas}.")
        if 0 in self.sigmas and self.second_steps:
            raise InputError(
                "sigma = 0 certifies the prior itself, so it needs posterior_steps = 0 and "
                "cannot be used for a baseline."
            )

    @property
    def sigmas(self) -> tuple[float, float]:
        """The prior's standard deviations for the encoder and the decoder."""
        encoder, decoder = self.sigma_encoder, self.sigma_decoder
        return (
            self.sigma if encoder is None else encoder,
            self.sigma if decoder is None else decoder,
        )

    @property
    def is_baseline(self) -> bool:
        """Whether this is a plain beta-VAE, whose prior is its starting point."""
        return self.objective in recipe.PRIOR_OBJECTIVES

    @property
    def starts_clamped(self) -> bool:
        """Whether `start` replaces the initial weights. A data-free prior sets its own."""
        return self.start == "clamped-normal" and (self.is_baseline or self.prior == "beta-vae")

    @property
    def learns_prior(self) -> bool:
        """Whether step 1 trains a network."""
        return self.prior == "beta-vae" and not self.is_baseline and self.prior_steps > 0

    @property
    def first_steps(self) -> int:
        """Steps taken on the prior's images."""
        return self.prior_steps if self.learns_prior else 0

    @property
    def second_steps(self) -> int:
        """Steps taken on all the images. A baseline gets both budgets."""
        return self.posterior_steps + (self.prior_steps if self.is_baseline else 0)

    def in_effect(self) -> dict[str, Any]:
        """The settings that bear on this model, as JSON. Candidates that agree on them are one."""
        names = {"p_min", "bound", "delta", "seed", "prior_steps", "posterior_steps"}
        if self.copies == "keep":
            names.add("copies")
        if self.model is None:
            names |= {"architecture", "hidden", "latents"}
        if self.spread not in (None, "log-sd"):
            names.add("spread")
        if self.starts_clamped:
            names.add("start")
        if not self.is_baseline:
            names.add("prior")
        if self.learns_prior:
            names |= {"prior_fraction", "split_seed"}
        if self.learns_prior or self.is_baseline:
            names |= {*_BETA_VAE, *_ANY_TRAINING, *(["shift_probability"] if self.shift else [])}
        if self.is_baseline:
            names.add("objective")
        elif self.posterior_steps:
            names |= {"objective", *_POSTERIOR, *_ANY_TRAINING}
        later = later_settings_for({name: getattr(self, name) for name in names})
        names |= {name for name in later if getattr(self, name) != LATER_SETTINGS[name]}
        if "baseline_fraction" in names:
            names.add("split_seed")
        return {name: getattr(self, name) for name in KEYS if name in names} | {
            "prior_steps": self.first_steps,
            "posterior_steps": self.second_steps,
            "bound": list(self.bound),
            "sigma_encoder": self.sigmas[0],
            "sigma_decoder": self.sigmas[1],
        }


KEYS = tuple(field.name for field in fields(Settings))


def later_settings_for(settings: Mapping[str, Any]) -> list[str]:
    """Which of the LATER_SETTINGS bear on a model that has these others in effect."""
    posterior = "attenuation" in settings
    bears = {
        "activation": "architecture" in settings,
        "posterior_noise": posterior,
        "objective_n": posterior,
        "attenuate": posterior and settings["attenuation"] < 1,
        "zero_start": posterior and settings["prior"] == "zero",
        "baseline_fraction": settings.get("objective") in recipe.PRIOR_OBJECTIVES,
    }
    return [name for name in LATER_SETTINGS if bears[name]]


def check_setting(name: str, value: Any) -> Any:
    """One setting's value in its canonical spelling, or InputError."""
    if name == "bound":
        names = value if isinstance(value, list | tuple) else [value]
        if not names:
            raise InputError(f"bound is an empty list. Choose from: {', '.join(BOUNDS)}.")
        return tuple(dict.fromkeys(check_choice("bound", each, BOUNDS) for each in names))
    if name == "spread" and value is not None:
        return check_choice(name, value, SPREADS)
    if name in _CHOICES:
        return check_choice(name, value, _CHOICES[name])
    if name in _RANGES and not (value is None and name in _OPTIONAL):
        return check_number(name, value, **_RANGES[name])
    return value
