"""What every method starts from and ends with: a problem, its prior, its target and its draws."""
