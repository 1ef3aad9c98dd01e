"""Layers in the styles in which people write them in PyTorch. None is adapted to the translator."""
