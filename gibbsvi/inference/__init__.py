"""Inference on batches of posteriors, one file for each method. `methods` names them."""
