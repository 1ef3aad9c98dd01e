import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sympy.combinatorics import Permutation, PermutationGroup

from atrpp_jax.tasks.automata import algebra, catalogue, holonomy
from atrpp_jax.tasks.automata.quotients import faithful_quotient


@st.composite
def tables(draw, most_states=6):
    """Random maps seldom hide a group, so some of the inputs are permutations."""
    states = draw(st.integers(1, most_states))
    any_map = st.lists(st.integers(0, states - 1), min_size=states, max_size=states)
    column = st.one_of(any_map, st.permutations(range(states)))
    return np.array(draw(st.lists(column, min_size=2, max_size=3))).T


def check_walks(table, steps=60):
    cascade, random = holonomy.decompose(table), np.random.RandomState(0)
    for state in random.randint(len(table), size=8):
        coordinates = cascade.coordinates_of(state)
        for symbol in random.randint(table.shape[1], size=steps):
            state, coordinates = table[state, symbol], cascade.step(coordinates, symbol)
            assert cascade.state_of(coordinates) == state
    return cascade


@settings(max_examples=200, deadline=None, derandomize=True)
@given(tables())
def test_the_cascade_follows_a_random_table_with_permutations_and_resets_alone(table):
    for part in check_walks(table).parts:
        for context in part.moves:
            images = {part.after(state, context) for state in range(part.states)}
            assert len(images) in (1, part.states) and images <= set(range(part.states))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(tables(most_states=5))
def test_the_parts_have_just_the_simple_groups_that_are_inside_the_automaton(table):
    inside = {name for group in algebra.describe(table)["groups"] for name in group["factors"]}
    parts = holonomy.describe(table)["parts"]
    assert {name for part in parts for name in part["group"]["factors"]} == inside


@pytest.mark.parametrize("name", [*catalogue.PAPER, "T3", "abab", "addition", "flipflop"])
def test_the_cascade_follows_each_named_automaton(name):
    check_walks(catalogue.named(name).table)


def test_known_decompositions():
    def shape(table):
        return [(p["states"], p["group"]["order"]) for p in holonomy.describe(table)["parts"]]

    # All maps on n points give S(n), S(n - 1), ..., S(2), each on as many tiles.
    all_maps = np.array([[1, 2, 3, 0], [1, 0, 2, 3], [0, 0, 2, 3]]).T
    assert shape(all_maps) == [(n, math.factorial(n)) for n in (4, 3, 2)]
    assert shape(catalogue.named("Grid9").table) == [(2, 1)] * 8
    assert shape(catalogue.named("flipflop").table) == [(3, 1)]
    assert holonomy.describe(catalogue.named("C6").table) == {
        "parts": [{"states": 6, "group": {"order": 6, "factors": ["C2", "C3"]}, "resets": False}]
    }


def test_an_automaton_past_a_limit_is_told_which():
    assert "1,000 sets" in holonomy.describe(catalogue.named("Grid100").table)["too_large"]
    many_inputs = np.tile(catalogue.named("Grid20").table, (1, 500))
    assert "50,000 moves" in holonomy.describe(many_inputs)["too_large"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.permutations(range(6)), min_size=1, max_size=2))
def test_the_derived_series_equals_that_of_sympy(generators):
    theirs = PermutationGroup(list(map(Permutation, generators))).derived_series()
    ours = algebra.derived_series(algebra.semigroup(generators))
    assert list(map(len, ours)) == [group.order() for group in theirs]


@pytest.mark.parametrize(("name", "states"), [("S5", 5), ("A5", 5), ("D8", 4), ("Q8", 8)])
def test_a_quotient_tells_apart_the_same_words(name, states):
    table = catalogue.named(name).table
    quotient = faithful_quotient(table, 0)

    def effect(table, word):
        reached = np.arange(len(table))
        for symbol in word:
            reached = table[reached, symbol]
        return tuple(reached)

    words = itertools.product(range(table.shape[1]), repeat=5)
    small, large = zip(*((effect(quotient, w), effect(table, w)) for w in words), strict=True)
    assert len(quotient) == states
    assert len(set(small)) == len(set(large)) == len(set(zip(small, large, strict=True)))
