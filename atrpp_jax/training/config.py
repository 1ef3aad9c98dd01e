"""The settings of training."""

from __future__ import annotations

import dataclasses

from atrpp_jax.settings import LARGEST_SEED, setting, share
from atrpp_jax.tasks.curriculum import CurriculumConfig

_MAX_STEPS = 10**9


@dataclasses.dataclass(frozen=True)
class SharpeningConfig:
    """A penalty on diffuse attention."""

    kind: str = setting(
        "none", "entropy, or minus the l2 or max norm.", choices=("none", "entropy", "l2", "max")
    )
    coefficient: float = setting(0.1, "Its weight in the loss.", minimum=0, traced=True)
    start_share: float = share(0.0, "The share of the steps before it starts.")
    ramp_share: float = share(0.0, "The share over which it then rises to its weight.")


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The optimiser, its schedule, the data, and what is stored on the way."""

    steps: int = setting(
        6000, "The most optimiser steps.", minimum=0, maximum=_MAX_STEPS, traced=True
    )
    batch_size: int = setting(32, "Examples in a step, over all devices.", minimum=1, maximum=2**20)
    optimizer: str = setting(
        "muon",
        "muon: Muon on the blocks' matrices, AdamW on the rest. The last two are Optax's Muons.",
        choices=("muon", "adamw", "muon_unscaled", "muon_debiased"),
    )
    learning_rate: float = setting(
        0.02, "The peak rate of every parameter.", minimum=0, traced=True
    )
    weight_decay: float = setting(
        0.1, "Decoupled decay, on matrices alone.", minimum=0, traced=True
    )
    momentum: float = share(0.85, "Muon's momentum, and Adam's first beta.", 0.9999)
    warmup_steps: int = setting(
        100, "Steps of linear warm-up.", minimum=0, maximum=_MAX_STEPS, traced=True
    )
    decay_share: float = share(0.2, "The last share of the steps, over which the rate falls to 0.")
    clip_norm: float = setting(1.0, "The largest gradient norm. 0: any.", minimum=0, traced=True)
    precision: str = setting(
        "auto",
        "Of the matrix products in training. auto: float32 on a CPU, TF32 on a GPU.",
        choices=("auto", "float32", "bfloat16"),
    )
    curriculum: CurriculumConfig = CurriculumConfig()
    sharpening: SharpeningConfig = SharpeningConfig()
    data_seed: int | None = setting(
        None,
        "Fixes the data across seeds. None: follow the seed.",
        minimum=0,
        maximum=LARGEST_SEED,
        traced=True,
    )
    repeat_every: int | None = setting(
        None,
        "Steps after which the batches repeat, as epochs do. None: every batch is fresh.",
        minimum=1,
        maximum=_MAX_STEPS,
    )
    data_dir: str = setting(
        "", "Read built data from here, and do not sample.", affects_results=False
    )
    data: str = setting("", "Filled in with data_dir: which training rows they are.")
    init_from: str = setting("", "Start from this trial folder's weights.", affects_results=False)
    continue_from: str = setting(
        "", "Train this workdir's trials, or this trial, for longer.", affects_results=False
    )
    origin: str = setting("", "Filled in with init_from or continue_from: which trial that is.")
    validate_every: int = setting(100, "Steps between lines of metrics.", minimum=1)
    validation_examples: int = setting(512, "Examples behind each line.", minimum=1, maximum=10**6)
    stop_accuracy: float | None = setting(
        None, "Stop at this validation accuracy, once hints are gone.", minimum=0, maximum=1
    )
    checkpoint_every: int = setting(
        1000, "Steps between checkpoints.", minimum=1, affects_results=False
    )
    keep_every: int | None = setting(
        None,
        "Keep the checkpoints of step 0 and every this many.",
        minimum=1,
        affects_results=False,
    )
    keep_log_spaced: bool = setting(
        False, "Keep those of steps 0, 1, 2, 4, 8 and so on.", affects_results=False
    )
    steps_per_dispatch: int = setting(
        25,
        "The most steps in one call to the devices.",
        minimum=1,
        maximum=10_000,
        affects_results=False,
    )
    token_budget: int | None = setting(
        None,
        "Stop before training has read more tokens than this, padding included.",
        minimum=1,
    )
    climb: bool = setting(
        False,
        "Reach the task on a ladder: first its hops on small documents, then its size.",
    )
    climb_accuracy: float = setting(
        0.95,
        "On a ladder, move up at this validation accuracy, once hints are gone.",
        minimum=0,
        maximum=1,
    )

    def next_kept_step(self, step: int) -> int | None:
        """The first step from this one on whose checkpoint is to be kept."""
        kept = []
        if self.keep_every:
            kept.append(step + -step % self.keep_every)
        if self.keep_log_spaced:
            kept.append(2 ** (step - 1).bit_length() if step else 0)
        return min(kept, default=None)


@dataclasses.dataclass(frozen=True)
class PlanConfig:
    """How trials are laid out on the devices. This changes results by rounding alone."""

    layout: str = setting(
        "auto",
        "spread: devices take whole trials. shared: parts of each batch.",
        choices=("auto", "spread", "shared"),
    )
    trials_per_device: int | None = setting(
        None, "Trials under one vmap. None: as fits.", minimum=1
    )
    memory_gb: float | None = setting(
        None, "For training, on a device. None: 60% of an accelerator, 2 on a CPU.", minimum=0.001
    )


@dataclasses.dataclass(frozen=True)
class WandbConfig:
    """Where in Weights & Biases the metrics go. Each trial is a run there."""

    project: str = setting("", "The project. Empty: send nothing.")
    entity: str = setting("", "The user or team. Empty: your default.")
    mode: str = setting(
        "", "Empty: as WANDB_MODE or your settings say.", choices=("", "online", "offline")
    )
