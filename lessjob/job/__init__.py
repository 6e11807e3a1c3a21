"""Job files: their models, and how they are read."""
