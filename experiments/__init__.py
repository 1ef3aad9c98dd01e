"""Entry points and shipped configs, and the code that wires the library together."""

from pathlib import Path

# What `quickstart` stored, without its checkpoints. Open it with `atrpp_jax.load`.
EXAMPLE_RESULTS = Path(__file__).parent / "notebooks" / "results"
