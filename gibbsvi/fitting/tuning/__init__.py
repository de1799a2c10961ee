"""Rules that choose lam from the data, and what they share."""
