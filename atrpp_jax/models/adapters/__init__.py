"""Mixers that are written in NNX or Equinox."""
