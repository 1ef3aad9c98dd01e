import collections

import numpy as np
import pytest

from atrpp_jax.tasks.pairs import draw_pairs
from tests import builders, solver


def recall(task, document):
    assert len(set(document)) == len(document)
    return dict(zip(document[::2], document[1::2], strict=True))


def treecall(task, document):
    """Parses with a stack, from the documented number of children of each terminal."""
    config, stack, parent = task.config, [], {}
    order = range(len(document)) if config.head == "right" else reversed(range(len(document)))
    for at in order:
        level, kind = divmod(int(document[at][2:]), config.terminals)
        children = max(1 + kind % config.max_children, 2 * (level == 0)) * (level < config.depth)
        for _ in range(children):
            child, child_level = stack.pop()
            assert child_level == level + 1
            parent[child] = document[at]
        stack.append((at, level))
    assert len(stack) == 1
    return {document[at]: parent[at] for at in sorted(parent)}


CASES = pytest.mark.parametrize(
    ("fields", "solve"),
    [
        ({"name": "recall"}, recall),
        ({"name": "treecall"}, treecall),
        ({"name": "treecall", "head": "left", "depth": 2}, treecall),
    ],
    ids=["pairs", "right", "left"],
)


def answers(task, solve, tokens):
    end = tokens.index("EOS")
    table = solve(task, tokens[:end])
    return {at: table[tokens[at]] for at in range(end + 1, len(tokens))}


@CASES
def test_a_solver_agrees_with_every_label_and_with_the_floor(fields, solve):
    task = builders.task(**fields)
    for split in task.splits:
        guesses = []
        for tokens, targets in solver.rows(task, next(task.plain_batches(split, 1, 128))):
            assert answers(task, solve, tokens) == targets
            table = solve(task, tokens[: tokens.index("EOS")])
            guesses.append(max(collections.Counter(table.values()).values()) / len(table))
        assert np.mean(guesses) == pytest.approx(task.floor(split), abs=0.03)


def test_the_longest_of_several_trees_is_of_the_same_grammar():
    plain, longer = builders.task("treecall"), builders.task("treecall", longest_of=4)
    examples = longer.examples("test", 1, 512)
    for tokens, targets in solver.rows(longer, examples):
        assert answers(plain, treecall, tokens) == targets
    longest = plain.examples("test", 1, 2048).length.reshape(-1, 4).max(1)
    assert examples.length.mean() == pytest.approx(longest.mean(), rel=0.04)


@CASES
@pytest.mark.parametrize(
    ("corruption", "edits"), [("referent_document", 2), ("referent_query", 1), ("value", 1)]
)
def test_corruptions_are_well_formed_and_change_the_answer(fields, solve, corruption, edits):
    task = builders.task(**fields)
    pairs = draw_pairs(task, "test", corruption, 0, 0, 48)
    rows = zip(
        solver.rows(task, pairs.clean),
        solver.rows(task, pairs.corrupted),
        pairs.roles,
        pairs.records,
        strict=True,
    )
    for (clean, answer), (edited, changed), roles, records in rows:
        assert answers(task, solve, clean) == answer != changed == answers(task, solve, edited)
        assert np.not_equal(clean, edited).sum() == edits
        key, value = list(roles).index(0), list(roles).index(1)
        assert [clean[key], clean[value]] == [clean[-1], *answer.values()]
        assert records[key] == records[value]
        assert (records == records[key]).sum() == 2 or corruption == "referent_query"
