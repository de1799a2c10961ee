"""The methods by name. From outside the package, `METHODS[method.name] = method` adds one."""

from gibbsvi.inference import discrepancy, exact, generalised, mcmc, smc, vi
from gibbsvi.inference.pymc.method import PYMC

_BUILT_IN = (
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
METHODS = {method.name: method for method in _BUILT_IN}
