"""How a user's mixer differs between training and evaluation, found by tracing it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import errors as flax_errors

from atrpp_jax.errors import bad_value
from atrpp_jax.models import programs
from atrpp_jax.models.layers import STREAMS, TRAINING
from atrpp_jax.models.mixer import Mixer

DROPOUT_REMEDY = "write nn.Dropout(rate, deterministic=not self.has_rng('dropout'))"

_LENGTH = 8
_COLLECTION_ERRORS = (
    flax_errors.ScopeCollectionNotFound,
    flax_errors.ScopeVariableNotFoundError,
    flax_errors.ModifyScopeVariableError,
)


@lru_cache(maxsize=1024)
def check_needs(name: str, mixer: Mixer) -> None:
    """Refuses a mixer that needs more than parameters and a carry, or returns other things."""
    try:
        returned = jax.eval_shape(lambda key: _run(mixer, key, ()), _key())
    except _COLLECTION_ERRORS as error:
        variables = jax.eval_shape(lambda key: mixer.init(key, _inputs(mixer), None), _key())
        others = " and ".join(sorted(variables.keys() - {"params"})) or "a collection"
        remedy = (
            f"this mixer keeps variables in {others}, and only params is trained and stored; "
            "put state in the carry, and fixed arrays in constants"
        )
        raise bad_value("model.name", name, remedy) from error
    except flax_errors.ScopeParamShapeError as error:
        remedy = (
            "this mixer sizes a parameter by the length of its input, which varies; size it by "
            "a longest length, and slice it"
        )
        raise bad_value("model.name", name, remedy) from error
    except flax_errors.InvalidRngError as error:
        remedy = f"this mixer draws random numbers outside training; {DROPOUT_REMEDY}"
        raise bad_value("model.name", name, remedy) from error
    except ValueError as error:
        if '"deterministic" must be passed' not in str(error):
            raise
        remedy = f"this mixer does not say when its dropout acts; {DROPOUT_REMEDY}"
        raise bad_value("model.name", name, remedy) from error
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if not is_pair or getattr(returned[0], "shape", None) != (1, _LENGTH, mixer.config.width):
        remedy = "this mixer must return (y, carry), where y has the shape of x, or take x alone"
        raise bad_value("model.name", name, remedy)
    if jnp.issubdtype(returned[0].dtype, jnp.complexfloating):
        remedy = "this mixer's y is complex, and the residual stream is real; return y.real"
        raise bad_value("model.name", name, remedy)


@lru_cache(maxsize=1024)
def has_own_dropout(mixer: Mixer) -> bool:
    """Whether it draws on a stream of random numbers that the backbone's settings do not open."""

    def program(streams: tuple[str, ...]) -> programs.Digest:
        return programs.digest(lambda key: _run(mixer, key, streams), _key())

    return program(STREAMS) != program((TRAINING,) if mixer.config.differs_in_training else ())


@lru_cache(maxsize=1024)
def idle_dropout(mixer: Mixer) -> list[str]:
    """The paths of its modules that have a dropout rate, and drop nothing in training."""
    idle: dict[str, bool] = {}

    def watch(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if not isinstance(module, nn.Dropout | nn.MultiHeadDotProductAttention):
            return call(*args, **kwargs)
        rate = module.rate if isinstance(module, nn.Dropout) else module.dropout_rate
        if rate and not module.is_initializing() and context.method_name == "__call__":
            by_position = args[1:2] if isinstance(module, nn.Dropout) else ()
            is_off = any([module.deterministic, kwargs.get("deterministic"), *by_position])
            idle["/".join(module.path)] = is_off
        return call(*args, **kwargs)

    with nn.intercept_methods(watch):
        trace_training(mixer)
    return [path for path, is_off in idle.items() if is_off]


def trace_training(mixer: Mixer, mutable: Any = False) -> Any:
    """Runs its Python code as training does, and gives the shapes of what `apply` returns."""
    return jax.eval_shape(lambda key: _run(mixer, key, STREAMS, mutable), _key())


def _run(mixer: Mixer, key: Any, streams: tuple[str, ...], mutable: Any = False) -> Any:
    x = _inputs(mixer)
    params = nn.meta.unbox(mixer.init(key, x[:, :2], None).get("params", {}))
    rngs = dict.fromkeys(streams, key)
    return mixer.apply({"params": params}, x, None, rngs=rngs, mutable=mutable)


def _inputs(mixer: Mixer) -> Any:
    return jnp.ones((1, _LENGTH, mixer.config.width))


def _key() -> Any:
    return jax.eval_shape(jax.random.key, 0)
