"""From trained weights to a certificate: the draw, its losses, the claims, and checking them."""
