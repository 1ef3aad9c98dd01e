"""Takes the trials of an experiment from a config to a workdir."""
