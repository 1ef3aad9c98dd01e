"""The peers that `atrpp benchmark` times, in PyTorch. They are not installed with the package."""
