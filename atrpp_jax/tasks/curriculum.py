"""The curriculum: hints that make a task easier, and that fade as the model learns it.

Its clock is `curriculum_step`, the number of training steps whose accuracy has passed the gate.
Any of the numbers may be traced.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import ArrayLike

from atrpp_jax.settings import setting, share

HOW_TO_TURN_OFF = "set train.curriculum.hint_rate and zero_hop_share to 0"

_HINT_FIELDS = ("referent_first", "early_exit_share", "final_rate_share", "gate", "fade_steps")
_FEWEST_LAYERS_WITH_EXITS = 3  # Neither the first block nor the last is one.


class Aids(NamedTuple):
    """How much easier than the task a training example is."""

    hint_rate: ArrayLike = 0.0
    zero_hop_share: ArrayLike = 0.0
    referent_first: ArrayLike = 0.0
    cut_share: ArrayLike = 0.0


@dataclasses.dataclass(frozen=True)
class CurriculumConfig:
    """Aids in training, for a task that has hints. They may change the mechanism."""

    zero_hop_share: float = share(0.5, "Training queries that ask for a node's own type.", 0.95)
    hint_rate: float = share(0.45, "The first share of records whose key hints at their type.")
    referent_first: float = share(
        0.9, "While hints last, how much rarer a query is if its ancestor comes first.", 0.99
    )
    early_exit_share: float = share(
        0.3, "While hints last, the share of the loss that is read from earlier blocks.", 0.95
    )
    final_rate_share: float = share(
        0.3, "As the hints fade, the learning rate falls to this share of itself."
    )
    gate: float = share(0.7, "Hints fade in steps whose accuracy at the most hops is above this.")
    fade_steps: int = setting(
        250, "How many such steps remove the hints.", minimum=1, maximum=10**9, traced=True
    )
    lasting_exit_share: float = setting(
        0.0,
        "Without hints, or after them, the share of the loss that is read from earlier blocks.",
        minimum=0,
        maximum=0.95,
        traced=True,
        counts_at_default=False,
    )
    cut_share: float = setting(
        0.0,
        "Pointer chasing: training documents whose cycle is cut open, so that it has a root.",
        minimum=0,
        maximum=1,
        traced=True,
        counts_at_default=False,
    )

    @property
    def changes_examples(self) -> bool:
        """Whether training sees any example that the task itself would not give."""
        return bool(self.hint_rate or self.zero_hop_share)

    def hints_last(self, curriculum_step: Any) -> Any:
        """Whether any hints are left. This is exact, as their rate, which is a quotient, is not."""
        return (curriculum_step < self.fade_steps) & (self.hint_rate > 0)

    def hint_rate_at(self, curriculum_step: Any) -> Any:
        """It falls in a line from `hint_rate` to 0."""
        return self.hint_rate * (1 - curriculum_step / self.fade_steps)

    def aids_at(self, curriculum_step: Any) -> Aids:
        """What the task's sampler is asked for."""
        hinting = self.hints_last(curriculum_step)
        return Aids(
            hint_rate=hinting * self.hint_rate_at(curriculum_step),
            zero_hop_share=self.zero_hop_share,
            referent_first=hinting * self.referent_first,
            cut_share=self.cut_share,
        )

    def rate_share_at(self, curriculum_step: Any) -> Any:
        """Of the learning rate. A high rate finds the lookups, and a lower one makes them exact."""
        fall = (1 - self.final_rate_share) * (self.hint_rate > 0)
        return 1 - fall * curriculum_step / self.fade_steps

    def exit_share_at(self, curriculum_step: Any) -> Any:
        """The share of the loss that is read from earlier blocks."""
        hinting = self.hints_last(curriculum_step)
        return jnp.where(hinting, self.early_exit_share, self.lasting_exit_share)

    def next_step(self, curriculum_step: Any, accuracy: Any) -> Any:
        """The curriculum's step after a training step with this accuracy."""
        return jnp.minimum(curriculum_step + (accuracy >= self.gate), self.fade_steps)

    def idle_fields(self, layers: int) -> dict[str, str]:
        """Each field that cannot act, with the cause."""
        idle = {}
        if layers < _FEWEST_LAYERS_WITH_EXITS:
            cause = f"with fewer than {_FEWEST_LAYERS_WITH_EXITS} layers"
            idle = dict.fromkeys(("early_exit_share", "lasting_exit_share"), cause)
        if not self.hint_rate:
            idle |= dict.fromkeys(_HINT_FIELDS, "without hints")
        return idle

    def in_words(self, hint_name: str, layers: int, hints_left: float | None = None) -> list[str]:
        """The aids that act, for tables. `hints_left` is their rate at the end of training."""
        aids = []
        if self.zero_hop_share:
            aids.append(f"{self.zero_hop_share:.0%} 0-hop queries")
        if self.cut_share:
            aids.append(f"{self.cut_share:.0%} cut cycles")
        if self.hint_rate:
            end = "" if hints_left is None else f" to {hints_left:.2f}"
            aids.append(f"{hint_name} from {self.hint_rate:.2f}{end}")
        if self.hint_rate and self.referent_first:
            aids.append("referent-first queries")
        if layers >= _FEWEST_LAYERS_WITH_EXITS:
            if self.lasting_exit_share:
                aids.append("early exits to the end")
            elif self.hint_rate and self.early_exit_share:
                aids.append("early exits")
        return aids


NO_CURRICULUM = CurriculumConfig(
    final_rate_share=1.0,
    zero_hop_share=0.0,
    hint_rate=0.0,
    referent_first=0.0,
    early_exit_share=0.0,
)
