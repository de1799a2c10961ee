"""Concentration rates of Gibbs, tempered and variational posteriors."""
