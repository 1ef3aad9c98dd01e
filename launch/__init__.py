"""Starts `experiments.run` in local processes, on Slurm, or on Cloud TPU."""
