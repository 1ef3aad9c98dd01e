"""The fixed protocols of the two leaderboards."""

from __future__ import annotations

from typing import Any

# The shipped entries were trained with this, so a newcomer is too.
OPTIMIZER = "muon_unscaled"

# Never change these. A new protocol gets a new name, and a leaderboard of its own.
LEADERBOARD: dict[str, Any] = {
    "name": "atrpp-small-1",
    "version": 1,
    "task": {
        "name": "atrpp",
        "grammar": "branching",
        "order": "shuffled",
        "record_form": "tokens",
        "query_form": "tuple",
        "hops": (1,),
        "max_nodes": 8,
        "num_keys": 12,
        "num_types": 16,
        "active_types": 4,
        "null_rate": 0.1,
    },
    "eval": {"examples": 2048, "seed": 0},
    "signature": {"pairs": 128, "seed": 0, "sites": ("block_input",)},
    "corruptions": ("referent_document", "referent_query", "pointer", "head_type"),
    "splits": ("train", "validation", "test", "heldout_bindings", "heldout_structures", "length"),
}

_LADDER_TASK = {
    "name": "pointer_chasing",
    "pointers": "cycle",
    "record_form": "fused",
    "query_form": "token",
    "hops": (1,),
    "queries": 16,
    "num_types": 4,
    "active_types": 4,
}
_LADDER_TRAINING = {
    "optimizer": OPTIMIZER,
    "steps": 20_000,
    "token_budget": 4_000_000,
    "batch_size": 32,
    "decay_share": 0,
    "validation_examples": 256,
}
_LADDER_ANALYSES = {
    "eval": {"examples": 1024, "seed": 0},
    "signature": {"pairs": 32, "seed": 0},
}

# Each part is a config. A ladder's `model` is the Transformer whose parameters every entrant gets.
FRONTIER: dict[str, Any] = {
    "name": "atrpp-frontier-1",
    "fingerprint": "9dd83083e321",  # Entries state it, so it stays when a setting is renamed.
    "learning_rates": (0.01, 0.02, 0.04),
    "parameters": {"load": 83_392, "hop": 102_720},
    "parts": {
        "load": {
            "task": {**_LADDER_TASK, "num_keys": 8, "rung_records": (4, 8, 16, 32, 64, 128, 256)},
            "model": {"layers": 3, "width": 64, "mlp_ratio": 0},
            "train": _LADDER_TRAINING,
            **_LADDER_ANALYSES,
        },
        "hop": {
            "task": {
                **_LADDER_TASK,
                "num_keys": 4,
                "rung_hops": (1, 2, 3, 4, 5, 6, 7, 8),
                # On a cycle of 2k + 2 records, the way back is longer than the k hops forward.
                "rung_records": (4, 6, 8, 10, 12, 14, 16, 18),
            },
            "model": {"layers": 6, "width": 64, "mlp_ratio": 0},
            # Early lookups leave layers for later ones.
            "train": {**_LADDER_TRAINING, "curriculum": {"early_exit_share": 0.6}},
            **_LADDER_ANALYSES,
        },
        # The certificate is taken here, since a ladder's records of one token need no binding.
        "easy": {
            **{section: LEADERBOARD[section] for section in ("task", "eval", "signature")},
            "model": {"layers": 4, "width": 64, "mlp_ratio": 0},
            "train": {"optimizer": OPTIMIZER, "stop_accuracy": 0.985},
        },
    },
}
