"""What the framework knows of a mixer whose code is written for another library."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import numpy as np

from atrpp_jax.models.mixer import Mixer


class TranslatedMixer(Mixer):
    """A mixer that runs a translation of its author's code."""

    @property
    def replays_inputs(self) -> bool:
        """Whether that code has no carry.

        The carry here is then all earlier inputs, and says nothing of how the mixer remembers them.
        """
        raise NotImplementedError

    @nn.nowrap
    def mistranslation(self, variables: Any, x: np.ndarray) -> str | None:
        """How it would not start, train or evaluate as its author means, with a remedy."""
        raise NotImplementedError


def hides_its_state(mixers: tuple[Mixer, ...]) -> bool:
    """Whether the carry of a model with these mixers is no measure of what it stores."""
    return any(isinstance(mixer, TranslatedMixer) and mixer.replays_inputs for mixer in mixers)
