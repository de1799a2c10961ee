"""PAC-Bayes reconstruction certificates for variational autoencoders."""
