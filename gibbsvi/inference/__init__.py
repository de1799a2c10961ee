"""Inference on batches of posteriors, one file for each method. `catalogue` names them."""
