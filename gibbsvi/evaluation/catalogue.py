"""The metrics by name. From outside the package, `METRICS[metric.name] = metric` adds one."""

from gibbsvi.evaluation import distances, energies, risks

BUILT_IN = (
    risks.EXCESS_RISK,
    distances.SQUARED_DISTANCE,
    distances.VARIANCE,
    distances.COVERAGE,
    distances.JOINT_COVERAGE,
    distances.INTERVAL_LENGTH,
    risks.MASS_OUTSIDE,
    *risks.DIVERGENCES,
    energies.KL_TO_POSTERIOR,
    energies.OBJECTIVE,
)
METRICS = {metric.name: metric for metric in BUILT_IN}
