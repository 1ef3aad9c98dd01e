import jax
import numpy as np
import pytest

from atrpp_jax import InputError
from atrpp_jax.circuits.blueprint import ANSWER_LOGIT
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.automata import algebra
from tests import builders


def assembled(circuit, length=12, missing_layers=0, **fields):
    fields = {"name": "automata", "length": length, **fields}
    return builders.assembled(fields, name=circuit, circuit={"missing_layers": missing_layers})


def largest_error(circuit, **fields):
    """Of any logit, against a plain loop. Some rows favour one input, to give the largest sums."""
    task, model, params = assembled(circuit, **fields)
    table, random = task.definition.machine.table, np.random.RandomState(0)
    chances = random.dirichlet(np.full(table.shape[1], 0.5), 24)
    words = [random.choice(len(p), task.definition.steps("length"), p=p) for p in chances]
    words += [np.full_like(words[0], symbol) for symbol in (0, table.shape[1] - 1)]
    wanted = np.zeros((len(words), len(words[0]), task.num_answers))
    for row, word in zip(wanted, words, strict=True):
        state = task.definition.machine.start
        for position, symbol in enumerate(word):
            state = table[state, symbol]
            row[position, task.definition.label[state]] = ANSWER_LOGIT
    logits = jax.jit(model.apply)({"params": params}, np.array(words) + task.num_answers)
    return abs(logits - wanted).max()


def random_fields(seed):
    random = np.random.RandomState(seed)
    states = random.randint(3, 6)
    columns = [random.permutation(states), *random.randint(states, size=(2, states))]
    return {"table": tuple(map(tuple, np.array(columns).T.tolist())), "start": 1}


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    "fields",
    [
        {"automaton": "S5", "length": 50},
        random_fields(0),
        *slow({"automaton": "Dyck3", "labels": "top"}, {"automaton": "T3"}, {"automaton": "abab"}),
    ],
    ids=str,
)
def test_log_depth_is_exact(fields):
    assert largest_error("log_depth", **fields) < 1e-3


def test_log_depth_gains_a_layer_as_the_length_doubles_and_needs_them_all():
    depths = [assembled("log_depth", n, automaton="C3").model.config.layers for n in (8, 9, 16, 32)]
    assert depths == [5, 6, 6, 7]  # The split `length` has twice as many inputs.
    assert largest_error("log_depth", automaton="C3", missing_layers=1) == ANSWER_LOGIT


@pytest.mark.parametrize(
    "fields",
    [
        {"automaton": "S4"},
        {"automaton": "T3"},
        *slow(*({"automaton": name} for name in ("Q8", "Dyck", "C2xC3", "addition", "Grid9"))),
        *slow({"automaton": "D8", "labels": "position", "length": 200}),
    ],
    ids=str,
)
def test_the_compiled_cascade_is_exact(fields):
    assert largest_error("krohn_rhodes", **fields) < 1e-3


@pytest.mark.parametrize("seed", [0, *slow(*range(1, 6))])
def test_a_random_table_compiles_exactly_if_it_is_solvable(seed):
    fields = random_fields(seed)
    if algebra.describe(np.array(fields["table"]))["solvable"]:
        assert largest_error("krohn_rhodes", **fields) < 1e-3
    else:
        with pytest.raises(InputError, match="not solvable"):
            assembled("krohn_rhodes", **fields)


@pytest.mark.parametrize(
    ("circuit", "automaton", "layers"),
    [("krohn_rhodes", "S4", 8), ("krohn_rhodes", "Grid4", 6), ("boundary_detector", "Grid9", 3)],
)
def test_a_constant_depth_does_not_depend_on_the_length(circuit, automaton, layers):
    for length in (4, 300):
        assert assembled(circuit, length, automaton=automaton).model.config.layers == layers


@pytest.mark.parametrize(
    "fields",
    [
        {"automaton": "Grid9", "length": 100},
        *slow({"automaton": "Grid2"}, {"automaton": "Grid5", "labels": "boundary"}),
    ],
    ids=str,
)
def test_the_boundary_detector_is_exact(fields):
    assert largest_error("boundary_detector", **fields) < 1e-3


@pytest.mark.parametrize(
    ("circuit", "fields", "cause"),
    [
        ("krohn_rhodes", {"automaton": "S5"}, "not solvable.*use log_depth"),
        ("krohn_rhodes", {"automaton": "Grid100"}, "more than 1,000 sets"),
        ("log_depth", {"automaton": "C1024"}, "more than 100,000,000 parameters"),
        ("log_depth", {"scratchpad": True}, "no scratchpad"),
        ("boundary_detector", {"automaton": "C4"}, "needs a grid"),
    ],
)
def test_a_circuit_refuses_what_it_cannot_simulate(circuit, fields, cause):
    with pytest.raises(InputError, match=cause):
        assembled(circuit, **fields)


@pytest.mark.parametrize("circuit", ["log_depth", "krohn_rhodes", "boundary_detector"])
def test_layers_that_a_circuit_cannot_leave_out_are_refused(circuit):
    model = {"name": circuit, "circuit": {"missing_layers": 9}}
    with pytest.raises(InputError, match="missing_layers=9"):
        resolve({"task": {"name": "automata", "automaton": "Grid4"}, "model": model})
