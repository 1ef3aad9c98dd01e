"""Treecall's trees from the grammars of Arora et al. (2025), which `task.rules` chooses."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from atrpp_jax.tasks.pointers import gather, namespace, weighted_index
from atrpp_jax.tasks.recall import arora_grammar
from atrpp_jax.tasks.recall.arora_grammar import SHORTEST, Tree
from atrpp_jax.tasks.recall.parses import Parse, askable, rightmost

# The terminals, and the most symbols in a rule. The authors' `max_rhs_len` is one more than that.
_SIZES = {"arora": (20, 4), "arora_long": (20, 9), "arora_wide": (8192, 4)}
_SHARE_KEPT = 0.999  # Rows are padded to the size that holds this share of the yields.


class AroraTrees:
    """What `LevelTrees` does, for a grammar in which a yield may parse two ways.

    A query first draws its answer, uniformly from the parents of the rightmost mentions, and then
    one of those children.
    """

    def __init__(self, rules: str, head: str, seed: int) -> None:
        self.grammar = arora_grammar.random_grammar(seed, *_SIZES[rules])
        share_held = np.cumsum(arora_grammar.size_chances(self.grammar)[SHORTEST:])
        self.size = SHORTEST + int(np.searchsorted(share_held, _SHARE_KEPT * share_held[-1]))
        self.terminals, self._head = self.grammar.terminals, head

    def query_weights(self, parse: Parse) -> Any:
        """Each parent has the weight 1, which its askable children share."""
        xp, can_be_asked = namespace(parse.parent), askable(parse)
        are_siblings = parse.parent[..., :, None] == parse.parent[..., None, :]
        family_size = (are_siblings & can_be_asked[..., None, :]).sum(-1)
        return can_be_asked / xp.maximum(family_size, 1)

    def draw(self, key: PRNGKeyArray, queries: int) -> tuple[Parse, Float[Array, " queries"]]:
        """The first tree that fits and has a terminal to ask for, and a draw for each query."""
        for_trees, for_queries = jax.random.split(key)

        def as_parse(tree: Tree) -> Parse:
            return Parse(tree.terminal, tree.parent, jnp.zeros(0))

        def is_refused(attempt: tuple[int, Tree]) -> Any:
            tree = attempt[1]
            is_long_enough = (tree.terminal >= 0).sum() >= SHORTEST
            return ~(tree.fits & is_long_enough & askable(as_parse(tree)).any())

        def try_again(attempt: tuple[int, Tree]) -> tuple[int, Tree]:
            tree_key = jax.random.fold_in(for_trees, attempt[0])
            tree = arora_grammar.derive(tree_key, self.grammar, self.size, self._head)
            return attempt[0] + 1, tree

        nothing = jnp.full(self.size, -1, jnp.int32)
        no_tree = Tree(nothing, nothing, jnp.array(False))
        parse = as_parse(jax.lax.while_loop(is_refused, try_again, (0, no_tree))[1])
        return parse, jax.random.uniform(for_queries, (queries,))

    def candidate_edits(
        self, parse: Parse, corruption: str, random: np.random.RandomState
    ) -> list[tuple[Parse, Any]]:
        """One random edit that keeps the tree. Its yield need not be in the grammar's language."""
        terminal, place = parse.terminal, np.arange(self.size)
        referent = rightmost(terminal, parse.asked)
        answer_place = gather(parse.parent, referent)
        answer = gather(terminal, answer_place)
        if corruption == "value":
            new = (answer + random.randint(1, self.terminals, answer.shape)) % self.terminals
            edited = np.where(place == answer_place, new, terminal)
            keeps_referent = rightmost(edited, parse.asked) == referent
            return [(parse._replace(terminal=edited), keeps_referent[:, 0])]

        # The rival is the rightmost mention of a terminal with another answer.
        can_be_rival = askable(parse) & (gather(terminal, parse.parent) != answer)
        can_be_rival &= (place != answer_place) & (parse.parent != referent)
        rival = weighted_index(can_be_rival, random.rand(len(terminal)))[:, None]
        if corruption == "referent_query":
            return [(parse._replace(asked=gather(terminal, rival)), can_be_rival.any(1))]
        edited = np.select(
            [place == referent, place == rival], [gather(terminal, rival), parse.asked], terminal
        )
        moves_referent = rightmost(edited, parse.asked) == rival
        return [(parse._replace(terminal=edited), can_be_rival.any(1) & moves_referent[:, 0])]
