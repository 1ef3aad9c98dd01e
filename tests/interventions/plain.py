"""The plain swaps that patching is held against. They share no code with it."""

import dataclasses
from functools import cache, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from atrpp_jax import Pairs, Site
from atrpp_jax.interventions import cone
from tests.builders import ANSWERS, TOKENS, random_model, random_tokens

TIME = 24  # Two start positions.
close = partial(np.testing.assert_allclose, rtol=0, atol=1e-4)


def make_pairs(count=3):
    """Every third pair is also edited where it is answered, so even a lone block's query moves."""
    clean = random_tokens(count, TIME) % (TOKENS - 1)
    clean[:, 17] = TOKENS - 1
    corrupted, rows = clean.copy(), np.arange(count)
    for edits in (np.array([0, 5, 13])[rows % 3], np.array([9, 14, 21])[rows % 3]):
        corrupted[rows, edits] = (corrupted[rows, edits] + 1) % (TOKENS - 1)
    return Pairs(clean, corrupted, np.array([23, 19, 21])[rows % 3], rows % ANSWERS)


PAIRS = make_pairs()
SINGLE = [0, 5, 9, 12, 13, 14, 19, 21, 23]
MASKS = np.concatenate(
    [np.eye(TIME)[SINGLE], np.random.RandomState(0).rand(2, TIME) < 0.3, np.ones((1, TIME))]
).astype(bool)
ROWS = 3 * (1 + len(MASKS))  # For each pair, the clean run and then the patched ones.


def one_block(config):
    """It is both the first and the last, and takes half as long to compile as two."""
    return random_model(dataclasses.replace(config, layers=1))


@cache
def _swapping(model, head_axis):
    """A run in which each row can copy from its pair's clean row, at the site with some number."""
    paths, clean_row = [], np.arange(ROWS) // (1 + len(MASKS)) * (1 + len(MASKS))

    def run(params, tokens, masks, number, head):
        paths.clear()

        def intercept(call, args, kwargs, context):
            x = call(*args, **kwargs)
            if not isinstance(context.module, Site) or not {ROWS, TIME} <= set(x.shape):
                return x
            paths.append("/".join(context.module.path))
            batch_axis, token_axis = x.shape.index(ROWS), x.shape.index(TIME)
            index = jnp.indices(x.shape, sparse=True)
            mask = masks[index[batch_axis], index[token_axis]] & (number == len(paths) - 1)
            mask &= True if head_axis is None else index[head_axis] == head
            return jnp.where(mask, jnp.take(x, clean_row, batch_axis), x)

        with nn.intercept_methods(intercept):
            return jax.nn.log_softmax(model.apply({"params": params}, tokens))

    return jax.jit(run), paths


def plain_loop(model, params, path, head=0, head_axis=None):
    """One real swap in each row. The axis over tokens is the first that is 24 long."""
    run, paths = _swapping(model, head_axis)
    is_clean = np.arange(1 + len(MASKS))[:, None] == 0
    tokens = np.where(is_clean, PAIRS.clean[:, None], PAIRS.corrupted[:, None]).reshape(ROWS, TIME)
    masks = np.tile(np.concatenate([MASKS[:1], MASKS]), (3, 1))
    run(params, tokens, masks, -1, head)  # It lists the paths.
    result = np.full((3, model.config.layers, len(MASKS)), np.nan)
    for layer in range(model.config.layers):
        if (name := f"blocks_{layer}/{path}") in paths:
            scores = np.asarray(run(params, tokens, masks, paths.index(name), head))
            by_pair = scores.reshape(3, -1, TIME, ANSWERS)
            result[:, layer] = by_pair[np.arange(3), 1:, PAIRS.position, PAIRS.answer]
    return result


def check_site(model, params, site, path, paths=(cone,), **head):
    """Gives the last path's result."""
    expected = plain_loop(model, params, path, **head)
    for patching in paths:
        result = patching.patch_layers(model, params, PAIRS, site, MASKS[None])
        close(result.patched, expected)
    moved = abs(expected - result.corrupted[:, None, None]).max((0, 2))
    assert (moved[~np.isnan(moved)] > 1e-5).all() and not np.isnan(moved).all()
    return result
