"""What patching compiles, for tests that lower it for other platforms."""

import numpy as np

from atrpp_jax import devices
from atrpp_jax.interventions.cone import steps
from atrpp_jax.interventions.patcher import Patcher, Tapped
from atrpp_jax.interventions.sites import Swap, residual_site


def compiled_parts(model):
    """The cone and the patcher, each as a function of the parameters.

    They are unwrapped, since a `jit` with compiler options cannot be traced inside another.
    """
    tokens, width = np.zeros((devices.shareable(4), 12), np.int32), model.config.width
    swaps, first = (Swap(residual_site("block_input", width)),), tokens[:, 0]
    rows = steps.Rows(first, first, tokens[:, 6:] > 0, first, first)

    def fast(params):
        (x, in_query), block = (
            steps.embed.__wrapped__(model, params, tokens),
            model.detached_blocks[0],
        )
        _, trace = steps.trace_block.__wrapped__(
            block, swaps, (0, 6), params["blocks_0"], x, in_query
        )
        inputs = steps.Inputs(trace.carries[1], trace.sources, in_query, 0, 0)
        return steps.run_block.__wrapped__(
            block, swaps, True, params["blocks_0"], inputs, steps.first_inputs(x, rows), rows
        )

    def whole(params):
        patcher = Patcher(Tapped(model), {})
        patcher.variables = {"params": params}  # They are traced, and so cannot be placed.
        patcher.model.forward = patcher.model.forward.__wrapped__
        taps = (residual_site("blocks_0/block_input", width),)
        return patcher.run(taps, tokens, first).output

    return fast, whole
