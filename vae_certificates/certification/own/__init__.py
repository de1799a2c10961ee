"""A user's own encoder and decoder: what they return, and which images they have met."""
