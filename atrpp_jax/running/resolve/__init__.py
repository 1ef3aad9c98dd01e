"""From a config to its checked trials. Nothing here compiles, or reads a workdir."""
