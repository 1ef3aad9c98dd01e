"""Simulating an automaton: the label at each position is read off the state after its input."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.settings import check_distinct, option
from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.algorithm import Machine
from atrpp_jax.tasks.automata import algebra, catalogue, edits
from atrpp_jax.tasks.automata.automaton import FREE, simulate
from atrpp_jax.tasks.base import MAIN_SPLITS, Details, Split, Task, Tokens
from atrpp_jax.tasks.examples import Example, PairBatch, Subset, host_random, last_answer
from atrpp_jax.tasks.pointers import weighted_index

SPLITS = (*MAIN_SPLITS, "shifted", "length")
_POSITION_BINS = 10


class Run(NamedTuple):
    """A word, and the state after each of its inputs."""

    inputs: Int[Array, "*batch steps"]
    states: Int[Array, "*batch steps"]
    distribution: Int[Array, "*batch"]  # In the shifted split, an index into `shift`.


class Automata(Task):
    """A random word, in which each position asks for the state that the automaton has reached."""

    automaton: str = option(
        "C2", "A name such as S5 or Grid9. With a table, any name.", defines_tokens=True
    )
    actions: int | None = option(
        None, "A cyclic group's inputs: a adds a. None: 2.", minimum=2, maximum=catalogue.MAX_INPUTS
    )
    table: tuple[tuple[int, ...], ...] = option(
        (), "Your own next state, by state and input.", defines_tokens=True
    )
    start: int = option(0, "Your table's first state.", minimum=0, defines_tokens=True)
    label_map: tuple[int, ...] = option(
        (),
        "A label for each of your states, as labels='mapped'.",
        minimum=0,
        maximum=catalogue.MAX_STATES,
        defines_tokens=True,
    )
    labels: str = option(
        "state", "state, or one of the automaton's indirect labels.", defines_tokens=True
    )
    reveal: float = option(
        1.0, "The chance that a training label is shown.", minimum=1e-6, maximum=1
    )
    length: int = option(100, "Inputs in a row.", minimum=4, maximum=8192)
    test_length: int | None = option(
        None, "Inputs in the length split. None: twice as many.", minimum=5, maximum=16384
    )
    shift: tuple[float, ...] = option(
        (0.1, 0.9),
        "In the shifted split, the last input has one of these chances.",
        minimum=0.001,
        maximum=0.999,
    )
    scratchpad: bool = option(False, "Follow each input with its state.", defines_tokens=True)

    training_only = ("reveal",)
    corruptions = edits.DESCRIPTIONS

    def setup(self) -> None:
        """Checks the fields, and works out what follows from them."""
        if self.table and self.actions:
            raise bad_value("task.actions", self.actions, "a table has its own; leave it None")
        if self.table:
            self.machine = catalogue.from_table(self.table, self.start, self.label_map)
        elif self.start or self.label_map:
            raise bad_value(
                "task.table", (), "task.start and task.label_map need a table; give one"
            )
        else:
            self.machine = catalogue.named(self.automaton, self.actions)
        labels = {"state": np.arange(len(self.machine.table)), **self.machine.labels}
        if self.labels not in labels:
            raise bad_value("task.labels", self.labels, choose_from(self.labels, labels))
        if self.scratchpad and (self.labels != "state" or self.reveal < 1):
            raise bad_value(
                "task.scratchpad", True, "it shows every state; use labels=state, reveal=1"
            )
        if self.test_length and self.test_length <= self.length:
            raise bad_value("task.test_length", self.test_length, f"use more than {self.length}")
        check_distinct("task.shift", self.shift)
        self.label = labels[self.labels].astype(np.int32)
        self.num_labels = int(self.label.max()) + 1
        numbers = [*range(self.num_labels), *range(self.machine.table.shape[1])]  # Then the inputs.
        self.vocabulary = Tokens(list(map(str, numbers)), answers=self.num_labels)
        self.splits = {name: Split(self.chances(name), self.steps(name)) for name in SPLITS}

    def details(self) -> Details:
        """A table takes the place of the named automaton."""
        return Details(
            idle_fields={"automaton": "with task.table"} if self.table else {},
            named_by=("automaton",),
            independent_errors=False,  # A wrong state spoils the rest of its row.
            feeds_back=self.scratchpad,
        )

    def facts(self) -> dict[str, Any]:
        """The automaton's name and its algebra."""
        name = "own table" if self.table else self.automaton
        return {"automaton": name, **algebra.describe(self.machine.table)}

    def exact_floor(self, split: str) -> float:
        """A guess at the likeliest label at each position."""
        return round(float(_blind_guesses(self, split).mean()), 12)

    def steps(self, split: str) -> int:
        """The inputs in a row of the split."""
        return (self.test_length or 2 * self.length) if split == "length" else self.length

    def sequence_length(self, split: str) -> int:
        """A token for each input, and on a scratchpad one for each state between them."""
        return 2 * self.steps(split) - 1 if self.scratchpad else self.steps(split)

    def chances(self, split: str) -> Float[np.ndarray, "distributions states inputs"]:
        """The chance of each input in each state, for each distribution that the split mixes."""
        own = self.machine.weights
        weights = (np.ones(self.machine.table.shape[1]) if own is None else own)[None]
        if split == "shifted":
            others = weights[0, :-1] / weights[0, :-1].sum()
            weights = np.array([[*others * (1 - last), last] for last in self.shift])
        chances = weights[:, None] * self.machine.legal
        return chances / chances.sum(-1, keepdims=True)

    def sample(self, key: PRNGKeyArray, split: Split) -> Example:
        """A word with every label asked for."""
        return self._example(key, split.numbers, split.size)

    def training_example(self, key: PRNGKeyArray) -> Example:
        """A word in which each label is shown with the chance `reveal`."""
        example = self._example(key, self.chances("train"), self.length)
        shown = jax.random.uniform(jax.random.fold_in(key, 9), example.scored.shape) < self.reveal
        return example._replace(supervised=shown, scored=shown)

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """By position, and in the shifted split by the chance of the last input."""
        step, guesses = np.arange(self.steps(split)), _blind_guesses(self, split)
        size = -(-self.length // _POSITION_BINS)
        for start in step[::size]:
            inside = step // size == start // size
            value = f"{start + 1} to {step[inside][-1] + 1}"
            yield Subset("position", value, examples.scored & inside, guesses[:, inside].mean())
        if split == "shifted":
            for index, chance in enumerate(self.shift):
                rows = (examples.hidden.distribution == index)[:, None]
                yield Subset("shift", str(chance), examples.scored & rows, guesses[index].mean())

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """One input changes, and with it the last label."""
        clean = sampled.draw(self, keys, split)
        random, run = host_random(keys), clean.hidden
        inputs, at, possible = edits.edit_one_input(self.machine, self.label, run, random)
        corrupted = jax.device_get(self._rerun(run._replace(inputs=inputs)))._replace(
            valid=possible
        )
        records, roles = edits.label_tokens(at, clean.tokens.shape[1], 1 + self.scratchpad)
        return PairBatch(last_answer(clean), last_answer(corrupted), records, roles, 0 * at)

    def role_names(self, hops: int) -> tuple[str, ...]:
        """Where each token stands in relation to the edited input."""
        return edits.role_names(1 + self.scratchpad)

    def causal_variables(self) -> dict[str, Machine]:
        """The automaton's state. On a scratchpad the tokens hold it, so no model has to."""
        table = self.machine.table
        inputs = range(self.num_labels, self.num_labels + table.shape[1])
        state = Machine(table, inputs, self.label, self.machine.start)
        return {} if self.scratchpad else {"state": state}

    def _example(self, key: PRNGKeyArray, chances: Any, steps: int) -> Example:
        automaton, draws = self.machine, jax.random.uniform(key, (3, steps))
        weights, scripts = map(np.array, zip(*automaton.scripts(steps), strict=True))
        script = jnp.asarray(scripts)[weighted_index(jnp.asarray(weights), draws[1, 0])]
        if automaton.resets:
            gaps = 2 ** (draws[2] * (steps - 1).bit_length()).astype(jnp.int32)
            resets = jnp.zeros(steps, bool).at[jnp.cumsum(gaps) - gaps].set(True, mode="drop")
            script = jnp.where(resets, (draws[0] * automaton.resets).astype(jnp.int32), script)
        distribution = (draws[1, 1] * len(chances)).astype(jnp.int32)
        table, chances = jnp.asarray(automaton.table), jnp.asarray(chances)[distribution]

        def step(state: Array, given: Any) -> tuple[Array, Any]:
            scripted, draw = given
            symbol = jnp.where(scripted == FREE, weighted_index(chances[state], draw), scripted)
            return table[state, symbol], (symbol, table[state, symbol])

        _, (inputs, states) = jax.lax.scan(step, jnp.int32(automaton.start), (script, draws[0]))
        return self._encode(Run(inputs, states, distribution))

    def _encode(self, run: Run) -> Example:
        targets, tokens = jnp.asarray(self.label)[run.states], run.inputs + self.num_labels
        if self.scratchpad:
            tokens = jnp.stack([tokens, targets], -1).ravel()[:-1]
        everywhere: Bool[Array, " steps"] = jnp.ones(len(targets), bool)
        positions = jnp.arange(len(targets)) * (1 + self.scratchpad)
        length, valid = jnp.int32(len(tokens)), jnp.ones((), bool)
        return Example(tokens, length, positions, targets, everywhere, everywhere, valid, run)

    @partial(jax.jit, static_argnames="self")
    def _rerun(self, runs: Run) -> Example:
        states = jax.vmap(partial(simulate, self.machine))(runs.inputs)
        return jax.vmap(self._encode)(runs._replace(states=states))


@cache
def _blind_guesses(task: Automata, split: str) -> Float[np.ndarray, "distributions steps"]:
    """The chance of the likeliest label at each position, from the exact spread of the states."""
    automaton, steps = task.machine, task.steps(split)
    best = []
    count, inputs = automaton.table.shape
    for chances in task.chances(split):
        labels = np.zeros((steps, task.num_labels))
        for weight, script in automaton.scripts(steps):
            # A reset makes all states equally likely, and a permutation leaves them so.
            spread = (
                np.full(count, 1 / count)
                if automaton.resets
                else 1.0 * (np.arange(count) == automaton.start)
            )
            for step, symbol in enumerate(script):
                flow = spread[:, None] * (
                    chances if symbol == FREE else np.arange(inputs) == symbol
                )
                spread = np.bincount(automaton.table.ravel(), flow.ravel(), count)
                labels[step] += weight * np.bincount(task.label, spread, task.num_labels)
        best.append(labels.max(-1))
    return np.array(best)
