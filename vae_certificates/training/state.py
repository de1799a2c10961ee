"""The numbers that training changes, in flat buffers, and Adam's update of them.

A step is limited by its passes over memory. With all of a model's weights in one vector, adding
noise, measuring the KL and taking Adam's step are one pass each, for any engine.

Shapes: G models, N weights. Pairs are (encoder, decoder).
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from vae_certificates.devices import lasting_copy
from vae_certificates.model import VAE, clamped_normal_weights
from vae_certificates.training.objectives import noise_kl
from vae_certificates.training.recipe import Recipe

NEGLIGIBLE = 1e-30
ADAM_DECAYS, ADAM_EPSILON = (0.9, 0.999), 1e-8


class Layout:
    """Where each of a VAE's parameters lies in one vector: the encoder's, then the decoder's.

    With `transposed`, matrices lie as (inputs, outputs), the order that the fast step reads best.
    """

    def __init__(self, vae: VAE, transposed: bool) -> None:
        self.shapes = {name: parameter.shape for name, parameter in vae.named_parameters()}
        self.transposed = transposed
        self.lengths = [shape.numel() for shape in self.shapes.values()]
        self.size = sum(self.lengths)
        encoder = sum(parameter.numel() for parameter in vae.encoder.parameters())
        self.sizes = [encoder, self.size - encoder]

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """A new vector (N,), on the CPU."""
        parts = (tensors[name].detach().cpu() for name in self.shapes)
        return torch.cat([(part.t() if self.transposed else part).flatten() for part in parts])

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of a vector (N,), by name, in the parameters' own shapes."""
        parts = zip(self.shapes.items(), vector.split(self.lengths), strict=True)
        if self.transposed:
            return {name: part.view(shape[::-1]).t() for (name, shape), part in parts}
        return {name: part.view(shape) for (name, shape), part in parts}


class State:
    """The weights, noise levels and Adam moments of a stack of models.

    The weights' mean is `centre + position`. For a bound objective `centre` is the prior's, so
    `position` is the small difference that the KL measures, at full precision. For a prior
    objective there is no centre, and `position` is the weights.

    A bound objective also learns its noise s: as `rho` = log s for each of the pair, or as
    `stretch` = log(s/sigma) for each weight.
    """

    def __init__(
        self,
        vaes: Sequence[VAE],
        recipes: Sequence[Recipe],
        layout: Layout,
        device: torch.device,
    ) -> None:
        def setting(name: str) -> Tensor:
            values = [getattr(recipe, name) or 0 for recipe in recipes]
            return torch.tensor(values, dtype=torch.float32).to(device)

        self.recipe, self.layout = recipes[0], layout
        self.beta, self.dropout = setting("beta"), setting("dropout")  # (G,)
        self.n, self.delta = setting("n_bound"), setting("delta")  # (G,)
        self.attenuation = setting("attenuation")[:, None]  # (G, 1)
        whole = torch.tensor([[recipe.attenuate == "kl"] for recipe in recipes]).to(device)
        self.noise_attenuation = self.attenuation.where(whole, 1.0)  # (G, 1)
        self.sigma, self.weight_noise = setting("sigma"), setting("weight_noise")  # (G, 2)
        self.stiffness = self.attenuation / self.sigma.square()  # of the KL's pull, (G, 2)
        names = [recipe.objective for recipe in recipes]
        self.others = {  # the models with each objective but the first model's, (G,)
            name: torch.tensor([each == name for each in names]).to(device)
            for name in sorted(set(names) - {names[0]})
        }
        self.sizes = torch.tensor(layout.sizes, dtype=torch.float32).to(device)

        given = torch.stack([layout.flatten(dict(vae.named_parameters())) for vae in vaes])
        start = given.clone()
        for row, vae, recipe in zip(start, vaes, recipes, strict=True):
            if starts_at_random(vae, recipe):
                row.copy_(layout.flatten(clamped_normal_weights(vae, recipe.seed)))
        bound = self.recipe.trains_bound
        self.centre = lasting_copy(given, device) if bound else None
        self.position = lasting_copy(start - given if bound else start, device)  # (G, N)
        self.rho = self.sigma.log()  # (G, 2)
        self.stretch = lasting_copy(given, device).zero_() if self.recipe.per_weight else None

        self.learnt = [self.position]
        if bound:
            self.learnt.append(self.rho if self.stretch is None else self.stretch)
        self.gradients, self.first_moments, self.second_moments = (
            [lasting_copy(tensor, device).zero_() for tensor in self.learnt] for _ in range(3)
        )
        self.counts = [self.position.new_zeros(()) for _ in self.learnt]
        self.step_size = self.position.new_zeros(())

    def noise(self) -> Tensor:
        """The standard deviations of the weights, (G, 2), or their root mean squares."""
        if self.stretch is not None:
            counts = self.sizes.clamp(min=1)  # one of the pair may have no weights
            return self.sigma * (self.sums((2 * self.stretch).exp()) / counts).sqrt()
        return self.rho.exp() if self.recipe.trains_bound else self.weight_noise

    def noise_of_each(self, index: int) -> Tensor:
        """One model's s for each weight, (N,), if it learns them."""
        assert self.stretch is not None
        parts = zip(self.sigma[index], self.stretch[index].split(self.layout.sizes), strict=True)
        return torch.cat([sigma * stretch.exp() for sigma, stretch in parts])

    def sums(self, values: Tensor) -> Tensor:
        """From a number for each weight, (..., N), to their sum in each of the pair, (..., 2)."""
        return torch.stack([part.sum(-1) for part in values.split(self.layout.sizes, -1)], -1)

    def noise_price(self, learnt: Tensor) -> Tensor:
        """The part of the KL that `rho` or `stretch` costs, (G, 2)."""
        if self.stretch is None:
            return self.sizes * noise_kl(learnt - self.sigma.log())
        return self.sums(noise_kl(learnt))

    def kl(self, distance: Tensor, noise_price: Tensor) -> Tensor:
        """KL(N(mu, s^2) || N(w0, sigma^2)) for the pair, (G, 2), given `distance` = |mu - w0|^2."""
        return distance / (2 * self.sigma.square()) + noise_price

    def attenuated_kl(self, distance: Tensor, noise_price: Tensor) -> Tensor:
        """What the objective takes for the KL."""
        return self.kl(self.attenuation * distance, self.noise_attenuation * noise_price)

    def by_objective(self, formula: Callable[..., Tensor], losses: Tensor, kl: Tensor) -> Tensor:
        """formula(name, losses, kl, n, delta), in which each model has its own objective's name."""
        values = formula(self.recipe.objective, losses, kl, self.n, self.delta)
        for name, chosen in self.others.items():
            theirs = formula(name, losses, kl, self.n, self.delta)
            values = theirs.where(chosen[:, None] if values.ndim > 1 else chosen, values)
        return values

    def mean(self, index: int) -> Tensor:
        """One model's weights without noise, (N,)."""
        position = self.position[index]
        return position if self.centre is None else self.centre[index] + position

    def update(self) -> None:
        """One step of Adam along `gradients`, in a single pass over memory.

        The gradients are of objectives in nats per image. Those of a bound in [0, 1] are thousands
        of times smaller, and Adam's epsilon would damp many of them.
        """
        adam(
            self.learnt,
            self.gradients,
            self.first_moments,
            self.second_moments,
            [],
            self.counts,
            fused=True,
            capturable=self.position.is_cuda,
            lr=self.step_size,
            beta1=ADAM_DECAYS[0],
            beta2=ADAM_DECAYS[1],
            eps=ADAM_EPSILON,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

    def drop_negligible_moments(self) -> None:
        """Zero the moments of idle weights before they decay into slow denormal numbers.

        Once in a block of steps is enough, and leaves the process's floating-point mode alone.
        """
        large = 1 if self.stretch is None else 2
        for moment in (*self.first_moments[:large], *self.second_moments[:large]):
            torch.hardshrink(moment, NEGLIGIBLE, out=moment)

    def changing(self) -> list[Tensor]:
        """Every tensor that one step hands on to the next."""
        return [*self.learnt, *self.first_moments, *self.second_moments, *self.counts]

    def rows(self, index: int) -> dict[str, Tensor]:
        """Views of all that one model has learnt, by name."""
        groups = {
            "learnt": self.learnt,
            "first_moments": self.first_moments,
            "second_moments": self.second_moments,
        }
        return {
            f"{group}.{number}": tensor[index]
            for group, tensors in groups.items()
            for number, tensor in enumerate(tensors)
        }


def starts_at_random(vae: VAE, recipe: Recipe) -> bool:
    """Whether training starts from a clamped-normal draw instead of the network's own weights.

    With every weight zero, all hidden units are alike and no gradient reaches them. Only a
    posterior's noise tells them apart, so only a posterior may be asked to start there.
    """
    if recipe.trains_bound and recipe.zero_start == "zero":
        return False
    return recipe.steps > 0 and not any(parameter.any() for parameter in vae.parameters())
