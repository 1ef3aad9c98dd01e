"""Path patching (Wang et al., 2023): what one place passes straight to another.

1. Run on the source, and keep the sender's value.
2. Run on the tokens, and keep what each mixer and MLP adds to the residual stream.
3. Run on the tokens with the sender patched, and all other additions held as in step 2. The
   receiver then differs only by what reached it directly. Keep its value.
4. Run on the tokens with the receiver patched to that value, and all else free.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.inspector.places import Patch, Places
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.interventions.tapped import Chosen, Plan, Rows, Tapped, Values, answer_score
from atrpp_jax.interventions.taps import Tap
from atrpp_jax.progress import progress_bar

_ADDITION = re.compile(r"blocks_\d+/(local/mixer|mixer_output|mlp_output)")
_SUBLAYER = re.compile(r"blocks_\d+/(local|mixer|mlp|block_input)")
_PASSES = 4


class _Edge(NamedTuple):
    sender: list[Bool[Any, "time heads"]]  # For each tap of the plan.
    held: list[Bool[Any, "time heads"]]
    receiver: list[Bool[Any, "time heads"]]
    ends_at_logits: Bool[Any, ""]


def scores_of_paths(
    places: Places,
    pairs: Pairs,
    senders: Sequence[Patch],
    receivers: Sequence[Patch | None],
    runs: tuple[Int[np.ndarray, "pairs time"], Int[np.ndarray, "pairs time"]],
    memory_gb: float,
) -> Float[np.ndarray, "pairs senders receivers"]:
    """The answer's log-probability. `runs` are the tokens and the source, and None the logits."""
    places.backbone("path patching")
    ends = [*senders, *filter(None, receivers)]
    if any(patch.states for patch in ends):
        raise bad_value("site", "state", "a path ends at no state; use keys, values or heads")
    # A module's first array is its output, and the rest its carry.
    firsts = {tap.address.path: tap for tap in reversed(places.taps)}
    additions = [tap for path, tap in firsts.items() if _ADDITION.fullmatch(path)]
    named = [part.tap for patch in ends for part in patch.masked]
    plan, time = Plan(tuple(dict.fromkeys([*additions, *named]))), places.time
    held = [_held(sender, additions) for sender in senders]
    nothing = Patch([], [], np.empty(0, int))
    shape = len(pairs.clean), len(senders), len(receivers)

    def rows_at(numbers: np.ndarray) -> Rows:
        pair, sender, receiver = np.unravel_index(numbers, shape)

        def masks(patches: Sequence[Patch | None], chosen: np.ndarray) -> list[np.ndarray]:
            rows = [
                (patches[index] or nothing, row) for index, row in zip(chosen, pair, strict=True)
            ]
            return [
                np.stack([patch.mask(tap, row, time) for patch, row in rows]) for tap in plan.taps
            ]

        is_held = [np.array([[[tap in held[index]]] for index in sender]) for tap in plan.taps]
        at_logits = np.array([receivers[index] is None for index in receiver])
        edge = _Edge(masks(senders, sender), is_held, masks(receivers, receiver), at_logits)
        return Rows(runs[0][pair], runs[1][pair], pairs.position[pair], pairs.answer[pair], edge)

    scores = np.empty(np.prod(shape), np.float32)
    size = places.model.rows_per_call(plan, time, memory_gb, _PASSES)
    calls = places.model.map_rows(_path_score, plan, places.variables, rows_at, len(scores), size)
    with progress_bar("Patching paths", len(scores), "run") as advance:
        for done, values in calls:
            scores[done] = values
            advance(len(values))
    return scores.reshape(shape)


def _held(sender: Patch, additions: Sequence[Tap]) -> set[Tap]:
    """Every addition to the residual stream but the one that the sender acts through."""
    sublayers = {_sublayer(part.tap) for part in sender.masked}
    if len(sublayers) != 1:
        remedy = "a sender lies in one mixer or MLP, or is one block's input; give it one layer"
        raise bad_value("senders", sorted(sublayers), remedy)
    return {tap for tap in additions if _sublayer(tap) not in sublayers}


def _sublayer(tap: Tap) -> str:
    found = _SUBLAYER.match(tap.address.path)
    return found[0] if found else tap.address.path


def _path_score(model: Tapped, plan: Plan, variables: Any, row: Rows) -> Array:
    edge: _Edge = row.chosen
    _, source = model.run(variables, row.source, plan)
    _, plain = model.run(variables, row.tokens, plan)

    choices = zip(edge.sender, source.taps[0], plain.taps[0], strict=True)
    values = Values([[jnp.where(sent[..., None], new, old) for sent, new, old in choices]], [])
    fixed = Chosen([sent | held for sent, held in zip(edge.sender, edge.held, strict=True)], [])
    direct_logits, received = model.run(variables, row.tokens, plan, values, fixed)

    logits, _ = model.run(variables, row.tokens, plan, received, Chosen(edge.receiver, []))
    return answer_score(jnp.where(edge.ends_at_logits, direct_logits, logits), row)
