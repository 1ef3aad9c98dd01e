"""Associative Treecall (Arora et al., 2025): a grammar's yield with no markers, then a terminal.

The answer is the parent of that terminal's rightmost mention. `task.rules` chooses where the trees
come from: `level_trees.py`, or the authors' own grammars in `arora_trees.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import LARGEST_SEED, option
from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.base import MAIN_SPLITS, Details, Split, Task, Tokens
from atrpp_jax.tasks.examples import Example, PairBatch, Subset, host_random
from atrpp_jax.tasks.pointers import gather, namespace, weighted_index
from atrpp_jax.tasks.recall.arora_trees import AroraTrees
from atrpp_jax.tasks.recall.level_trees import LevelTrees
from atrpp_jax.tasks.recall.parses import Parse, answers, rightmost
from atrpp_jax.tasks.recall.task import CORRUPTIONS
from atrpp_jax.tasks.rows import numbered

_FLOOR_EXAMPLES = 8192
_AMBIGUOUS = (
    "in Arora et al.'s grammars the tokens do not always determine the answer, so no model can "
    "reach an accuracy of 1. With task.rules='levels' they do"
)


class Treecall(Task):
    """Recall of a terminal's parent, in the yield of a tree that carries no markers."""

    depth: int = option(3, "Levels below the root.", minimum=2, maximum=8, defines_tokens=True)
    max_children: int = option(
        3, "The most children of a terminal.", minimum=2, maximum=16, defines_tokens=True
    )
    terminals: int = option(
        8, "Terminals on each level.", minimum=4, maximum=1024, defines_tokens=True
    )
    head: str = option(
        "right", "A parent's side of its children.", choices=("right", "left"), defines_tokens=True
    )
    grammar_seed: int = option(
        0, "Draws the rules' probabilities.", minimum=0, maximum=LARGEST_SEED, defines_tokens=True
    )
    queries: int = option(8, "Queries after each training document.", minimum=1, maximum=256)
    rules: str = option(
        "levels",
        "levels: each yield has one parse. The others are Arora et al.'s random grammars.",
        choices=("levels", "arora", "arora_long", "arora_wide"),
        defines_tokens=True,
    )
    longest_of: int = option(
        1, "Each document is the longest of this many, from one grammar.", minimum=1, maximum=256
    )

    corruptions = CORRUPTIONS
    training_only = ("queries",)
    query_start = "EOS"

    def setup(self) -> None:
        """Checks the fields, and draws the grammar."""
        self.trees: LevelTrees | AroraTrees
        if self.rules == "levels":
            sizes = self.depth, self.max_children, self.terminals
            self.trees = LevelTrees(*sizes, self.head, self.grammar_seed)
        else:
            for field in ("depth", "max_children", "terminals"):
                if getattr(self, field) != getattr(Treecall, field):
                    remedy = f"task.rules={self.rules} has its own sizes; leave this field out"
                    raise bad_value(f"task.{field}", getattr(self, field), remedy)
            self.trees = AroraTrees(self.rules, self.head, self.grammar_seed)
        terminals = self.trees.terminals
        self.vocabulary = Tokens([*numbered("T", 0, terminals), "EOS", "PAD"], answers=terminals)
        self.splits = dict.fromkeys(MAIN_SPLITS, Split())
        self.has_anchors = self.head == "right"  # A parent on the left cannot see its children.

    def details(self) -> Details:
        """Training asks several queries of a document, and evaluation one."""
        return Details(
            warnings=() if self.rules == "levels" else (_AMBIGUOUS,),
            floor_is_measured=True,
            independent_errors=True,
            shares_documents=True,
            query_corruptions=("referent_query",),
        )

    def sample(self, key: PRNGKeyArray, split: Split) -> Example:
        """A document with one query."""
        return self._example(key, 1)

    def training_example(self, key: PRNGKeyArray) -> Example:
        """A document with `queries` queries."""
        return self._example(key, self.queries)

    def sequence_length(self, split: str) -> int:
        """The largest tree, EOS, and the queries: several in training, and otherwise one."""
        return self.trees.size + 1 + (self.queries if split == "train" else 1)

    def exact_floor(self, split: str) -> float:
        """Measured: the best guess from the document, without the query."""
        return self._measured_floor

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """By the level of the queried terminal, if terminals have levels."""
        if not isinstance(self.trees, LevelTrees):
            return
        parse, level_of = examples.hidden, self.trees.level
        for level in range(1, self.depth + 1):
            floor = self._best_guess(parse, level_of[parse.terminal] == level)
            yield Subset("level", str(level), level_of[parse.asked] == level, floor)

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """Each example with one of the edits that change its answer, chosen at random."""
        clean = sampled.draw(self, keys, split)
        parse, random = clean.hidden, host_random(keys)
        referent = rightmost(parse.terminal, parse.asked)
        answer = gather(parse.parent, referent)
        # Each candidate edit is tried in full, so that other mentions cannot undo it.
        edits = self.trees.candidate_edits(parse, corruption, random)
        works: Any = np.stack(
            [ok & (answers(edit) != clean.targets)[:, 0] for edit, ok in edits], 1
        )
        choice = weighted_index(works, random.rand(len(keys)))

        def chosen(*candidates: np.ndarray) -> np.ndarray:
            return np.stack(candidates, 1)[np.arange(len(keys)), choice]

        edited = jax.tree.map(chosen, *(edit for edit, _ in edits))
        rival = rightmost(edited.terminal, edited.asked)
        rival_answer = gather(parse.parent, rival)

        position, end = np.arange(self.trees.size + 2), clean.length[:, None] - 2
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
        parse = sampled.first_examples(self, "validation", _FLOOR_EXAMPLES).hidden
        return round(self._best_guess(parse, parse.terminal >= 0), 4)

    def _best_guess(self, parse: Parse, among: Bool[np.ndarray, "batch nodes"]) -> float:
        weights = self.trees.query_weights(parse)
        chances = weights * among / weights.sum(1, keepdims=True)
        votes = np.zeros((len(chances), self.trees.terminals))
        np.add.at(
            votes, (np.arange(len(votes))[:, None], gather(parse.terminal, parse.parent)), chances
        )
        return float(votes.max(1).sum() / max(chances.sum(), 1e-30))

    def _example(self, key: PRNGKeyArray, queries: int) -> Example:
        parse, draws = self._longest_tree(key, queries)
        referents = weighted_index(self.trees.query_weights(parse)[None], draws)
        return self._encode(parse._replace(asked=parse.terminal[referents]))

    def _longest_tree(self, key: PRNGKeyArray, queries: int) -> tuple[Parse, Any]:
        """Other sizes of tree need another grammar. This raises the load within one grammar."""
        if self.longest_of == 1:
            return self.trees.draw(key, queries)
        keys = jax.random.split(key, self.longest_of)
        drawn = jax.vmap(lambda key: self.trees.draw(key, queries))(keys)
        longest = (drawn[0].terminal >= 0).sum(-1).argmax()
        return jax.tree.map(lambda part: part[longest], drawn)

    def _encode(self, parse: Parse) -> Example:
        xp, queries = namespace(parse.terminal), parse.asked.shape[-1]
        end = (parse.terminal >= 0).sum(-1, keepdims=True)
        position = xp.arange(self.trees.size + 1 + queries)
        document = gather(parse.terminal, xp.minimum(position, end - 1))
        asked = gather(parse.asked, xp.clip(position - end - 1, 0, queries - 1))
        tail = xp.where(
            position == end,
            self.trees.terminals,
            xp.where(position > end + queries, self.trees.terminals + 1, asked),
        )
        tokens, yes = xp.where(position < end, document, tail), xp.ones(parse.asked.shape, bool)
        length, positions = end[..., 0] + 1 + queries, end + 1 + xp.arange(queries)
        numbers = (x.astype(xp.int32) for x in (tokens, length, positions, answers(parse)))
        return Example(*numbers, yes, yes, yes[..., 0], parse)  # type: ignore[call-arg]
