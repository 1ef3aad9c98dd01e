"""Distributed alignment search (Geiger et al., 2024): the directions that carry an edit.

For an orthonormal basis Q, the corrupted run's activation x takes the clean one's part in it:

    x + (x_clean - x) Q Q^T

Adam fits Q to make the clean answer likely on half of the pairs, and the other half scores it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.certificate.scores import agreement_score
from atrpp_jax.interventions.inspector.places import Places
from atrpp_jax.interventions.model_outputs import logits_of
from atrpp_jax.interventions.pairs import Pairs, padded_chunks
from atrpp_jax.interventions.patcher import Tapped
from atrpp_jax.interventions.patches import Masked
from atrpp_jax.interventions.taps import Tap, View, with_taps
from atrpp_jax.progress import progress_bar
from atrpp_jax.tasks.examples import select

if TYPE_CHECKING:
    import pandas as pd

Basis = Float[Any, "channels rank"]

_MOST_PAIRS_PER_STEP = 32
_LEARNING_RATE = 0.1  # Over the root of the channels, which is the size of a basis's entries.
_STARTS = 2


class Subspace(NamedTuple):
    """What `find_subspace` gives.

    Attributes:
      basis: Orthonormal columns, `[channels, rank]`. Several heads' channels follow one another.
      scores: How often the patched run gives the clean answer on the held-out pairs, with a 95%
        interval. The row `learned` is this basis. The controls are `untrained`, the same search in
        a model with new random weights; `random`, a random basis; `nothing`, no patch; and `whole`,
        a patch of all the channels.
    """

    basis: Float[np.ndarray, "channels rank"]
    scores: pd.DataFrame


def search_subspace(
    places: Places, pairs: Pairs, place: Masked, rank: int, steps: int, seed: int
) -> Subspace:
    """Fits a basis in the model, and another in an untrained copy."""
    import pandas as pd  # Slow to import.

    if place.tap.dtype.kind == "c":
        remedy = (
            "a subspace is found among real channels; put sites on its real and imaginary parts"
        )
        raise bad_value("site", place.tap.path, remedy)
    patcher, half = places.patcher, len(pairs.clean) // 2
    rows = _Rows(pairs, place.positions)
    training, held_out = select(rows, slice(half)), select(rows, slice(half, None))
    # A gradient keeps every layer's activations.
    size = patcher.rows_per_call((place.tap,), places.time, runs=16)
    search = _Search(patcher.model, place.tap, np.flatnonzero(place.heads), size, steps, seed)
    # A search is small, and runs on one device.
    variables = jax.device_put(jax.device_get(patcher.variables))

    fresh = jax.jit(lambda key: patcher.module.init(key, pairs.clean[:1]))
    untrained = nn.meta.unbox(fresh(jax.random.key(seed)))
    with progress_bar("Searching", 2 * _STARTS * steps, "step") as advance:
        learned = search.fit(variables, training, rank, advance)
        control = search.fit(untrained, training, rank, advance)

    trials = {
        "learned": (variables, learned),
        "untrained": (untrained, control),
        "random": (variables, search.random_basis(rank)),
        "nothing": (variables, 0 * learned),
        "whole": (variables, np.eye(search.channels, dtype=np.float32)),
    }
    scores = {
        name: agreement_score(search.outcomes(variables, basis, held_out).is_right)
        for name, (variables, basis) in trials.items()
    }
    table = pd.DataFrame.from_dict(scores, orient="index").rename(columns={"score": "accuracy"})
    return Subspace(learned, table.drop(columns="drawn"))


class _Rows(NamedTuple):
    pairs: Pairs
    positions: Bool[Any, "*pairs time"]


class _Outcome(NamedTuple):
    score: Any
    is_right: Any
    moments: Any  # The sum of outer(d, d), over the differences d that are patched.


@dataclasses.dataclass(frozen=True)
class _Search:
    model: Tapped
    tap: Tap
    heads: np.ndarray
    rows_per_call: int
    steps: int
    seed: int

    @property
    def channels(self) -> int:
        """Of all the chosen heads."""
        return len(self.heads) * self.tap.channels

    def random_basis(self, rank: int) -> Basis:
        """The same for each seed."""
        draws = np.random.RandomState(self.seed).randn(self.channels, rank)
        return np.linalg.qr(draws)[0].astype(np.float32)

    def fit(self, variables: Any, rows: _Rows, rank: int, advance: Callable[[int], None]) -> Basis:
        """The best on these rows of two starts, and of where Adam takes each.

        Saturated attention gives no gradient, so one start is the directions in which the two runs
        differ most. The other is random, since those directions may be the wrong ones.
        """
        random = self.random_basis(rank)
        _, directions = np.linalg.eigh(self.outcomes(variables, random, rows).moments)
        bases = [directions[:, ::-1][:, :rank].astype(np.float32), random]
        bases += [self._descend(variables, rows, start, advance) for start in bases]
        scores = [self.outcomes(variables, basis, rows).score.mean() for basis in bases]
        return bases[np.nan_to_num(scores, nan=-np.inf).argmax()]

    def outcomes(self, variables: Any, basis: Basis, rows: _Rows) -> _Outcome:
        """Each row's score and whether it is right, and the moments of them all."""
        shared = variables, basis @ basis.T, self.heads
        count = len(rows.positions)
        scores, is_right, moments = np.empty(count), np.empty(count, bool), 0.0
        for some in padded_chunks(count, min(count, self.rows_per_call)):
            with jax.default_matmul_precision("highest"):
                outcomes = _outcomes(self.model, self.tap, shared, select(rows, some))
            scores[some], is_right[some], differences = jax.device_get(outcomes)
            without_padding = differences[: some[-1] + 1 - some[0]]
            flat = without_padding.reshape(-1, self.channels).astype(np.float64)
            moments += flat.T @ flat
        return _Outcome(scores, is_right, moments)

    def _descend(
        self, variables: Any, rows: _Rows, start: Basis, advance: Callable[[int], None]
    ) -> Basis:
        random, count = np.random.RandomState(self.seed), len(rows.positions)
        size = min(count, _MOST_PAIRS_PER_STEP, self.rows_per_call)
        basis, state = start, optax.scale_by_adam().init(start)
        for step in range(self.steps):
            batch = select(rows, random.choice(count, size, replace=False))
            rate = _LEARNING_RATE / self.channels**0.5 * min(1, 2 * (1 - step / self.steps))
            with jax.default_matmul_precision("highest"):
                basis, state = _step(
                    self.model, self.tap, variables, self.heads, basis, state, batch, rate
                )
            advance(1)
        return np.linalg.qr(np.asarray(basis))[0]


def _outcome(model: Tapped, tap: Tap, shared: Any, row: _Rows) -> tuple[Array, Array, Array]:
    """The answer's log-probability, whether it wins, and the differences that were projected."""
    (variables, projection, heads), pair = shared, row.pairs
    run = partial(logits_of, model.module, variables)
    _, (clean,) = with_taps(partial(run, pair.clean[None]), [tap], lambda _, view: view)
    differences = []

    def patch(_: int, view: View) -> View:
        chosen = (clean - view)[0][:, heads]
        differences.append(chosen.reshape(len(chosen), -1) * row.positions[:, None])
        return view.at[:, :, heads].add((differences[0] @ projection).reshape(chosen.shape))

    logits, _ = with_taps(partial(run, pair.corrupted[None]), [tap], patch)
    scores = jax.nn.log_softmax(logits[0, pair.position].astype(jnp.float32))
    return scores[pair.answer], scores.argmax() == pair.answer, differences[0]


@partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILE_MODEL)
def _outcomes(model: Tapped, tap: Tap, shared: Any, rows: _Rows) -> tuple[Array, Array, Array]:
    return jax.vmap(partial(_outcome, model, tap, shared))(rows)


@partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILE_MODEL)
def _step(
    model: Tapped,
    tap: Tap,
    variables: Any,
    heads: Array,
    basis: Basis,
    state: Any,
    rows: _Rows,
    rate: float,
) -> tuple[Basis, Any]:
    def loss(basis: Basis) -> Array:
        orthonormal = jnp.linalg.qr(basis)[0]
        shared = variables, orthonormal @ orthonormal.T, heads
        return -jax.vmap(partial(_outcome, model, tap, shared))(rows)[0].mean()

    direction, state = optax.scale_by_adam().update(jax.grad(loss)(basis), state)
    return basis - rate * direction, state
