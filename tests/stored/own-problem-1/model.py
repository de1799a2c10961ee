import kernels
import torch

import gibbsvi


def simulate(rng, n):
    return 0.5 + rng.standard_normal((n, 1))


def loss(theta, rows):
    return 1 - kernels.bump(rows[:, 0] - theta[0])


def loss_that_imports(theta, rows):
    from kernels import bump

    return 1 - bump(rows[:, 0] - theta[0])


prior = torch.distributions.Normal(torch.zeros(1), 1.0)
problem = gibbsvi.Problem(loss, prior, simulate=simulate, loss_range=1.0)
importing = gibbsvi.Problem(loss_that_imports, prior, simulate=simulate, loss_range=1.0)
