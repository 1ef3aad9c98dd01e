"""Optimisers, the pmap'd training step, evaluation and checkpoints."""
