"""Associative Treecall (Arora et al., 2025): a grammar's yield with no markers, then a terminal.

The answer is the parent of that terminal's rightmost mention. Each terminal belongs to one level of
the tree and has a fixed number of children, so a yield has one parse, and the answer is determined.
The authors' own grammars, which `task.rules` chooses, are in `arora_treecall.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import LARGEST_SEED, option
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.curriculum import Aids
from atrpp_jax.tasks.examples import Example, PairBatch, Subset, host_random
from atrpp_jax.tasks.pointers import follow, gather, inverse, namespace, ranks, weighted_index
from atrpp_jax.tasks.recall.task import CORRUPTIONS

_MAX_NODES = 512
_FLOOR_EXAMPLES = 8192


class Parse(NamedTuple):
    """By place in the document. Padding has the terminal -1."""

    terminal: Int[Any, "*batch nodes"]
    parent: Int[Any, "*batch nodes"]
    asked: Int[Any, "*batch queries"]  # Terminals.


class Treecall(Task):
    """Recall of a terminal's parent, in the yield of a tree that carries no markers."""

    depth: int = option(3, "Levels below the root.", minimum=2, maximum=8)
    max_children: int = option(3, "The most children of a terminal.", minimum=2, maximum=16)
    terminals: int = option(8, "Terminals on each level.", minimum=4, maximum=1024)
    head: str = option("right", "A parent's side of its children.", choices=("right", "left"))
    grammar_seed: int = option(
        0, "Draws the rules' probabilities.", minimum=0, maximum=LARGEST_SEED
    )
    queries: int = option(8, "Queries after each training document.", minimum=1, maximum=256)
    rules: str = option(
        "levels",
        "levels: each yield has one parse. The others are Arora et al.'s random grammars.",
        choices=("levels", "arora", "arora_long", "arora_wide"),
    )

    corruptions = CORRUPTIONS
    query_corruptions = ("referent_query",)
    training_only = ("queries",)
    shares_documents = True
    independent_errors = True

    def setup(self) -> None:
        """Checks the fields, and works out what follows from them."""
        children = self.max_children
        if (size := (children ** (self.depth + 1) - 1) // (children - 1)) > _MAX_NODES:
            remedy = f"a tree could have {size} nodes, past the limit of {_MAX_NODES}; use less"
            raise bad_value("task.depth", self.depth, remedy)
        self._size, self.query_marker = size, self.num_answers
        self.has_anchors = self.head == "right"  # A parent on the left cannot see its children.
        self.level, kind = np.divmod(np.arange(self.num_answers), self.terminals)
        self.arity = np.where(self.level < self.depth, 1 + kind % children, 0)
        self.arity[: self.terminals] = np.maximum(self.arity[: self.terminals], 2)
        random = np.random.RandomState(self.grammar_seed)
        self._chances = random.dirichlet([2.0] * self.terminals, (len(kind), children)).astype(
            np.float32
        )

    @cached_property
    def token_parts(self) -> Int[np.ndarray, "vocabulary parts"]:
        """The terminals, then EOS and PAD, each with an embedding of its own."""
        return np.arange(self.num_answers + 2)[:, None]

    @cached_property
    def num_answers(self) -> int:
        """Any terminal can be an answer."""
        return (self.depth + 1) * self.terminals

    def floor(self, split: str) -> float:
        """Measured: the best guess from the document, without the query."""
        return self._measured_floor

    def token_name(self, token: int) -> str:
        """`T:5` for a terminal, or EOS or PAD."""
        return (
            f"T:{token}" if token < self.num_answers else ("EOS", "PAD")[token - self.num_answers]
        )

    def sequence_length(self, split: str) -> int:
        """The largest tree, EOS, and the queries: several in training, and otherwise one."""
        return self._size + 1 + (self.queries if split == "train" else 1)

    def training_example(self, key: PRNGKeyArray, hint_rate: Any, aids: Aids) -> Example:
        """A document with `queries` queries."""
        return self._example(key, self.queries)

    def evaluation_batch(self, keys: PRNGKeyArray, split: str) -> Example:
        """Documents with one query each."""
        return self._batch(keys)

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """By the level of the queried terminal."""
        parse = examples.hidden
        for level in range(1, self.depth + 1):
            floor = self._best_guess(parse, self.level[parse.terminal] == level)
            yield Subset("level", str(level), self.level[parse.asked] == level, floor)

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """Each example with one of the edits that change its answer, chosen at random."""
        clean = self.fetch(self.evaluation_batch(keys, split), len(keys))
        parse, random = clean.hidden, host_random(keys)
        referent = rightmost(parse.terminal, parse.asked)
        answer = gather(parse.parent, referent)
        # Each candidate edit is tried in full, so that other mentions cannot undo it.
        edits = self._candidate_edits(parse, corruption, random)
        works: Any = np.stack(
            [ok & (_answers(edit) != clean.targets)[:, 0] for edit, ok in edits], 1
        )
        choice = weighted_index(works, random.rand(len(keys)))

        def chosen(*candidates: np.ndarray) -> np.ndarray:
            return np.stack(candidates, 1)[np.arange(len(keys)), choice]

        edited = jax.tree.map(chosen, *(edit for edit, _ in edits))
        rival = rightmost(edited.terminal, edited.asked)
        rival_answer = gather(parse.parent, rival)

        position, end = np.arange(self._size + 2), clean.length[:, None] - 2
        parts = [position == place for place in (referent, answer, rival, rival_answer)]
        roles = np.select(
            [*parts, position < end, position < end + 2], [0, 1, 2, 3, 4, 5 + position - end], -1
        )
        records = np.select(
            [parts[0] | parts[1], parts[3], position < end], [referent, rival, position], -1
        )
        corrupted = self._encode(edited)._replace(valid=works.any(1))
        return PairBatch(clean, corrupted, records, roles, 0 * choice)

    def role_names(self, hops: int) -> tuple[str, ...]:
        """A child and its parent stand for a key and its value."""
        pairs = (
            f"{record}/{field}" for record in ("referent", "rival") for field in ("child", "parent")
        )
        return (*pairs, "other/T", "query/EOS", "query/T")

    @cached_property
    def _measured_floor(self) -> float:
        parse = self.examples("validation", 0, _FLOOR_EXAMPLES).hidden
        return round(self._best_guess(parse, parse.terminal >= 0), 4)

    def _best_guess(self, parse: Parse, among: Bool[np.ndarray, "batch nodes"]) -> float:
        weights = self._query_weights(parse)
        chances = weights * among / weights.sum(1, keepdims=True)
        votes = np.zeros((len(chances), self.num_answers))
        np.add.at(
            votes, (np.arange(len(votes))[:, None], gather(parse.terminal, parse.parent)), chances
        )
        return float(votes.max(1).sum() / max(chances.sum(), 1e-30))

    def _query_weights(self, parse: Parse) -> Any:
        """In proportion to the chance that each place of the document is the one asked about."""
        return askable(parse)

    def _candidate_edits(
        self, parse: Parse, corruption: str, random: np.random.RandomState
    ) -> list[tuple[Parse, Any]]:
        """Edited parses, each with the rows in which that edit is allowed."""
        referent = rightmost(parse.terminal, parse.asked)
        answer = gather(parse.parent, referent)
        choices = range(self.terminals if corruption == "value" else self._size)
        return [self._edited(parse, corruption, referent, answer, choice) for choice in choices]

    def _edited(
        self, parse: Parse, corruption: str, referent: Any, answer: Any, choice: int
    ) -> tuple[Parse, Any]:
        """The edit, and whether it keeps the tree's shape and a parent for the query."""
        terminal, place = parse.terminal, np.arange(self._size)
        if corruption == "referent_query":
            asked = np.maximum(terminal[:, [choice]], 0)
            return parse._replace(asked=asked), askable(parse)[:, choice]
        if corruption == "value":
            old = gather(terminal, answer)
            new = old - old % self.terminals + choice
            edited = np.where(place == answer, new, terminal)
        else:
            old, new = parse.asked, terminal[:, [choice]]
            edited = np.select([place == referent, place == choice], [new, old], terminal)
        alike = (
            (new >= 0) & (self.level[new] == self.level[old]) & (self.arity[new] == self.arity[old])
        )
        if corruption == "referent_document":
            alike &= rightmost(edited, old) == choice
        return parse._replace(terminal=edited), alike[:, 0]

    def _example(self, key: PRNGKeyArray, queries: int) -> Example:
        """Fills a complete tree level by level, and then drops the children that no rule made."""
        children = self.max_children
        draws, slots = jax.random.uniform(key, (self._size + queries,)), np.arange(children)
        levels, start = [(draws[:1] * self.terminals).astype(jnp.int32)], 1
        for level in range(1, self.depth + 1):
            above, mine = levels[-1], draws[start : start + children**level].reshape(-1, children)
            chosen = level * self.terminals + weighted_index(
                jnp.asarray(self._chances)[above], mine
            )
            exists = (above >= 0)[:, None] & (slots < jnp.asarray(self.arity)[above][:, None])
            levels.append(jnp.where(exists, chosen, -1).ravel())
            start += children**level
        terminal = jnp.concatenate(levels)
        place = ranks(np.argsort(self._reading_order(0)) + self._size * (terminal < 0))
        node = inverse(place)
        parent = jnp.where(terminal[node] < 0, -1, follow(place, (node - 1) // children))
        parse = Parse(terminal[node], parent, jnp.zeros(0))
        referents = weighted_index(askable(parse)[None], draws[self._size :])
        return self._encode(parse._replace(asked=parse.terminal[referents]))

    def _reading_order(self, node: int) -> list[int]:
        first = node * self.max_children + 1
        children = range(first, min(first + self.max_children, self._size))
        below = [lower for child in children for lower in self._reading_order(child)]
        return [*below, node] if self.head == "right" else [node, *below]

    @partial(jax.jit, static_argnames="self")
    def _batch(self, keys: PRNGKeyArray) -> Example:
        return jax.vmap(lambda key: self._example(key, 1))(keys)

    def _encode(self, parse: Parse) -> Example:
        xp, queries = namespace(parse.terminal), parse.asked.shape[-1]
        end = (parse.terminal >= 0).sum(-1, keepdims=True)
        position = xp.arange(self._size + 1 + queries)
        document = gather(parse.terminal, xp.minimum(position, end - 1))
        asked = gather(parse.asked, xp.clip(position - end - 1, 0, queries - 1))
        tail = xp.where(
            position == end,
            self.num_answers,
            xp.where(position > end + queries, self.num_answers + 1, asked),
        )
        tokens, yes = xp.where(position < end, document, tail), xp.ones(parse.asked.shape, bool)
        length, positions = end[..., 0] + 1 + queries, end + 1 + xp.arange(queries)
        numbers = (x.astype(xp.int32) for x in (tokens, length, positions, _answers(parse)))
        return Example(*numbers, yes, yes, yes[..., 0], parse)  # type: ignore[call-arg]


def rightmost(terminal: Int[Any, "*batch nodes"], asked: Int[Any, "*batch queries"]) -> Any:
    """The place of each asked terminal's last mention."""
    place = namespace(terminal).arange(terminal.shape[-1])
    return ((terminal[..., None, :] == asked[..., None]) * place).max(-1)


def askable(parse: Parse) -> Bool[Any, "*batch nodes"]:
    """The rightmost mention of each terminal that has a parent."""
    place = namespace(parse.terminal).arange(parse.terminal.shape[-1])
    return (parse.parent >= 0) & (rightmost(parse.terminal, parse.terminal) == place)


def _answers(parse: Parse) -> Int[Any, "*batch queries"]:
    return gather(parse.terminal, gather(parse.parent, rightmost(parse.terminal, parse.asked)))
