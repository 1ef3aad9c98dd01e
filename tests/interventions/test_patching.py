import dataclasses
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax import InputError, Pairs, patch_module
from atrpp_jax.interventions import cone, general
from atrpp_jax.interventions.cone.sizes import choose_sizes
from tests.builders import ANSWERS, TOKENS, random_model, random_tokens
from tests.models.suite import ALL, PLAIN, RECURRENT, every

TIME = 24  # Two start positions.
close = partial(np.testing.assert_allclose, rtol=0, atol=1e-4)


def make_pairs(count=3):
    clean = random_tokens(count, TIME) % (TOKENS - 1)
    clean[:, 17] = TOKENS - 1
    corrupted, rows = clean.copy(), np.arange(count)
    for edits in (np.array([0, 5, 13])[rows % 3], np.array([9, 14, 20])[rows % 3]):
        corrupted[rows, edits] = (corrupted[rows, edits] + 1) % (TOKENS - 1)
    return Pairs(clean, corrupted, np.array([23, 19, 21])[rows % 3], rows % ANSWERS)


PAIRS = make_pairs()


def plain_loop(model, params, site, masks):
    """One real swap at a time. It shares no code with either patcher."""
    name, _, head = site.partition("head_")
    layers = range(model.config.layers)
    paths = [(f"blocks_{layer}", *(["mixer", "heads"] if head else [name])) for layer in layers]

    @jax.jit
    def run(tokens, sources, chosen):
        seen = {}

        def intercept(call, args, kwargs, context):
            output, path = call(*args, **kwargs), context.module.path
            if path not in paths:
                return output
            seen[path] = output
            if sources is None:
                return output
            mask = chosen[paths.index(path)][None, :, None]
            if head:
                mask = (mask & (jnp.arange(output.shape[2]) == int(head)))[..., None]
            return jnp.where(mask, sources[path], output)

        with nn.intercept_methods(intercept):
            return jax.nn.log_softmax(model.apply({"params": params}, tokens[None])[0]), seen

    result = np.full((len(PAIRS.clean), len(layers), len(masks)), np.nan)
    for row, (clean, corrupted, position, answer) in enumerate(zip(*PAIRS, strict=True)):
        _, sources = run(clean, None, None)
        for layer, index in np.ndindex(result.shape[1:]):
            if paths[layer] in sources:
                chosen = masks[index] & (np.c_[layers] == layer)
                result[row, layer, index] = np.asarray(run(corrupted, sources, chosen)[0])[
                    position, answer
                ]
    return result


def carry_swaps(model, params):
    """Really replaces one mixer's carry after a step, and streams on from there."""
    stream = partial(jax.jit(partial(model.apply, method="stream")), {"params": params})
    result = {}
    for step in (10, 15):
        (_, clean), (_, carry) = (stream(tokens[:, : step + 1]) for tokens in PAIRS[:2])
        for layer in range(model.config.layers):
            swapped = list(carry)
            swapped[layer + 1] = carry[layer + 1]._replace(mixer=clean[layer + 1].mixer)
            logits = np.asarray(stream(PAIRS.corrupted[:, step + 1 :], tuple(swapped))[0])
            chosen = jax.nn.log_softmax(logits[np.arange(3), PAIRS.position - step - 1])
            result[layer, step] = np.asarray(chosen)[np.arange(3), PAIRS.answer]
    return result


MASKS = (
    np.concatenate([np.eye(TIME), np.random.RandomState(0).rand(3, TIME) < 0.3, np.ones((1, TIME))])
    > 0
)


@every(ALL, quick=("transformer", "mamba", "mamba2", "pattern"))
def test_both_paths_equal_a_plain_loop_on_the_residual_stream(config):
    model, params = random_model(config)
    expected = plain_loop(model, params, "block_input", MASKS)
    fast = cone.patch_layers(model, params, PAIRS, "block_input", MASKS[None])
    close(fast.patched, expected)
    close(general.patch_layers(model, params, PAIRS, "block_input", MASKS[None]).patched, expected)
    close(fast.patched[:, :, -1], np.tile(fast.clean[:, None], config.layers))
    assert abs(fast.clean - fast.corrupted).max() > 1e-3
    # The fast path skips a patch before the first edit, so the plain loop must show it is idle.
    close(expected[2, :, :13], fast.corrupted[2])


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("transformer", "mixer_output"),
        ("mamba2", "mlp_output"),
        ("pattern", "head_1"),
        *(
            pytest.param(name, "head_0", marks=pytest.mark.slow)
            for name in ("transformer", "window", "mamba2", "based", "deltanet")
        ),
        pytest.param("lstm", "mixer_output", marks=pytest.mark.slow),
    ],
)
def test_both_paths_equal_a_plain_loop_at_the_other_sites(name, site):
    model, params = random_model(ALL[name])
    expected = plain_loop(model, params, site, MASKS)
    for patcher in (cone, general):
        result = patcher.patch_layers(model, params, PAIRS, site, MASKS[None])
        close(result.patched, expected)
    moved = abs(expected - result.corrupted[:, None, None]).max((0, 2))
    assert (moved[~np.isnan(moved)] > 1e-4).all() and not np.isnan(moved).all()


@every(
    {name: ALL[name] for name in (*RECURRENT, "window", "local window", "canon")}, quick=("mamba",)
)
def test_a_state_patch_equals_replacing_the_carry(config):
    model, params = random_model(config)
    results = [path.patch_layers(model, params, PAIRS, "state") for path in (cone, general)]
    close(results[0].patched, results[1].patched)
    for (layer, step), expected in carry_swaps(model, params).items():
        close(results[0].patched[:, layer, step], expected)


def test_rows_may_be_permuted_as_many_as_the_tokens_or_cut_up_for_memory():
    model, params = random_model(PLAIN["transformer"])
    pairs, order = make_pairs(TIME), np.random.RandomState(0).permutation(TIME)
    whole = cone.patch_layers(model, params, pairs).patched
    shuffled = Pairs(*(field[order] for field in pairs))
    close(cone.patch_layers(model, params, shuffled, memory_gb=0.001).patched, whole[order])
    close(cone.patch_layers(model, params, PAIRS).patched, whole[:3])


def test_a_smaller_budget_traces_fewer_pairs_and_too_small_a_one_is_refused():
    model, _ = random_model(dataclasses.replace(PLAIN["transformer"], layers=16, width=64))
    roomy, tight = (choose_sizes(model, 1000, budget) for budget in (16, 2))
    assert roomy.pairs > tight.pairs >= 1
    with pytest.raises(InputError, match=r"signature\.memory_gb=0\.01"):
        choose_sizes(model, 1000, 0.01)


def test_patching_a_run_with_itself_changes_nothing():
    model, params = random_model(PLAIN["transformer"])
    same = PAIRS._replace(corrupted=PAIRS.clean)
    result = general.patch_layers(model, params, same, "block_input", MASKS[None])
    close(result.patched - result.clean[:, None, None], 0)


@dataclasses.dataclass(unsafe_hash=False)
class Sizes:
    widths: list


class Stranger(nn.Module):
    """Not causal, not hashable, and not a backbone."""

    sizes: Sizes

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(TOKENS, self.sizes.widths[0], name="embed")(tokens)
        return nn.Dense(ANSWERS)(jnp.tanh(x).mean(1, keepdims=True) + 0 * x)


def test_any_linen_module_can_be_patched_by_its_path():
    model = Stranger(Sizes([5]))
    variables = model.init(jax.random.key(0), PAIRS.clean)
    result = patch_module(model, variables, PAIRS, "embed")
    for at in (0, 5, 20):
        mixed = np.where(np.arange(TIME) == at, PAIRS.clean, PAIRS.corrupted)
        expected = jax.nn.log_softmax(model.apply(variables, mixed))[:, 0]
        close(result.patched[:, at], expected[np.arange(3), PAIRS.answer])
    with pytest.raises(InputError, match="did you mean 'embed'"):
        patch_module(model, variables, PAIRS, "embd")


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
