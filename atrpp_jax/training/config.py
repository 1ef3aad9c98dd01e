"""The settings of training and evaluation."""

from __future__ import annotations

import dataclasses

from atrpp_jax.schema import LARGEST_SEED, setting


@dataclasses.dataclass(frozen=True)
class CurriculumConfig:
    """Aids in the training data alone. They may change the mechanism, so results record them."""

    zero_hop_share: float = setting(
        0.5,
        "The share of training queries that ask for a node's own type.",
        minimum=0,
        maximum=0.95,
    )
    hint_rate: float = setting(
        0.75, "The first share of records whose key hints at their type.", minimum=0, maximum=1
    )
    gate: float = setting(
        0.7, "Hints fade only in steps whose accuracy is above this.", minimum=0, maximum=1
    )
    fade_steps: int = setting(
        250, "How many such steps remove the hints.", minimum=1, maximum=10**9
    )


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    steps: int = setting(3000, "The most optimiser steps.", minimum=0, maximum=10**9)
    batch_size: int = setting(32, "Examples in a step, over all devices.", minimum=1, maximum=2**20)
    optimizer: str = setting(
        "muon", "muon: Muon on the blocks' matrices, AdamW on the rest.", choices=("muon", "adamw")
    )
    learning_rate: float = setting(0.015, "The peak learning rate of every parameter.", minimum=0)
    weight_decay: float = setting(0.03, "Decoupled decay, on matrices alone.", minimum=0)
    momentum: float = setting(
        0.9, "Muon's momentum, and Adam's first beta.", minimum=0, maximum=0.9999
    )
    warmup_steps: int = setting(100, "Steps of linear warm-up.", minimum=0, maximum=10**9)
    decay_share: float = setting(
        0.2, "The last share of the steps, over which the rate falls to 0.", minimum=0, maximum=1
    )
    clip_norm: float = setting(1.0, "The largest gradient norm. 0: no clipping.", minimum=0)
    curriculum: CurriculumConfig = CurriculumConfig()
    data_seed: int | None = setting(
        None, "Fixes the data across seeds. None: follow the seed.", minimum=0, maximum=LARGEST_SEED
    )
    validate_every: int = setting(100, "Steps between lines of metrics.", minimum=1)
    validation_examples: int = setting(512, "Examples behind each line.", minimum=1, maximum=10**6)
    stop_accuracy: float | None = setting(
        None, "Stop at this validation accuracy, once hints are gone.", minimum=0, maximum=1
    )
    checkpoint_every: int = setting(
        1000, "Steps between checkpoints.", minimum=1, affects_results=False
    )
    steps_per_dispatch: int = setting(
        25, "The most steps in one call to the devices.", minimum=1, affects_results=False
    )


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    examples: int = setting(2048, "Examples from each split.", minimum=2, maximum=10**7)
    seed: int = setting(0, "Every trial meets the same examples.", minimum=0, maximum=LARGEST_SEED)
