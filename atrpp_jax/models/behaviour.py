"""What a user's mixer does, stored with its trial so that an edit never passes for the old code.

Three aspects are recorded: its initial weights, its outputs, and its gradients in training. Each
has a digest of its traced program, and a sketch of its values on fixed random inputs. The digests
settle most cases exactly. The values decide when the program was rewritten, by the user or by
another version of JAX.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from atrpp_jax.models import parameters, programs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.contract import perturbed
from atrpp_jax.models.layers import MAPS, training_streams
from atrpp_jax.models.mixer import Mixer

WEIGHTS, OUTPUTS, GRADIENTS = ASPECTS = ("initial weights", "outputs", "gradients")
TOLERANCE = 1e-4  # Of an array's size.

_OPTIMIZER = "optimizer"  # Which parameters get Muon and decay. It counts with the gradients.
_TRAINING = "training"
_SKETCH_SIZE = 8
_ROW_SCALES = (1.0, 3.0)  # The larger inputs reach more of its clips and gates.
_LONGEST_GRADIENT = 1024  # A gradient needs far more memory than the outputs.

# JAX's caches of traces are kept apart by the value of this context.
_tracing_round = jax.make_user_context(default_value=0)
_ROUNDS = itertools.count(1)

Record = dict[str, Any]  # By mixer and aspect: the digest's fields, and `values`.


class Change(enum.IntEnum):
    """How code differs from what it was, from the least to the most."""

    NONE = 0
    REWRITTEN = 1  # Another program, with the same values on the fixed inputs.
    EDITED = 2


class Training(NamedTuple):
    """The settings under which training runs other parts of a mixer, or runs them otherwise."""

    in_bfloat16: bool = False
    sharpens: bool = False


_PLAIN = Training()


def record(model: Backbone, training: Training = _PLAIN) -> Record:
    """Empty if all the model's mixers are shipped ones."""
    found = {}
    for name, mixer in model.own_mixers.items():
        probe = _probe_of(mixer, model, training)
        aspects = {
            aspect: {**probe.digest(aspect)._asdict(), "values": probe.values(aspect)}
            for aspect in ASPECTS
        }
        found[name] = {**aspects, _OPTIMIZER: parameters.overrides(mixer), _TRAINING: [*training]}
    return found


def changes(stored: Record, model: Backbone, aspects: Iterable[str] = ASPECTS) -> dict[str, Change]:
    """How each aspect of the present code differs from its record."""
    if stored.keys() != model.own_mixers.keys():  # A shipped mixer's name has changed hands.
        return dict.fromkeys(aspects, Change.EDITED)
    found = dict.fromkeys(aspects, Change.NONE)
    for name, mixer in model.own_mixers.items():
        probe = _probe_of(mixer, model, Training(*stored[name][_TRAINING]))
        for aspect in found:
            digest = probe.digest(aspect)._asdict()
            change = _change(aspect, stored[name][aspect], digest, partial(probe.values, aspect))
            found[aspect] = max(found[aspect], change)
        if GRADIENTS in found and stored[name][_OPTIMIZER] != parameters.overrides(mixer):
            found[GRADIENTS] = Change.EDITED
    return found


def agree(first: Record, second: Record) -> bool:
    """Whether two records of one model come from code that does the same."""
    if first.keys() != second.keys():
        return False
    for name in first:
        if first[name][_OPTIMIZER] != second[name][_OPTIMIZER]:
            return False
        trained_alike = first[name][_TRAINING] == second[name][_TRAINING]
        for aspect in ASPECTS if trained_alike else (WEIGHTS, OUTPUTS):
            ours, theirs = first[name][aspect], second[name][aspect]
            if _change(aspect, ours, theirs, partial(theirs.get, "values")) == Change.EDITED:
                return False
    return True


def present_outputs(model: Backbone) -> list[programs.Digest]:
    """Traced anew on every call, to notice a constant that is edited in a live notebook."""
    with _tracing_round(next(_ROUNDS)):
        probes = [_probe_of(mixer, model, _PLAIN) for mixer in model.own_mixers.values()]
        return [probe.digest(OUTPUTS) for probe in probes]


def _change(
    aspect: str, before: Mapping[str, Any], now: Mapping[str, Any], values: Callable[[], Any]
) -> Change:
    """`values` may need compiling, so it is called only if the digests cannot tell."""
    if before["whole"] == now["whole"] and now["is_complete"]:
        return Change.NONE
    if before["operations"] == now["operations"] and before["scalars"] != now["scalars"]:
        return Change.EDITED  # A constant has changed, however little that shows on our inputs.
    change = _change_of_values(before["values"], values())
    # An initialiser that calls back, as PyTorch's do, has no other inputs on which to differ.
    if aspect == WEIGHTS and before["whole"] == now["whole"] and change == Change.REWRITTEN:
        return Change.NONE
    return change


def _change_of_values(before: Mapping[str, Any], now: Mapping[str, Any]) -> Change:
    if before.keys() != now.keys():
        return Change.EDITED
    old, new = (np.array([values[name] for name in before], float) for values in (before, now))
    sizes, errors = np.linalg.norm(old, axis=-1), np.linalg.norm(new - old, axis=-1)
    # A gradient that is 0 but for rounding is held to the size of the others.
    close = errors <= TOLERANCE * np.maximum(sizes, 0.01 * np.max(sizes, initial=0))
    return Change.REWRITTEN if close.all() else Change.EDITED


def _probe_of(mixer: Mixer, model: Backbone, training: Training) -> _Probe:
    return _probe(mixer, max(model.vocabulary.length, 8), training)


@lru_cache(maxsize=32)
def _probe(mixer: Mixer, length: int, training: Training) -> _Probe:
    return _Probe(mixer, length, training)


@dataclasses.dataclass
class _Probe:
    """One mixer on fixed inputs."""

    mixer: Mixer
    length: int
    training: Training
    _values: dict[str, Any] = dataclasses.field(default_factory=dict)

    def digest(self, aspect: str) -> programs.Digest:
        """Hashes of the aspect's traced program."""
        weights = jax.eval_shape(lambda x: self._initial_weights(None, x), self._inputs)
        with jax.default_matmul_precision("default"):  # So that a precision of its own shows.
            return programs.digest(self._function(aspect), weights, self._inputs)

    def values(self, aspect: str) -> dict[str, list[float]]:
        """A sketch of each array of the aspect, by its path."""
        if aspect not in self._values:
            arrays = self._start
            if aspect != WEIGHTS:
                arrays = self._run(aspect, perturbed(self._start, np.random.RandomState(1)))
            self._values[aspect] = {
                parameters.path_text(path): _sketch(array)
                for path, array in jax.tree.leaves_with_path(arrays)
            }
        return self._values[aspect]

    @cached_property
    def _inputs(self) -> np.ndarray:
        shape = (len(_ROW_SCALES), self.length, self.mixer.config.width)
        rows = np.random.RandomState(0).randn(*shape) * np.reshape(_ROW_SCALES, (-1, 1, 1))
        return rows.astype(np.float32)

    @cached_property
    def _start(self) -> Any:
        return self._run(WEIGHTS, None)

    def _run(self, aspect: str, weights: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.device_get(jax.jit(self._function(aspect))(weights, self._inputs))

    def _function(self, aspect: str) -> Callable[[Any, Any], Any]:
        functions = {
            WEIGHTS: self._initial_weights,
            OUTPUTS: self._outputs,
            GRADIENTS: self._gradients,
        }
        return lambda weights, x: functions[aspect](weights, x)

    def _initial_weights(self, _: Any, x: Any) -> Any:
        variables = self.mixer.init(jax.random.key(0), x[:, :2], None)
        return nn.meta.unbox(variables.get("params", {}))

    def _outputs(self, weights: Any, x: Any) -> Any:
        y = self.mixer.apply({"params": weights}, x, None)[0]
        return {"query_only" if self.mixer.query_only else "y": y}

    def _gradients(self, weights: Any, x: Any) -> Any:
        def loss(weights: Any, x: Any) -> Any:
            streams = training_streams(jax.random.key(1))
            variables = {
                "params": parameters.narrowed(weights) if self.training.in_bfloat16 else weights
            }
            sown_in = [MAPS] if self.training.sharpens else []
            (y, _), sown = self.mixer.apply(variables, x, None, rngs=streams, mutable=sown_in)
            return sum(
                (array * jax.random.normal(jax.random.key(2), jnp.shape(array))).sum()
                for array in jax.tree.leaves((y, sown))
            )

        by_weights, by_inputs = jax.grad(loss, (0, 1))(weights, x[:, :_LONGEST_GRADIENT])
        return {"weights": by_weights, "x": by_inputs}


def _sketch(array: np.ndarray) -> list[float]:
    """A few random projections, which keep the distance between two arrays roughly as it is."""
    entries = np.asarray(array, np.float64).ravel()
    weighted = entries * np.random.RandomState(2).randn(len(entries))
    sums = np.bincount(np.arange(len(entries)) % _SKETCH_SIZE, weighted, _SKETCH_SIZE)
    return [float(f"{total:.7g}") for total in sums]
