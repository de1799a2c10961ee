"""PAC-Bayes bounds as plain functions of numbers.

Losses lie in [0, 1] unless a function takes `loss_range`. Every bound is rounded upward, so that
floating point never makes a guarantee look better than it is, and NaN raises ValueError.

    divergences   binary kl and its inverse, KL between Gaussians
    on_average    bounds on the risk averaged over a posterior
    single_draw   bounds on the risk of one draw from a posterior
    oracle        the bound on the excess risk under the prior-mass condition
    bernstein     the sharper ones under Bernstein's condition, plain and localised
"""

from gibbsvi.bounds.arithmetic import format_up
from gibbsvi.bounds.bernstein import bernstein_excess
from gibbsvi.bounds.divergences import binary_kl, gaussian_kl, kl_inverse
from gibbsvi.bounds.on_average import averaged, catoni, kl_bound, mcallester, quadratic
from gibbsvi.bounds.oracle import prior_mass_bound
from gibbsvi.bounds.single_draw import betting, kl_single_draw, product, renyi

__all__ = [
    "averaged",
    "bernstein_excess",
    "betting",
    "binary_kl",
    "catoni",
    "format_up",
    "gaussian_kl",
    "kl_bound",
    "kl_inverse",
    "kl_single_draw",
    "mcallester",
    "prior_mass_bound",
    "product",
    "quadratic",
    "renyi",
]
