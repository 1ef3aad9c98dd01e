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

import numpy as np

from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.inspector.copying import other_run
from atrpp_jax.interventions.inspector.places import Places
from atrpp_jax.interventions.pairs import Pairs, Patched
from atrpp_jax.interventions.patches import Held, Masked, Patch, batches, taps_of
from atrpp_jax.interventions.taps import Tap
from atrpp_jax.progress import progress_bar

_ADDITION = re.compile(r"blocks_\d+/(local/mixer|mixer_output|mlp_output)")
_SUBLAYER = re.compile(r"blocks_\d+/(local|mixer|mlp|block_input)")
_RUNS_HELD = 4


def patch_paths(
    places: Places,
    pairs: Pairs,
    senders: Sequence[Patch],
    receivers: Sequence[Patch | None],
    into: str,
) -> Patched:
    """`patched` is `[pairs, senders, receivers]`. A receiver of None stands for the logits."""
    copied_from, tokens = other_run(into), getattr(pairs, into)
    places.backbone("path patching")
    inner = [receiver for receiver in receivers if receiver]
    if any(patch.carried for patch in (*senders, *inner)):
        raise bad_value("site", "state", "a path ends at no state; use keys, values or heads")
    additions = [
        tap
        for tap in places.taps
        if _ADDITION.fullmatch(tap.path) and tap.token_axis is not None and tap.is_used
    ]
    everywhere = np.ones(tokens.shape, bool)
    direct_patches = [
        Patch([*sender.masked, *(Masked(tap, everywhere) for tap in _held(sender, additions))])
        for sender in senders
    ]
    taps = tuple(dict.fromkeys([*additions, *taps_of([*senders, *inner])]))
    is_inner = np.array([receiver is not None for receiver in receivers])

    clean, corrupted = np.empty((2, len(tokens)), np.float32)
    patched = np.empty((len(tokens), len(senders), len(receivers)), np.float32)
    runs = len(tokens) * len(senders) * (1 + len(inner))
    with progress_bar("Patching paths", runs, "run") as advance:
        for batch in batches(places.patcher, taps, pairs, max(1, len(inner)), runs=_RUNS_HELD):
            source, plain = getattr(batch, copied_from).held, getattr(batch, into).held
            for number, (sender, patch) in enumerate(zip(senders, direct_patches, strict=True)):
                sent = taps_of([sender])
                choices = zip(taps, source.values, plain.values, strict=True)
                values = Held([new if tap in sent else old for tap, new, old in choices])
                direct = batch.run(tokens, [patch] * batch.repeats, values)
                advance(len(batch.numbers))
                scores = np.tile(batch.scores(direct)[:, :1], len(receivers))
                if inner:
                    scores[:, is_inner] = batch.patched_scores(tokens, inner, direct.held, advance)
                patched[batch.numbers, number] = scores
            clean[batch.numbers], corrupted[batch.numbers] = batch.plain_scores
    return Patched(clean, corrupted, patched)


def _held(sender: Patch, additions: Sequence[Tap]) -> list[Tap]:
    """Every addition to the residual stream but the one that the sender acts through."""
    sublayers = {_sublayer(part.tap) for part in sender.masked}
    if len(sublayers) != 1:
        remedy = "a sender lies in one mixer or MLP, or is one block's input; give it one layer"
        raise bad_value("senders", sorted(sublayers), remedy)
    return [tap for tap in additions if _sublayer(tap) not in sublayers]


def _sublayer(tap: Tap) -> str:
    found = _SUBLAYER.match(tap.path)
    return found[0] if found else tap.path
