"""LESS itself. This code takes tensors and returns tensors; it knows nothing of stores or schedulers."""
