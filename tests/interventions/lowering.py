"""What patching compiles, for tests that lower it for other platforms."""

import numpy as np

from atrpp_jax.interventions import general
from atrpp_jax.interventions.cone import steps as cone_steps
from atrpp_jax.interventions.discovery import FoundSite
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.interventions.sites import Swap


def compiled_parts(model):
    """The cone and the patcher, each as a function of the parameters."""
    tokens, swaps = np.zeros((4, 12), np.int32), (Swap(FoundSite("block_input")),)
    rows = cone_steps.Rows(
        tokens[:, 0], tokens[:, 0], tokens[:, 6:] > 0, tokens[:, 0], tokens[:, 0]
    )

    def fast(params):
        (x, in_query), block = cone_steps.embed(model, params, tokens), model.detached_blocks[0]
        _, trace = cone_steps.trace_block(block, swaps, (0, 6), params["blocks_0"], x, in_query)
        inputs = cone_steps.Inputs(trace.carries[1], trace.sources, in_query, None, 0)
        return cone_steps.run_block(
            block, swaps, True, params["blocks_0"], inputs, cone_steps.first_inputs(x, rows), rows
        )

    def slow(params):
        shared = (
            model,
            (Swap(FoundSite("blocks_0/block_input")),),
            {"params": params},
            Pairs(tokens[0], tokens[0], 0, 0),
        )
        return general._patched(*shared, general._baselines(*shared)[2], tokens > 0, None)

    return fast, slow
