"""What training minimises.

A prior is learnt on a VAE objective: the reconstruction loss plus beta times a KL in latent space.
A posterior N(mu, s^2 I) over the weights is learnt on a PAC-Bayes bound, in which it pays its KL
to the prior N(w0, sigma^2 I). Encoder and decoder each have their own sigma, and either one s
each or one for every weight. Source, unless another is named: "On PAC-Bayesian reconstruction
guarantees for VAEs", sections 2 to 4.

Any function here also takes a leading axis of models. Pairs are (encoder, decoder).
"""

import math

import torch
from torch import Tensor

LARGEST_LOSS = 1 - 1e-6  # in the product; one image at 1 would make every gradient infinite


def marginal_rate(z: Tensor, mean: Tensor, log_sd: Tensor, images: int) -> Tensor:
    """log q(z_i) - log p(z_i) for each image, whose mean estimates KL(q(z) || p(z)).

    q(z) is the average of q(z|x) over all N `images` (Hoffman and Johnson, "ELBO surgery"). The
    batch estimates it without bias: q(z_i|x_i) has weight 1/N and the B - 1 others share the rest.
    """
    batch = z.shape[-2]
    standardised = (z.unsqueeze(-2) - mean.unsqueeze(-3)) * (-log_sd).exp().unsqueeze(-3)
    log_q = -standardised.square().sum(-1) / 2 - log_sd.sum(-1).unsqueeze(-2)  # (i, j)
    own, other = -math.log(images), math.log((images - 1) / (images * (batch - 1)))
    log_weights = other + (own - other) * torch.eye(batch, dtype=z.dtype, device=z.device)
    return (log_q + log_weights).logsumexp(-1) + z.square().sum(-1) / 2


def log_density_ratio(z: Tensor, noise: Tensor, log_sd: Tensor) -> Tensor:
    """log q(z|x) - log p(z) at z = mean + sd * noise. Its expectation is the rate."""
    return ((z.square() - noise.square()) / 2 - log_sd).sum(-1)


def importance_weighted(losses: Tensor, ratios: Tensor, beta: Tensor | float) -> Tensor:
    """-log mean_k p(x|z_k) (p(z_k)/q(z_k|x))^beta, over a last axis of K draws for each image.

    At beta = 1 its expectation falls from the negative ELBO towards -log p(x) as K grows (Burda,
    Grosse and Salakhutdinov, "Importance weighted autoencoders").
    """
    return math.log(losses.shape[-1]) - (-losses - beta * ratios).logsumexp(-1)


def noise_kl(stretch: Tensor) -> Tensor:
    """KL(N(0, s^2) || N(0, sigma^2)) for each `stretch` = log(s/sigma)."""
    log_ratio = 2 * stretch
    return (torch.expm1(log_ratio) - log_ratio) / 2


def bound_objective(name: str, losses: Tensor, kl: Tensor, n: Tensor, delta: Tensor) -> Tensor:
    """A PAC-Bayes bound on the risk, from a batch's `losses` in [0, 1] and the pair `kl`.

    With R the mean loss, n the size of the bound set and c(KL) = (KL + log(2 sqrt(n)/delta))/(2n):

    - "two-roots" (Theorem 3.1): R + sqrt(c(KL_encoder)) + sqrt(c(KL_decoder))
    - "mcallester" (Theorem 2.1): R + sqrt(c(KL))
    - "quadratic" (Theorem 2.2): (sqrt(c(KL)) + sqrt(R + c(KL)))^2
    - "product": 1 - exp(mean log(1 - loss) - (KL + log(1/delta))/n)
    """
    if name == "product":
        log_kept = torch.log1p(-losses.clamp(max=LARGEST_LOSS)).mean(-1)
        return -torch.expm1(log_kept - (kl.sum(-1) - delta.log()) / n)
    risk = losses.mean(-1)
    confidence = (2 * n.sqrt() / delta).log()
    if name == "two-roots":
        return risk + ((kl + confidence[..., None]) / (2 * n[..., None])).sqrt().sum(-1)
    complexity = (kl.sum(-1) + confidence) / (2 * n)
    if name == "mcallester":
        return risk + complexity.sqrt()
    if name == "quadratic":
        return (complexity.sqrt() + (risk + complexity).sqrt()).square()
    raise ValueError(f"{name!r} is not a PAC-Bayes objective")
