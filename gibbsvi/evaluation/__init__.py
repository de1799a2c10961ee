"""What a posterior is measured by: metrics, the population risk and the oracle bound."""
