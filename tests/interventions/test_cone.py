"""The cone and the general path, held against plain swaps in every shipped mixer."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest

from atrpp_jax import InputError, Pairs
from atrpp_jax.interventions import cone, general
from atrpp_jax.interventions.cone import sizes
from atrpp_jax.interventions.cone.sizes import choose_sizes
from atrpp_jax.interventions.sites import find_swaps
from atrpp_jax.models.backbone import Backbone
from tests.builders import TOKENS, VOCABULARY, random_model
from tests.interventions.plain import MASKS, PAIRS, TIME, check_site, close, make_pairs, one_block
from tests.models.suite import ALL, PLAIN, RECURRENT, every

# Both paths are tested on these, at their whole depth. Of a mixer alone, the general path asks
# nothing, and the cone only that it goes on from a carry, which one block shows.
DEEP = {name: ALL[name] for name in ("transformer", "mamba2", "pattern", "looped")}
WITH_A_STATE = [*RECURRENT, "window", "local window", "canon"]


def check_residual_stream(model, params, paths):
    result = check_site(model, params, "block_input", "block_input", paths)
    close(result.patched[:, :, -1], np.tile(result.clean[:, None], model.config.layers))
    assert abs(result.clean - result.corrupted).max() > 1e-3
    close(result.patched[2, :, :4], result.corrupted[2])  # These come before the first edit.


@every(DEEP, quick=("transformer", "mamba2", "pattern"))
def test_both_paths_equal_a_plain_loop_on_the_residual_stream(config):
    check_residual_stream(*random_model(config), paths=(cone, general))


@every({name: ALL[name] for name in ALL if name not in (*DEEP, *WITH_A_STATE)}, quick=())
def test_the_cone_equals_a_plain_loop_in_each_other_kind_of_block(config):
    check_residual_stream(*one_block(config), paths=(cone,))


@pytest.mark.parametrize(
    ("name", "site"), [("transformer", "mixer_output"), ("mamba2", "mlp_output")]
)
def test_both_paths_equal_a_plain_loop_at_the_blocks_other_sites(name, site):
    check_site(*random_model(ALL[name]), site, site, (cone, general))


def check_state(model, params, paths):
    """Really replaces one mixer's carry after a step, and streams on from there."""
    stream = partial(jax.jit(partial(model.apply, method="stream")), {"params": params})
    # The cone starts from the clean carry after 12 tokens, and feeds the mixer from there.
    step, rows = 15, np.arange(3)
    masks = np.eye(TIME, dtype=bool)[None, [step]]
    (_, clean), (_, carry) = (stream(tokens[:, : step + 1]) for tokens in PAIRS[:2])
    results = [path.patch_layers(model, params, PAIRS, "state", masks) for path in paths]
    for layer in range(model.config.layers):
        swapped = list(carry)
        swapped[layer + 1] = carry[layer + 1]._replace(mixer=clean[layer + 1].mixer)
        logits = np.asarray(stream(PAIRS.corrupted[:, step + 1 :], tuple(swapped))[0])
        expected = np.asarray(jax.nn.log_softmax(logits[rows, PAIRS.position - step - 1]))
        for result in results:
            close(result.patched[:, layer, 0], expected[rows, PAIRS.answer])


def test_on_both_paths_a_state_patch_equals_replacing_the_carry():
    model, params = random_model(ALL["mamba2"])
    check_state(model, params, (cone, general))
    at_each_step = [path.patch_layers(model, params, PAIRS, "state") for path in (cone, general)]
    close(*(result.patched for result in at_each_step))


@every({name: ALL[name] for name in WITH_A_STATE if name != "mamba2"}, quick=("mamba",))
def test_so_it_does_in_the_cone_for_each_other_state(config):
    check_state(*one_block(config), (cone,))


def test_rows_may_be_permuted_as_many_as_the_tokens_or_cut_up_for_memory():
    model, params = one_block(PLAIN["transformer"])
    pairs, order = make_pairs(TIME), np.random.RandomState(0).permutation(TIME)
    whole = cone.patch_layers(model, params, pairs).patched
    shuffled = Pairs(*(field[order] for field in pairs))
    close(cone.patch_layers(model, params, shuffled, memory_gb=0.001).patched, whole[order])
    close(cone.patch_layers(model, params, PAIRS).patched, whole[:3])


def test_a_few_masks_are_patched_from_one_start_with_the_same_results(monkeypatch):
    model, params = one_block(PLAIN["transformer"])
    monkeypatch.setattr(sizes, "FEW_PATCHES", len(MASKS))
    site = find_swaps(model, "block_input")
    few, more = (sizes.sizes_for(model, site, TIME, len(MASKS) + n, 2) for n in (0, 1))
    assert len(few.starts) == 1 < len(more.starts)
    check_residual_stream(model, params, paths=(cone,))


def test_a_smaller_budget_traces_fewer_pairs_and_too_small_a_one_is_refused():
    model = Backbone(dataclasses.replace(PLAIN["transformer"], layers=4, width=256), VOCABULARY)
    roomy, tight = (choose_sizes(model, 1000, budget) for budget in (16, 2))
    assert roomy.pairs > tight.pairs >= 1
    with pytest.raises(InputError, match=r"signature\.memory_gb=0\.01"):
        choose_sizes(model, 1000, 0.01)


def test_patching_a_run_with_itself_changes_nothing():
    model, params = random_model(PLAIN["transformer"])
    same = PAIRS._replace(corrupted=PAIRS.clean)
    result = general.patch_layers(model, params, same, "block_input", MASKS[None])
    close(result.patched - result.clean[:, None, None], 0)


@pytest.mark.parametrize("patcher", [cone, general])
@pytest.mark.parametrize(
    ("change", "site", "message"),
    [
        ({}, "residual", "no such site"),
        ({}, "head_2", "has heads 0 to 1"),
        ({}, "mlp_output.head_0", "has no heads"),
        ({"position": np.array([1, 2, TIME])}, "block_input", "pairs.position=24"),
        ({"answer": np.array([0, -1, 0])}, "block_input", "pairs.answer=-1"),
        ({"clean": PAIRS.clean + TOKENS}, "block_input", "pairs.tokens"),
        ({"clean": PAIRS.clean[:, 1:]}, "block_input", "pairs.shapes"),
    ],
)
def test_bad_sites_and_indices_are_refused(patcher, change, site, message):
    with pytest.raises(InputError, match=message):
        patcher.patch_layers(*random_model(PLAIN["transformer"]), PAIRS._replace(**change), site)
