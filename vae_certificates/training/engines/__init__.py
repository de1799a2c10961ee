"""The ways to take a training step. All give the same gradient, at different speeds."""
