"""PyMC's samplers on our problems, users' PyMC models tempered, and draws for ArviZ."""
