"""Tools to take a model apart in a notebook."""
