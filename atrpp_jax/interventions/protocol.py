"""The settings of a signature, and the thresholds of all that is read off interventions."""

from __future__ import annotations

import dataclasses
from typing import Any

from atrpp_jax import storage
from atrpp_jax.settings import LARGEST_SEED, setting

# Raise this with any change to what a component means, or to the way that pairs are drawn.
PROTOCOL_VERSION = 1
CERTIFICATE_VERSION = 2
DIAGNOSIS_VERSION = 1
EVALUATION_VERSION = 2

BIND_THEN_READ_FROM = 0.7
DIRECT_RETRIEVAL_UP_TO = 0.4
BINDING_FROM = 0.5  # Of the answer, restored at the anchors.
CONTROL_NOTED_FROM = 0.25  # Of the answer, restored at records that bear on neither answer.
STORE_FROM = 0.25  # A store's share of the restoration, under some edit.
PROGRAM_FROM = 0.5  # Of the cases. At most one hypothesis can pass this where they all differ.
HOP_FROM = 0.5  # Of the answer, restored at another record of the path.
SUBSETS_DIFFER_FROM = 0.5  # Between one score's values on two subsets of the pairs.
TRACKS_FROM = 0.8  # Of the answers, right after the carry has been replaced by one of a few.
SHORTCUT_BELOW = 0.65  # Of those. A carry that is chosen blindly keeps up to half of them right.
REPAIR_FROM = 0.5  # Of the errors.
REPAIR_OVER_CONTROL = 0.25  # By this share of the errors, a repair must beat its control.
REPAIRS_TIE_WITHIN = 0.1
NEAR_THE_FLOOR = 0.15  # Of the way from the floor to no errors.
RUNAWAY_LOG_LOSS = 20.0  # In nats. A uniform guess over the largest vocabulary scores under 15.


@dataclasses.dataclass(frozen=True)
class SignatureConfig:
    """Which pairs are patched, where, and by which patcher."""

    pairs: int = setting(
        128, "Pairs for each corruption and hop count. 0: no signature.", minimum=0, maximum=10**6
    )
    seed: int = setting(0, "Every trial meets the same pairs.", minimum=0, maximum=LARGEST_SEED)
    sites: tuple[str, ...] = setting(
        ("block_input",), "Sites to draw heatmaps of. Sig always uses block_input."
    )
    path: str = setting(
        "cone",
        "The patcher. Both give one answer.",
        choices=("cone", "general"),
        affects_results=False,
    )
    memory_gb: float = setting(
        2.0, "What patching may hold at once.", minimum=0.001, affects_results=False
    )
    screening: bool = setting(False, "Use fewer pairs and patches, for long documents.")


def comparison_key(task_fields: dict[str, Any], config: SignatureConfig, version: Any) -> str:
    """Equal for signatures that were measured on the same pairs, by the same rules."""
    marks = ["screened"] if config.screening else []
    return storage.fingerprint([task_fields, config.pairs, config.seed, version, *marks])
