"""What a user's mixer computes, stored with its trial so that no edit passes for the old code.

A record has a hash of each program that the mixer traces to: its initial weights, its outputs, and
its gradients in training. Another hash is other code. A program that calls back into Python, as a
PyTorch initialiser does, hides that part from its hash, so its values on fixed inputs are kept too.

Hashes change with the width and the options. So a version of the code is named by its hashes as a
*standard* mixer, in which every setting is at its default. That name is `model.source`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.errors import bad_value
from atrpp_jax.models import auxiliary_losses, parameters, programs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.contract import perturbed
from atrpp_jax.models.host_draws import draws_while_traced
from atrpp_jax.models.layers import MAPS, training_streams
from atrpp_jax.models.mixer import Mixer, NamedMixer
from atrpp_jax.models.registry import is_own
from atrpp_jax.models.translated import TranslatedMixer
from atrpp_jax.settings import Values
from atrpp_jax.storage import fingerprint

WEIGHTS, OUTPUTS, GRADIENTS = ASPECTS = ("initial weights", "outputs", "gradients")
# With the trial's options at the standard size, so that trials of two sizes can be compared.
AT_STANDARD_SIZE = " at the standard size"
TOLERANCE = 1e-4  # Of an array's size.

_OPTIMIZER = "optimizer"  # How each parameter is stepped, where that is not the usual way.
_TRAINING = "training"
_STANDARD_LENGTH, _SHORT = 96, 8
_SKETCH_SIZE = 8
_ROW_SCALES = (1.0, 3.0)  # The larger inputs reach more of its clips and gates.
_LONGEST_GRADIENT = 1024  # A gradient needs far more memory than the outputs.

Record = dict[str, Any]  # By mixer and program: the hash `whole`, and any `values`.


class Training(NamedTuple):
    """The settings under which training runs other parts of a mixer, or runs them otherwise."""

    in_bfloat16: bool = False
    sharpens: bool = False


_PLAIN = Training()


def version_of(mixer: NamedMixer, config: ModelConfig) -> str:
    """Names the code, whatever its size and options. It traces, and compiles nothing.

    A mixer that cannot be built with the default settings is named as `config` has it.
    """
    as_given = _probe(mixer.build(config, parent=None), _SHORT, _PLAIN)
    if (_standard_probe(mixer, config.mixers) or as_given).draws_on_the_host:
        problem = "this mixer draws from NumPy or Python, so all seeds and steps get one draw"
        remedy = "use an initialiser's key or self.make_rng('dropout'), or seed a fixed table"
        raise bad_value("model.name", mixer.name, f"{problem}; {remedy}")
    probe = _standard_probe(mixer, Values()) or as_given
    hashes = [probe.digest(aspect).whole for aspect in ASPECTS]
    return fingerprint([hashes, _optimizer(probe.mixer)])


def record(model: Backbone, training: Training = _PLAIN, lengths: Iterable[int] = ()) -> Record:
    """Empty if all the model's mixers are shipped ones. Code may branch on any of the `lengths`."""
    found = {}
    for named in filter(is_own, model.pattern):
        mixer, longest = (
            named.build(model.config, parent=None),
            max(model.vocabulary.length, _SHORT),
        )
        entries = {aspect: _probe(mixer, longest, training).entry(aspect) for aspect in ASPECTS}
        for length in sorted({*lengths} - {longest}):
            entries[f"{OUTPUTS} at {length}"] = _probe(mixer, length, _PLAIN).entry(OUTPUTS)
        if standard := _standard_probe(named, model.config.mixers):
            entries |= {aspect + AT_STANDARD_SIZE: standard.entry(aspect) for aspect in ASPECTS}
        found[named.name] = {**entries, _OPTIMIZER: _optimizer(mixer), _TRAINING: [*training]}
    return found


def differences(stored: Record, present: Record) -> list[str]:
    """The programs in which two records of one model differ, of those that a trial runs."""
    if stored.keys() != present.keys():  # A shipped mixer's name has changed hands.
        return list(ASPECTS)
    found = []
    for name, ours in stored.items():
        theirs = present[name]
        found += [
            program
            for program in sorted(ours.keys() & theirs.keys() - {_TRAINING})
            if not program.endswith(AT_STANDARD_SIZE) and not agree(ours[program], theirs[program])
        ]
    return found


def by_program(stored: Record, settings: Hashable, options: Hashable) -> dict[Hashable, Any]:
    """Its entries, under keys that two records share wherever the same code would give the same."""
    return {
        (
            mixer,
            name,
            options if name.endswith(AT_STANDARD_SIZE) else settings,
            tuple(entries[_TRAINING]) if name == GRADIENTS else (),
        ): entry
        for mixer, entries in stored.items()
        for name, entry in entries.items()
        if name != _TRAINING
    }


def agree(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two entries of records are of the same program."""
    if "whole" not in first or "whole" not in second:
        return first == second
    if first["whole"] != second["whole"]:
        return False
    return not ("values" in first and "values" in second) or _are_close(
        first["values"], second["values"]
    )


def present_outputs(model: Backbone) -> list[programs.Digest]:
    """Traced anew on every call, to notice a constant that is edited in a live notebook."""
    length = max(model.vocabulary.length, _SHORT)
    with programs.traced_afresh():
        return [_probe(mixer, length, _PLAIN).trace(OUTPUTS) for mixer in model.own_mixers.values()]


def _optimizer(mixer: Mixer) -> dict[str, Any]:
    found: dict[str, Any] = parameters.overrides(mixer)
    if paths := parameters.complex_paths(mixer):
        found["complex"] = paths
    return found


def _are_close(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    if first.keys() != second.keys():
        return False
    old, new = (np.array([values[name] for name in first], float) for values in (first, second))
    sizes, errors = np.linalg.norm(old, axis=-1), np.linalg.norm(new - old, axis=-1)
    # A gradient that is 0 but for rounding is held to the size of the others.
    return bool((errors <= TOLERANCE * np.maximum(sizes, 0.01 * np.max(sizes, initial=0))).all())


@lru_cache(maxsize=256)
def _standard_probe(mixer: NamedMixer, options: Values) -> _Probe | None:
    """None if the mixer cannot be built at the default size."""
    own_options = Values({name: options[name] for name in options if name == mixer.name})
    config = ModelConfig(name=mixer.name, mixers=own_options)
    for length in (_STANDARD_LENGTH, _SHORT):
        with contextlib.suppress(Exception):  # Whatever a mixer raises at a size that it rejects.
            probe = _probe(mixer.build(config, parent=None), length, _PLAIN)
            for aspect in ASPECTS:
                probe.digest(aspect)
            return probe
    return None


@lru_cache(maxsize=256)
def _probe(mixer: Mixer, length: int, training: Training) -> _Probe:
    return _Probe(mixer, length, training)


@dataclasses.dataclass
class _Probe:
    """One mixer on fixed inputs."""

    mixer: Mixer
    length: int
    training: Training
    _digests: dict[str, programs.Digest] = dataclasses.field(default_factory=dict)
    _entries: dict[str, Any] = dataclasses.field(default_factory=dict)

    def trace(self, aspect: str) -> programs.Digest:
        """The hash of the aspect's program."""
        x = jax.ShapeDtypeStruct(self._shape, np.float32)
        weights = jax.eval_shape(lambda x: self._initial_weights(None, x), x)
        with jax.default_matmul_precision("default"):  # So that a precision of its own shows.
            return programs.digest(self._function(aspect), weights, x)

    def digest(self, aspect: str) -> programs.Digest:
        """The same, traced once."""
        if aspect not in self._digests:
            self._digests[aspect] = self.trace(aspect)
        return self._digests[aspect]

    def entry(self, aspect: str) -> dict[str, Any]:
        """What a record holds of the aspect."""
        if aspect not in self._entries:
            whole, is_complete = self.digest(aspect)
            values = {} if is_complete else {"values": self._values(aspect)}
            self._entries[aspect] = {"whole": whole, **values}
        return self._entries[aspect]

    @cached_property
    def draws_on_the_host(self) -> bool:
        """A PyTorch module draws its weights there by design, from the trial's seed."""
        if isinstance(self.mixer, TranslatedMixer) and not self.mixer.is_jax:
            return False
        self.digest(GRADIENTS)
        return draws_while_traced(lambda: self.trace(GRADIENTS))

    @property
    def _shape(self) -> tuple[int, ...]:
        return len(_ROW_SCALES), self.length, self.mixer.config.width

    def _values(self, aspect: str) -> dict[str, list[float]]:
        """A sketch of each array of the aspect, by its path."""
        arrays = self._run(WEIGHTS, None)
        if aspect != WEIGHTS:
            arrays = self._run(aspect, perturbed(arrays, np.random.RandomState(1)))
        leaves = jax.tree.leaves_with_path(arrays)
        return {parameters.path_text(path): _sketch(array) for path, array in leaves}

    def _run(self, aspect: str, weights: Any) -> Any:
        x = np.random.RandomState(0).randn(*self._shape) * np.reshape(_ROW_SCALES, (-1, 1, 1))
        with jax.default_matmul_precision("highest"):
            run = jax.jit(self._function(aspect), compiler_options=COMPILE_MODEL)
            return jax.device_get(run(weights, x.astype(np.float32)))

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
        losses = auxiliary_losses.sown_by(self.mixer)

        def loss(weights: Any, x: Any) -> Any:
            streams = training_streams(jax.random.key(1))
            variables = {
                "params": parameters.narrowed(weights) if self.training.in_bfloat16 else weights
            }
            sown_in = [MAPS] if self.training.sharpens else []
            sown_in += [collection for collection, _ in losses]
            (y, _), sown = self.mixer.apply(variables, x, None, rngs=streams, mutable=sown_in)
            trained_on = y, sown.get(MAPS), auxiliary_losses.losses_in(sown)
            return sum(
                (array * jax.random.normal(jax.random.key(2), jnp.shape(array))).sum()
                for array in jax.tree.leaves(trained_on)
            )

        by_weights, by_inputs = jax.grad(loss, (0, 1))(weights, x[:, :_LONGEST_GRADIENT])
        return {"weights": by_weights, "x": by_inputs}


def _sketch(array: np.ndarray) -> list[float]:
    """A few random projections, which keep the distance between two arrays roughly as it is."""
    entries = np.ravel([array.real, array.imag] if np.iscomplexobj(array) else array).astype(float)
    weighted = entries * np.random.RandomState(2).randn(len(entries))
    sums = np.bincount(np.arange(len(entries)) % _SKETCH_SIZE, weighted, _SKETCH_SIZE)
    return [float(f"{total:.7g}") for total in sums]
