"""The metrics by name. This module is light, so that reports can be rebuilt without torch."""

METRICS = {
    "excess_risk": "excess risk",
    "squared_distance": "squared distance to θ*",
    "variance": "posterior variance",
    "coverage": "coverage of 95% intervals",
    "mass_outside": "mass outside M·ε",
    "kl": "KL divergence from the truth",
    "renyi": "Rényi divergence of order λ",
    "hellinger": "squared Hellinger distance",
    "kl_to_posterior": "KL from the fit to the posterior",
    "objective": "excess PAC-Bayes objective",
}
NEED_THETA_STAR = ("squared_distance", "coverage", "objective")
NEED_LIKELIHOOD = ("kl", "renyi", "hellinger")
