"""`tracks`: is a model's carry a finite machine, which maps onto the task's?

The carries a quarter of the way through some rows are sorted into a few clusters. Three quarters of
the way through another row, the carry is replaced by a real one from the nearest cluster, and the
model reads on. A finite machine has been there before, so its answers stay right. A count has grown
past every cluster, and a cache has nothing of a fixed size to compare.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.interventions.certificate.reader import Reader
from atrpp_jax.interventions.certificate.scores import agreement_score
from atrpp_jax.interventions.diagnosis.clusters import Carries, Clusters, best_clusters
from atrpp_jax.interventions.patcher import Patcher, tapped, with_arrays_of
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.mixer import Carry
from atrpp_jax.tasks.algorithm import Machine, run_machine
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.pointers import gather

Tokens = Int[np.ndarray, "rows time"]

_MOST_CLUSTERED, _FEWEST_CLUSTERED, _ROWS_TESTED = 1024, 128, 256
_BYTES_PER_CHANNEL = 24  # Of each clustered row, with the copies that clustering makes.
_MATTERS_FROM = 0.05  # Of the answers, changed by swapping one array of the carry.
_DECIDE_FROM = 0.5  # Likewise, by swapping all those of a fixed size.
_MOST_DRAWN_STATES, _MOST_DRAWN_INPUTS = 32, 8


def measure_tracks(
    task: BuiltTask,
    machine: Machine,
    model: Backbone,
    params: Params,
    seed: int,
    memory_gb: float,
    on_pass: Callable[[], object],
) -> dict[str, Any]:
    """The score, that of its control, and the extracted machine if it is small enough to draw."""
    fixed_size = costs.carry_size(model, 1)
    count = int(memory_gb * 2**30 / (_BYTES_PER_CHANNEL * max(fixed_size, 1)))
    count = min(max(count, _FEWEST_CLUSTERED), _MOST_CLUSTERED)
    examples: Any = task.examples("test", seed, count + 2 * _ROWS_TESTED)
    steps = int(examples.length.min()) // machine.step
    early = machine.step * max(steps // 4, 1)
    late = early + 2 * machine.step * (steps // 4)  # Some states come only at even times.
    if late <= early:
        return {"note": "its rows are too short for tracks"}
    states = run_machine(machine, examples.tokens)
    known, known_states = examples.tokens[:count], states[:count, early - 1]

    # Half of the other rows choose the clusters, and half test them.
    rivals = np.random.RandomState(seed).permutation(np.arange(len(states)) % count)
    is_known = np.isin(states[:, late - 1], known_states)
    position, answer = _telling_answers(machine, examples, states, late, known_states[rivals])
    usable = count + np.flatnonzero((is_known & (position >= 0))[count:])
    if is_known.mean() < 0.5 or len(usable) < _FEWEST_CLUSTERED // 4:
        return {"note": "too few rows come back to an early state, and depend on it, for tracks"}
    choosing, testing = usable[::2], usable[1::2]

    patcher = Patcher(tapped(model), {"params": params}, memory_gb)
    runs = _Runs(Reader(model, patcher, early), late, examples.tokens, position, on_pass)
    alike = _in_the_same_state(known_states, states[choosing, late - 1])
    arrays = runs.arrays_that_matter(choosing, alike, rivals[choosing])
    clusters = best_clusters(
        runs.carries(known, early, arrays),
        known_states,
        runs.carries(examples.tokens[choosing], late, arrays),
        states[choosing, late - 1],
    )
    nearest = clusters.nearest(runs.carries(examples.tokens[testing], late, arrays))
    replaced, control = (
        runs.answers(testing, donors) == answer[testing]
        for donors in (clusters.row[nearest], rivals[testing])
    )
    found = {
        **agreement_score(replaced),
        "control": float(control.mean()),
        "carries": len(clusters.row),
        "states": len(np.unique(known_states)),
        "longer": machine.longer if machine.longer in task.splits else "",
    }
    if arrays and len(clusters.row) <= _MOST_DRAWN_STATES:
        found["machine"] = _extracted(task, machine, runs, clusters, arrays, states[:count])
    return found


def _telling_answers(
    machine: Machine, examples: Example, states: np.ndarray, cut: int, rival_states: np.ndarray
) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
    """Each row's last answer that the rival's state would change, at the place -1 if none."""
    from_rival = run_machine(machine, examples.tokens[:, cut:], rival_states)
    answers = np.asarray(machine.answers)
    differs: Bool[np.ndarray, "rows time"] = np.zeros(states.shape, bool)
    differs[:, cut:] = answers[from_rival] != answers[states[:, cut:]]
    is_telling = examples.scored & gather(differs, examples.positions)
    position = np.where(is_telling, examples.positions, -1).max(-1)
    return position, answers[states[np.arange(len(states)), position]]


def _in_the_same_state(known_states: np.ndarray, states: np.ndarray) -> Int[np.ndarray, " rows"]:
    return (states[:, None] == known_states).argmax(-1)


class _Runs:
    """Reads the end of a row, from `late` on, after the start of another, up to `reader.cut`."""

    def __init__(
        self,
        reader: Reader,
        late: int,
        tokens: Tokens,
        position: Int[np.ndarray, " rows"],
        on_pass: Callable[[], object],
    ) -> None:
        self.reader, self.late, self.on_pass = reader, late, on_pass
        self.tokens, self.position = tokens, position

    def chunks(self, count: int) -> list[Int[np.ndarray, " rows"]]:
        return self.reader.chunks(count, self.tokens.shape[1])

    def answers(
        self, rows: np.ndarray, donors: np.ndarray, others: Any = None, arrays: Sequence[int] = ()
    ) -> Int[np.ndarray, " rows"]:
        """From the donors' carries. With `others`, those arrays come from theirs."""
        given = np.empty(len(rows), int)
        for some in self.chunks(len(rows)):
            carry = self.reader.read(self.tokens[donors[some]])
            if others is not None:
                carry = with_arrays_of(self.reader.read(self.tokens[others[some]]), carry, arrays)
            ends = self.tokens[rows[some], self.late :], self.position[rows[some]] - self.late
            given[some] = np.asarray(self.reader.patcher.run((), *ends, None, carry).output).argmax(
                -1
            )
        self.on_pass()
        return given

    def arrays_that_matter(
        self, rows: np.ndarray, alike: np.ndarray, rivals: np.ndarray
    ) -> list[int]:
        """Of those with a fixed size, which may hold a mere copy of the state that is never read.

        There are none unless together they decide most answers. If none matters alone, all count.
        """
        first = self.tokens[self.chunks(1)[0]]
        early, late = (jax.tree.leaves(self.reader.read(first, cut)) for cut in (None, self.late))
        fixed = [
            index
            for index, (before, after) in enumerate(zip(early, late, strict=False))
            if before.shape == after.shape and jnp.issubdtype(before.dtype, jnp.inexact)
        ]
        if not fixed or len(early) != len(late):
            return []
        usual = self.answers(rows, alike)

        def changed_by(arrays: list[int]) -> float:
            return float(np.mean(self.answers(rows, alike, rivals, arrays) != usual))

        if changed_by(fixed) < _DECIDE_FROM:
            return []
        return [array for array in fixed if changed_by([array]) >= _MATTERS_FROM] or fixed

    def carries(self, tokens: Tokens, cut: int, arrays: Sequence[int]) -> Carries:
        if not arrays:
            return np.zeros((len(tokens), 1))
        parts = [
            _flat(self.reader.read(tokens[some], cut), arrays) for some in self.chunks(len(tokens))
        ]
        self.on_pass()
        return np.concatenate(parts)[: len(tokens)]


def _flat(carry: Carry, arrays: Sequence[int]) -> Carries:
    leaves = [
        np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(carry)) if index in arrays
    ]
    parts = [[x.real, x.imag] if np.iscomplexobj(x) else [x] for x in leaves]
    flat = np.hstack([x.reshape(len(x), -1).astype(np.float32) for both in parts for x in both])
    return np.nan_to_num(flat, posinf=0, neginf=0)


def _extracted(
    task: BuiltTask,
    machine: Machine,
    runs: _Runs,
    clusters: Clusters,
    arrays: Sequence[int],
    states: np.ndarray,
) -> dict[str, Any] | None:
    """Where each input takes each cluster's carry, and where it takes the task's state."""
    cut, tokens = runs.reader.cut, runs.tokens[: len(states)]
    inputs, input_of_row = np.unique(
        tokens[:, cut : cut + machine.step], axis=0, return_inverse=True
    )
    if len(inputs) > _MOST_DRAWN_INPUTS:
        return None
    before, after = states[:, cut - 1].tolist(), states[:, cut + machine.step - 1].tolist()
    task_edges = sorted(set(zip(before, input_of_row.ravel().tolist(), after, strict=True)))
    state_of = [before[row] for row in clusters.row]
    cluster, number = np.array(
        [
            (x, number)
            for state, number, _ in task_edges
            for x in np.flatnonzero(np.equal(state_of, state))
        ]
    ).T

    reached = np.empty(len(cluster), int)
    for some in runs.chunks(len(cluster)):
        carry = runs.reader.read(tokens[clusters.row[cluster[some]]])
        carry = runs.reader.patcher.read((), inputs[number[some]], carry=carry).output
        reached[some] = clusters.nearest(_flat(carry, arrays))
    return {
        "inputs": [" ".join(map(task.token_name, step)) for step in inputs.tolist()],
        "state_of": state_of,
        "edges": np.column_stack([cluster, number, reached]).tolist(),
        "task_edges": task_edges,
    }
