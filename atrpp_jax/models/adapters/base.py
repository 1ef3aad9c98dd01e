"""What the adapters of NNX and Equinox share.

Each call builds the user's module anew inside the trace, and puts the trial's weights in it. The
first weights that it drew are then unused, and are never computed.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.models.layers import TRAINING
from atrpp_jax.models.mixer import Carry, mixer_options, stated_size
from atrpp_jax.models.translated import TranslatedMixer, arguments_of
from atrpp_jax.models.whole_sequence import Tokens, replay

Weights = dict[str, Any]  # Nested by the names of the module's attributes.

_OTHER_KEY = "other_key"  # A stream by which a check builds the module from another key.


class JaxModuleMixer(TranslatedMixer):
    """An adapter says how to build its library's module, read its weights, and call it.

    Attributes:
      library: The name under which the weights are kept.
    """

    is_jax: ClassVar[bool] = True
    library: ClassVar[str]

    def __call__(self, x: Tokens, carry: Carry) -> tuple[Tokens, Carry]:
        if self.replays_inputs:
            return replay(_over_the_whole, self, x, carry)
        return self.run(x, carry=carry)

    @nn.compact
    def run(self, x: Tokens, **carry: Carry) -> Any:
        """What the module returns. It is given a `carry` if it takes one."""
        weights = self.param(self.library, lambda key: self.weights_of(self.build(key)))
        stream = TRAINING if self.has_rng(TRAINING) else _OTHER_KEY
        key = self.make_rng(stream) if self.has_rng(stream) else jax.random.key(0)
        return self.call(weights, key, x, **carry)

    @property
    def replays_inputs(self) -> bool:  # type: ignore[override]
        """Whether the module's `__call__` lacks an argument named `carry`."""
        return "carry" not in arguments_of(_specimen(self.clone(parent=None, name=None)))

    @nn.nowrap
    def state_floats(self, length: int) -> int | None:
        """What the module says of its state."""
        return stated_size(_specimen(self.clone(parent=None, name=None)), length)

    @nn.nowrap
    def mistranslation(self, variables: Any, x: np.ndarray) -> str | None:
        """Only parameters are stored, so no output may depend on the constructor's key."""

        @partial(jax.jit, compiler_options=COMPILE_MODEL)
        def run(key: Array) -> Tokens:
            return self.apply(variables, x, None, rngs={_OTHER_KEY: key})[0]

        if not np.array_equal(run(jax.random.key(0)), run(jax.random.key(1))):
            return (
                "draws random numbers outside its parameters and outside training, which all "
                "seeds and layers would share; make that array a parameter"
            )
        return None

    @nn.nowrap
    def options(self) -> dict[str, Any]:
        """The constructor's arguments, as the config sets them."""
        return {name: getattr(self, name) for name in mixer_options(type(self))}

    @nn.nowrap
    def build(self, key: Array) -> Any:
        """A new module."""
        raise NotImplementedError

    @nn.nowrap
    def weights_of(self, module: Any) -> Weights:
        """The arrays that training changes."""
        raise NotImplementedError

    @nn.nowrap
    def call(self, weights: Weights, key: Array, x: Tokens, **carry: Carry) -> Any:
        """Builds a module from the key, gives it these weights, and calls it in this mode."""
        raise NotImplementedError


def _over_the_whole(mixer: JaxModuleMixer, x: Tokens) -> Any:
    return mixer.run(x)


@lru_cache(maxsize=256)
def _specimen(mixer: JaxModuleMixer) -> Any:
    """A module to ask about itself. Its arrays have shapes, and no values."""
    built = []
    jax.eval_shape(lambda: built.append(mixer.build(jax.random.key(0))))
    return built[0]
