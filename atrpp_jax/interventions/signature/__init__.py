"""Sig: the patches that a signature needs, and the components that they are reduced to."""
