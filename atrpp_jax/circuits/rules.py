"""Compiles rules on small whole numbers into the weights of an ordinary Transformer.

A **variable** is a number in the residual stream, with one channel for each of its bits. A block
has attention heads, which fetch or add up channels from other positions, and then an MLP, whose
hidden units are rules: "if these variables have these values, write those".
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from atrpp_jax.circuits.blueprint import Blueprint, Channels, Circuit, Language, Link
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.tasks.automata.task import Automata
from atrpp_jax.tasks.registry import make_task

MAX_PARAMETERS = 100_000_000

# exp(-128) is exactly 0 in float32, so a head whose best score leads by this much is exact.
MARGIN = 128.0

Variable = tuple[int, ...]  # Its channels, from the lowest bit up.
Amounts = dict[int, float]  # By channel.


class Head(NamedTuple):
    """Attention's logit is the sum of weight * query[source] * key[target] over the `scores`."""

    scores: list[Link]
    copies: list[Link]  # From channels of the attended token to channels of the attending one.


class Unit(NamedTuple):
    """A hidden unit, which adds `relu(inputs . x + bias) * outputs` to the residual stream x."""

    inputs: Amounts
    bias: float
    outputs: Amounts


@dataclasses.dataclass
class Block:
    """Heads, and then the units of the MLP."""

    heads: Sequence[Head] = ()
    units: list[Unit] = dataclasses.field(default_factory=list)


def bits(variable: Variable, value: int) -> Amounts:
    """What each of the variable's channels holds, when it has that value.

    >>> bits((7, 8, 9), 6)
    {7: 0, 8: 1, 9: 1}
    """
    return {channel: int(value) >> place & 1 for place, channel in enumerate(variable)}


def automata_task(language: Language, circuit: str) -> Automata:
    """The task, if a circuit that simulates automata can read it."""
    task = make_task(language.settings).definition
    if not isinstance(task, Automata) or task.scratchpad:
        remedy = "this circuit needs a task such as automata:Grid4, and no scratchpad"
        raise bad_value("model.name", circuit, remedy)
    return task


class RuleCircuit(Blueprint):
    """A Transformer under construction. `attend` starts a block, and rules then fill its MLP.

    With `rounds`, a rule takes two units and tolerates small errors in what it reads. A circuit
    needs that if it adds up, since attention's sums are inexact.
    """

    def __init__(self, language: Language, name: str, rounds: bool) -> None:
        super().__init__(language)
        self.name, self.rounds = name, rounds
        self.blocks: list[Block] = []
        self._by_token: dict[int, np.ndarray] = {int(self.one[0]): np.ones(len(language.tokens))}
        self._by_position: dict[int, np.ndarray] = {}
        self._most_units = 1

        at = np.arange(language.length)
        self.is_first = (self.by_position(at == 0),)
        self._place = self.by_position(at)
        self._log_spare_weight = self.by_position(np.log(language.length - at))
        # Position t as a turn of each period 2, 4, 8, ...: two positions differ by half of one.
        self._periods = 2 ** np.arange(1, language.length.bit_length() + 1)
        self._cosines = [self.by_position(np.cos(2 * np.pi * at / p)) for p in self._periods]
        self._sines = [self.by_position(np.sin(2 * np.pi * at / p)) for p in self._periods]

    def variable(self, values: int) -> Variable:
        """New channels, for a number below `values`. It starts at 0."""
        return tuple(self.take((values - 1).bit_length()).tolist())

    def by_position(self, values: np.ndarray) -> int:
        """A new channel, which the position embedding fills."""
        (channel,) = self.take(1).tolist()
        self._by_position[channel] = values
        return channel

    def by_input(self, values: np.ndarray, count: int) -> Variable:
        """A new variable below `count`, to which the embedding gives `values[input]`."""
        variable = self.variable(count)
        for place, channel in enumerate(variable):  # The labels' tokens come before the inputs'.
            self._by_token[channel] = np.pad(values >> place & 1, (self.language.answers, 0))
        return variable

    def attend(self, *heads: Head) -> None:
        """Starts a block with these heads."""
        self.blocks.append(Block(heads))

    def from_earlier(self, distance: int, copies: Mapping[Variable, Variable]) -> Head:
        """Copies variables from that many positions back. Too early, it copies from somewhere."""
        scores: list[Link] = []
        for period, cos, sin in zip(self._periods, self._cosines, self._sines, strict=True):
            # The sum of these four is MARGIN * cos(the angle of t - distance - s).
            turn = 2 * np.pi * distance / period
            along, across = MARGIN * np.cos(turn), MARGIN * np.sin(turn)
            scores += [
                (cos, cos, along),
                (sin, cos, across),
                (sin, sin, along),
                (cos, sin, -across),
            ]
        return Head(scores, _links(copies))

    def from_latest(self, matches: Iterable[Link], copies: Mapping[Variable, Variable]) -> Head:
        """Copies variables from the latest position where a link's two channels both hold 1."""
        lead = MARGIN * self.language.length
        scores = [(source, target, weight * lead) for source, target, weight in matches]
        return Head([*scores, (self.one, self._place, MARGIN)], _links(copies))

    def from_first(self, copies: Mapping[Variable, Variable]) -> Head:
        """Copies variables from position 0."""
        return Head([(self.one, self.is_first, MARGIN)], _links(copies))

    def running_sums(self, totals: Mapping[int, int]) -> Head:
        """Adds up each channel, which must be 0 at position 0, into another.

        Attention gives a mean. So position 0 takes whatever weight makes the divisor a constant.
        """
        length = float(self.language.length)
        copies = [(source, total, length) for source, total in totals.items()]
        return Head([(self._log_spare_weight, self.is_first, 1.0)], copies)

    def rule(self, when: Mapping[Variable, int], add: Amounts) -> None:
        """Adds to those channels, at each position where the variables have those values."""
        wanted = {c: bit for variable, n in when.items() for c, bit in bits(variable, n).items()}
        if any(add.values()):
            # Their sum is the count of wanted ones, less 1 for each bit that is wrong.
            signs = {channel: 2.0 * bit - 1 for channel, bit in wanted.items()}
            self._from_threshold(signs, round(sum(wanted.values())), add)

    def by_value(self, number: Amounts, values: range, outputs: Sequence[Amounts]) -> None:
        """Adds `outputs[n % len(outputs)]`, where n is a weighted sum of channels, in `values`."""
        before: Amounts = {}
        for value in values:
            now = outputs[value % len(outputs)]
            change = {c: now.get(c, 0) - before.get(c, 0) for c in now.keys() | before.keys()}
            self._from_threshold(number, value, change)
            before = now

    def label(self, value: int) -> Amounts:
        """What makes the model answer with that label."""
        return {int(self.answer[value]): 1.0}

    def compile(self) -> Circuit:
        """The weights. A head gets one channel for each channel that it scores or copies."""
        heads = max(1, *(len(block.heads) for block in self.blocks))
        needed = [
            len(_sources(links)) for block in self.blocks for head in block.heads for links in head
        ]
        head_size = max(-(-self.width // heads), *needed, 1)
        self.take(heads * head_size - self.width)
        self._check_size()
        embedding = {
            "table": self._table(self._by_token, len(self.language.tokens)),
            "positions": self._table(self._by_position, self.language.length),
        }
        blocks = [
            {"mixer": self._attention(block.heads, head_size), "mlp": self._mlp(block.units)}
            for block in self.blocks
        ]
        return self.finish(
            embedding,
            blocks,
            heads=heads,
            positions="learned",
            activation="relu",
            mlp_ratio=self._most_units / self.width,
        )

    def too_large(self, cause: str) -> InputError:
        """The error for an automaton that is past a limit."""
        return bad_value("model.name", self.name, f"{cause}; use a smaller automaton")

    def _from_threshold(self, number: Amounts, threshold: int, add: Amounts) -> None:
        """Adds if a whole number is at the threshold. With `rounds`, also if it is above."""
        units = self.blocks[-1].units
        if self.rounds:  # A ramp from 3/4 below the threshold to 1/4 below it.
            doubled = {channel: 2 * weight for channel, weight in number.items()}
            units.append(Unit(doubled, 1.5 - 2 * threshold, add))
            units.append(Unit(doubled, 0.5 - 2 * threshold, {c: -x for c, x in add.items()}))
        else:
            units.append(Unit(number, 1 - threshold, add))
        self._most_units = max(self._most_units, len(units))
        self._check_size()

    def _check_size(self) -> None:
        in_block = self.width * (4 * self.width + 2 * self._most_units)
        if len(self.blocks) * in_block > MAX_PARAMETERS:
            raise self.too_large(f"it would have more than {MAX_PARAMETERS:,} parameters")

    def _table(self, columns: Mapping[int, np.ndarray], rows: int) -> np.ndarray:
        table = np.zeros((rows, self.width), np.float32)
        for channel, values in columns.items():
            table[:, channel] = values
        return table

    def _attention(self, heads: Sequence[Head], size: int) -> dict[str, Any]:
        query, key, value, output = np.zeros((4, self.width, self.width), np.float32)
        for index, head in enumerate(heads):
            for reads, writes, links in ((query, key, head.scores), (value, output.T, head.copies)):
                sources = _sources(links)
                inner = index * size + np.arange(len(sources))
                reads[sources, inner] = 1
                writes[:, inner] = self.matrix(links)[sources].T
        query *= size**0.5  # Attention divides by this.
        kernels = {"query": query, "key": key, "value": value, "output": output}
        return {name: {"kernel": kernel} for name, kernel in kernels.items()}

    def _mlp(self, units: Sequence[Unit]) -> dict[str, Any]:
        inputs, outputs = np.zeros((2, self._most_units, self.width), np.float32)
        bias = np.zeros(self._most_units, np.float32)
        for index, unit in enumerate(units):
            inputs[index, list(unit.inputs)] = list(unit.inputs.values())
            outputs[index, list(unit.outputs)] = list(unit.outputs.values())
            bias[index] = unit.bias
        return {"input": {"kernel": inputs.T, "bias": bias}, "output": {"kernel": outputs}}


def _links(copies: Mapping[Variable, Variable]) -> list[Link]:
    return [(source, target, 1.0) for source, target in copies.items() if source]


def _sources(links: Iterable[Link]) -> Channels:
    return np.array(sorted({int(c) for source, _, _ in links for c in np.ravel(source)}), int)
