"""The methods by name. Code outside the package registers its own by `METHODS.add(method)`."""

from gibbsvi.core.registry import Registry
from gibbsvi.inference import discrepancy, exact, generalised, mcmc, smc, vi
from gibbsvi.inference.pymc.method import PYMC

METHODS = Registry(
    "method",
    exact.EXACT,
    smc.SMC,
    mcmc.MCMC,
    PYMC,
    *vi.ORDINARY,
    generalised.RENYI,
    generalised.CHI_SQUARED,
    generalised.WASSERSTEIN,
    discrepancy.INCLUSIVE_KL,
    discrepancy.RENYI,
)
