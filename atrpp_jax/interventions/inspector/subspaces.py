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
from jaxtyping import Array, Float

from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.certificate.scores import agreement_score
from atrpp_jax.interventions.inspector.places import Masked, Places
from atrpp_jax.interventions.model_outputs import logits_of
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.interventions.tapped import Plan, Rows, Tapped, answer_score, with_taps
from atrpp_jax.interventions.taps import View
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
    places: Places, pairs: Pairs, place: Masked, rank: int, steps: int, seed: int, memory_gb: float
) -> Subspace:
    """Fits a basis in the model, and another in an untrained copy."""
    import pandas as pd  # Slow to import.

    if place.tap.is_complex:
        remedy = (
            "a subspace is found among real channels; put sites on its real and imaginary parts"
        )
        raise bad_value("site", place.tap.address.path, remedy)
    plan, half = Plan((place.tap,)), len(pairs.clean) // 2
    rows = Rows(pairs.corrupted, pairs.clean, pairs.position, pairs.answer, place.positions)
    training, held_out = select(rows, slice(half)), select(rows, slice(half, None))
    # A gradient keeps every layer's activations.
    size = places.model.rows_per_call(plan, places.time, memory_gb, runs=16)
    search = _Search(places.model, plan, np.flatnonzero(place.heads), size, steps, seed)

    fresh = jax.jit(lambda key: places.model.module.init(key, pairs.clean[:1]))
    untrained = nn.meta.unbox(fresh(jax.random.key(seed)))
    with progress_bar("Searching", 2 * _STARTS * steps, "step") as advance:
        learned = search.fit(places.variables, training, rank, advance)
        control = search.fit(untrained, training, rank, advance)

    trials = {
        "learned": (places.variables, learned),
        "untrained": (untrained, control),
        "random": (places.variables, search.random_basis(rank)),
        "nothing": (places.variables, 0 * learned),
        "whole": (places.variables, np.eye(search.channels, dtype=np.float32)),
    }
    scores = {
        name: agreement_score(search.outcomes(variables, basis, held_out).is_right)
        for name, (variables, basis) in trials.items()
    }
    table = pd.DataFrame.from_dict(scores, orient="index").rename(columns={"score": "accuracy"})
    return Subspace(learned, table.drop(columns="drawn"))


class _Outcome(NamedTuple):
    score: Any
    is_right: Any
    moments: Any  # The sum of outer(d, d), over the differences d that are patched.


@dataclasses.dataclass(frozen=True)
class _Search:
    model: Tapped
    plan: Plan
    heads: np.ndarray
    rows_per_call: int
    steps: int
    seed: int

    @property
    def channels(self) -> int:
        """Of all the chosen heads."""
        return len(self.heads) * self.plan.taps[0].channels

    def random_basis(self, rank: int) -> Basis:
        """The same for each seed."""
        draws = np.random.RandomState(self.seed).randn(self.channels, rank)
        return np.linalg.qr(draws)[0].astype(np.float32)

    def fit(self, variables: Any, rows: Rows, rank: int, advance: Callable[[int], None]) -> Basis:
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

    def outcomes(self, variables: Any, basis: Basis, rows: Rows) -> _Outcome:
        """Each row's score and whether it is right, and the moments of them all."""
        shared = variables, basis @ basis.T, self.heads
        rows_at, count = partial(select, rows), len(rows.tokens)
        scores, is_right, moments = np.empty(count), np.empty(count, bool), 0.0
        calls = self.model.map_rows(_outcome, self.plan, shared, rows_at, count, self.rows_per_call)
        for done, (score, right, differences) in calls:
            scores[done], is_right[done] = score, right
            flat = differences.reshape(-1, self.channels).astype(np.float64)
            moments += flat.T @ flat
        return _Outcome(scores, is_right, moments)

    def _descend(
        self, variables: Any, rows: Rows, start: Basis, advance: Callable[[int], None]
    ) -> Basis:
        random, count = np.random.RandomState(self.seed), len(rows.tokens)
        size = min(count, _MOST_PAIRS_PER_STEP, self.rows_per_call)
        basis, state = start, optax.scale_by_adam().init(start)
        for step in range(self.steps):
            batch = select(rows, random.choice(count, size, replace=False))
            rate = _LEARNING_RATE / self.channels**0.5 * min(1, 2 * (1 - step / self.steps))
            with jax.default_matmul_precision("highest"):
                basis, state = _step(
                    self.model, self.plan, variables, self.heads, basis, state, batch, rate
                )
            advance(1)
        return np.linalg.qr(np.asarray(basis))[0]


def _outcome(model: Tapped, plan: Plan, shared: Any, row: Rows) -> tuple[Array, Array, Array]:
    """The answer's log-probability, whether it wins, and the differences that were projected."""
    variables, projection, heads = shared
    (clean,) = model.run(variables, row.source, plan)[1].taps[0]
    differences = []

    def patch(_: int, view: View) -> View:
        difference = (clean - view)[:, heads].reshape(len(view), -1) * row.chosen[:, None]
        differences.append(difference)
        return view.at[:, heads].add((difference @ projection).reshape(len(view), len(heads), -1))

    apply = partial(logits_of, model.module, variables, row.tokens[None])
    (logits,), _ = with_taps(apply, plan.taps, patch)
    return answer_score(logits, row), logits[row.position].argmax() == row.answer, differences[0]


@partial(jax.jit, static_argnums=(0, 1))
def _step(
    model: Tapped,
    plan: Plan,
    variables: Any,
    heads: Array,
    basis: Basis,
    state: Any,
    rows: Rows,
    rate: float,
) -> tuple[Basis, Any]:
    def loss(basis: Basis) -> Array:
        orthonormal = jnp.linalg.qr(basis)[0]
        shared = variables, orthonormal @ orthonormal.T, heads
        return -jax.vmap(partial(_outcome, model, plan, shared))(rows)[0].mean()

    direction, state = optax.scale_by_adam().update(jax.grad(loss)(basis), state)
    return basis - rate * direction, state
