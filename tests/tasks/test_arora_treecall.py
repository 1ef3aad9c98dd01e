import collections
import random
from functools import cache

import numpy as np
import pytest

from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.tasks.recall import arora_grammar
from tests import builders
from tests.tasks.named_rows import assert_same_mean, rows


def rules_of(grammar, symbol):
    return [rule[rule >= 0].tolist() for rule in grammar.rules[symbol - grammar.terminals]]


def derived(grammar, draw, symbol, head):
    """A yield by plain recursion, as a list of [terminal, parent], and the node at its top."""
    if symbol < grammar.terminals:
        return [node := [symbol, None]], node
    number = symbol - grammar.terminals
    top = [draw.choices(range(grammar.terminals), grammar.head_chances[number])[0], None]
    nodes = []
    for child in draw.choices(rules_of(grammar, symbol), grammar.rule_chances[number])[0]:
        below, child_top = derived(grammar, draw, child, head)
        child_top[1] = top
        nodes += below
    return [*nodes, top] if head == "right" else [top, *nodes], top


def example_by_the_authors_rules(grammar, draw, head, longest):
    """The terminals, and the places of the asked one and of its parent."""
    while True:
        nodes, _ = derived(grammar, draw, grammar.terminals + draw.randrange(40), head)
        place = {id(node): at for at, node in enumerate(nodes)}
        children = collections.defaultdict(list)
        for at in {node[0]: at for at, node in enumerate(nodes)}.values():
            if nodes[at][1]:
                children[place[id(nodes[at][1])]].append(at)
        if 3 <= len(nodes) <= longest and children:
            parent = draw.choice(sorted(children))
            return [node[0] for node in nodes], draw.choice(children[parent]), parent


def statistics(terminals, asked, parent):
    size = len(terminals)
    shape = [size, size == 3, size > 15, asked, abs(parent - asked), parent in (0, size - 1)]
    return [*shape, *(np.bincount(terminals, minlength=20) / size), terminals[parent]]


@pytest.mark.parametrize("head", ["right", pytest.param("left", marks=pytest.mark.slow)])
def test_the_rows_have_the_statistics_of_a_plain_derivation(head):
    task, draw = builders.task("treecall", rules="arora", head=head), random.Random(0)
    examples, ours = task.examples("test", 1, 2048), []
    for tokens, length, parent, (target,) in zip(
        examples.tokens, examples.length, examples.hidden.parent, examples.targets, strict=True
    ):
        terminals = tokens[: length - 2]
        asked = np.flatnonzero(terminals == tokens[length - 1])[-1]
        assert terminals[parent[asked]] == target
        ours.append(statistics(terminals, asked, parent[asked]))
    longest = task.sequence_length("test") - 2
    theirs = [
        example_by_the_authors_rules(task.definition.trees.grammar, draw, head, 1024)
        for _ in range(2048)
    ]
    kept = [example for example in theirs if len(example[0]) <= longest]
    assert len(kept) >= 0.996 * len(theirs)
    assert_same_mean(ours, [statistics(*example) for example in kept])


def possible_parents(grammar, terminals, asked):
    """Over all the parses of a yield with its heads on the right, from the tokens alone."""

    @cache
    def of_symbol(symbol, start, end):
        """Empty if there is no parse. None stands for one in which no parent is found here."""
        if symbol < grammar.terminals:
            return {None} if terminals[start:end] == [symbol] else set()
        rules = [tuple(rule) for rule in rules_of(grammar, symbol) if rule]
        return set().union(*(of_children(rule, start, end - 1, end - 1) for rule in rules))

    @cache
    def of_children(symbols, start, end, head):
        if not symbols:
            return {None} if start == end else set()
        found = set()
        for middle in range(start + 1, end + 1):
            if first := of_symbol(symbols[0], start, middle):
                first = {terminals[head]} if middle - 1 == asked else first
                rest = of_children(symbols[1:], middle, end, head)
                found |= {one if other is None else other for one in first for other in rest}
        return found

    starts = range(grammar.terminals, grammar.terminals + 40)
    return set().union(*(of_symbol(start, 0, len(terminals)) for start in starts))


def test_a_parser_finds_every_answer():
    task, choices = builders.task("treecall", rules="arora"), []
    for row in rows(task, count=128):
        *terminals, query = [int(name[2:]) for name in row.tokens if name != "EOS"]
        if len(terminals) <= 16:
            asked = max(at for at, terminal in enumerate(terminals) if terminal == query)
            found = possible_parents(task.definition.trees.grammar, terminals, asked)
            assert int(row.scored[len(terminals) + 1][2:]) in found
            choices.append(len(found))
    assert len(choices) > 64 and np.mean(choices) < 1.2


def test_a_grammar_has_the_authors_sizes_and_never_recurs():
    grammar = arora_grammar.random_grammar(3, terminals=20, most_symbols=4)
    sizes = (grammar.rules >= 0).sum(-1)
    assert set((sizes > 0).sum(-1)) == {1, 2, 3, 4, 5} and set(sizes.ravel()) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(sizes > 0, grammar.rule_chances > 0)
    uses = (grammar.rules[..., None] == 20 + np.arange(40)).any((1, 2))
    assert uses.any() and not np.linalg.matrix_power(uses.astype(int), 10).any()


@pytest.mark.parametrize(
    ("corruption", "edits"), [("referent_document", 2), ("referent_query", 1), ("value", 1)]
)
def test_a_corruption_keeps_the_tree_and_changes_the_answer(corruption, edits):
    pairs = draw_pairs(builders.task("treecall", rules="arora"), "test", corruption, 0, 0, 64)
    clean, edited = pairs.clean, pairs.corrupted
    assert ((clean.tokens != edited.tokens).sum(1) == edits).all() and len(pairs.stage) == 64
    assert (clean.targets != edited.targets).all()
    for tokens, length, parent, (target,) in zip(
        edited.tokens, edited.length, clean.hidden.parent, edited.targets, strict=True
    ):
        asked = np.flatnonzero(tokens[: length - 2] == tokens[length - 1])[-1]
        assert parent[asked] >= 0 and tokens[parent[asked]] == target
