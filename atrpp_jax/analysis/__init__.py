"""Reads stored results, and turns them into tables, plots and a report."""

import lazy_loader

# `atrpp_jax.plots` and `atrpp_jax.stats` are looked up here, and imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["plots", "stats"])
