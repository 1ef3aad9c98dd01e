"""Runs a mixer that is written in PyTorch as a JAX function."""
