"""The curriculum: hints that make a task easier, and that fade as the model learns it.

Its clock is `curriculum_step`, the number of training steps whose accuracy has passed the gate.
Any of the numbers may be traced.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp

from atrpp_jax.settings import setting, share
from atrpp_jax.tasks.config import Aid, TaskConfig, Traits

Aids = Mapping[str, Any]  # The value of each of a task's aids, by its field's name.
NO_AIDS: Aids = MappingProxyType({})

_HINT_FIELDS = ("early_exit_share", "final_rate_share", "gate", "fade_steps")
_FEWEST_LAYERS_WITH_EXITS = 3  # Neither the first block nor the last is one.


def aid(
    default: float, meaning: str, *, words: str, maximum: float = 1, needs_hints: bool = False
) -> Any:
    """Declares a field of a task that makes training examples easier. At 0 it must do nothing.

    `sample_with_hints` reads it as a traced number, so a sweep over it compiles once. In every
    other method it is 0. It changes no split, and trials that differ only in their aids are ranked
    together.

    Args:
      default: The value when the config gives none.
      meaning: What it does, in a few words.
      words: How tables declare it, such as `"{:.0%} short words"`.
      maximum: The greatest value.
      needs_hints: Whether it ends with the hints. Otherwise it lasts to the end of training.
    """
    rules = {**share(default, meaning, maximum).metadata, "aid": (words, needs_hints)}
    return dataclasses.field(default=default, metadata=rules)


def aids_in(kind: Any) -> tuple[Aid, ...]:
    """Those that a task's class declares."""
    fields = (field for field in dataclasses.fields(kind) if "aid" in field.metadata)
    return tuple(Aid(field.name, *field.metadata["aid"]) for field in fields)


@dataclasses.dataclass(frozen=True)
class CurriculumConfig:
    """How a task's hints fade, and what goes with them. That may change the mechanism."""

    hint_rate: float = share(0.45, "The first rate of hints. In ATR++, a key hints at its type.")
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
    lasting_exit_share: float = share(
        0.0,
        "Without hints, or after them, the share of the loss that is read from earlier blocks.",
        0.95,
    )

    def hints_last(self, curriculum_step: Any) -> Any:
        """Whether any hints are left. This is exact, as their rate, which is a quotient, is not."""
        return (curriculum_step < self.fade_steps) & (self.hint_rate > 0)

    def hint_rate_at(self, curriculum_step: Any) -> Any:
        """It falls in a line from `hint_rate` to 0."""
        return self.hint_rate * (1 - curriculum_step / self.fade_steps)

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

    def in_words(
        self, task: TaskConfig, traits: Traits, layers: int, hints_left: float | None = None
    ) -> list[str]:
        """All help that acts, for tables. `hints_left` is the hints' rate when training ended."""
        lasting: list[str] = []
        with_hints: list[str] = []
        for field, words, needs_hints in traits.aids:
            if value := task.options[field]:
                (with_hints if needs_hints else lasting).append(words.format(value))
        aids = lasting
        if self.hint_rate:
            end = "" if hints_left is None else f" to {hints_left:.2f}"
            aids += [f"{traits.hint_name} from {self.hint_rate:.2f}{end}", *with_hints]
        if layers >= _FEWEST_LAYERS_WITH_EXITS:
            if self.lasting_exit_share:
                aids.append("early exits to the end")
            elif self.hint_rate and self.early_exit_share:
                aids.append("early exits")
        return aids


NO_CURRICULUM = CurriculumConfig(hint_rate=0.0, early_exit_share=0.0, final_rate_share=1.0)
