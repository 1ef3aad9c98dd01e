"""The peers that `atrpp benchmark` times, one in each file. They are not installed with us."""

import sys


def hide_fla() -> None:
    """For a CPU. `transformers` calls fla's GPU kernels on any device, if it can import them."""
    sys.modules["fla"] = None  # type: ignore[assignment]
