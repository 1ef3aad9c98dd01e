"""Flip-flop, recall and ancestor queries as text, for models that were trained on language."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from functools import cached_property

from atrpp_jax.errors import bad_value
from atrpp_jax.tasks.ancestry.task import is_extended
from atrpp_jax.tasks.built import BuiltTask

FORMS = ("symbols", "words")

# From a token's name, and the names before it, to the token's text.
Phrase = Callable[[str, Sequence[str]], str]

_BETWEEN_EXAMPLES = "\n\n"


@dataclasses.dataclass(frozen=True)
class Wording:
    """The text of each token, and of each possible answer.

    Numbers are padded with zeros to one width. So no answer is the start of another, and their
    probabilities are those of events that exclude each other.
    """

    task: BuiltTask
    form: str

    def __post_init__(self) -> None:
        config = self.task.config
        if config.name not in _IN_WORDS or config.source:
            remedy = f"only {', '.join(_IN_WORDS)} have a text; for others, see atrpp data score"
            raise bad_value("task.name", config.name, remedy)
        if is_extended(self.task.definition) and self.form == "words":
            raise bad_value("form", self.form, "this form of atrpp has no words; use symbols")
        if self.task.ladder:
            raise bad_value("task.name", config.name, "a ladder needs training; sweep its sizes")
        if config.name == "flipflop" and config.mode != "clean":
            raise bad_value("task.mode", config.mode, "only reads are asked for; use 'clean'")
        if config.name == "flipflop" and self.form == "words" and config.values != 2:
            raise bad_value("task.values", config.values, "a light is on or off; use 2")

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text of each token of a row."""
        names = [self._name(token) for token in tokens]
        return [self._phrase(name, names[:place]) for place, name in enumerate(names)]

    @cached_property
    def answers(self) -> list[str]:
        """The text of each answer, as it follows a query."""
        names = [self._name(token) for token in range(self.task.num_answers)]
        if self.form == "symbols":
            return [f" {name}" for name in names]
        return [f" {_ANSWER_WORDS.get(name, name.rpartition(':')[2])}" for name in names]

    def shots(self, count: int, seed: int) -> str:
        """Worked examples from `train`, to put before a prompt. They use a stream of their own."""
        if not count:
            return ""
        rows, text = self.task.examples("train", seed + 1, count), ""
        for tokens, positions, targets in zip(
            rows.tokens, rows.positions, rows.targets, strict=True
        ):
            text += "".join(self.pieces(tokens[: positions[-1] + 1]))
            text += self.answers[targets[-1]] + _BETWEEN_EXAMPLES
        return text

    def _phrase(self, name: str, before: Sequence[str]) -> str:
        if self.form == "symbols":
            return f" {name}"
        return _IN_WORDS[self.task.config.name](name, before)

    def _name(self, token: int) -> str:
        """The task's name for it, with zeros before each number."""
        fields = []
        for field in re.split(r"([+&])", self.task.token_name(int(token))):
            kind, colon, value = field.rpartition(":")
            is_padded = value.isdigit() and kind not in ("HOP", "VIA")
            fields.append(kind + colon + value.zfill(self._digits) if is_padded else field)
        return "".join(fields)

    @cached_property
    def _digits(self) -> int:
        options = self.task.config.options
        counts = [
            options.get(name, 1) for name in ("values", "num_keys", "num_values", "num_types")
        ]
        return len(str(max(counts) - 1))


def _light_switch(name: str, before: Sequence[str]) -> str:
    """The story that Liu et al. (2023) tell of a flip-flop."""
    if not name.isdigit():
        return {"w": " Alice turns the light", "i": " Bob eats", "r": " Now the light is"}[name]
    if before[-1] == "i":
        return (" an apple.", " a banana.")[int(name)]
    return f" {_ANSWER_WORDS[name]}."


def _keys_and_values(name: str, before: Sequence[str]) -> str:
    kind, _, value = name.partition(":")
    return {"K": f" Box {value} holds item", "V": f" {value}.", "EOS": "\n"}[kind]


def _family_tree(name: str, before: Sequence[str]) -> str:
    text = ""
    for field in name.split("+"):
        kind, _, value = field.partition(":")
        if kind == "HOP":
            text += " The type of" + " the parent of" * int(value)
        elif kind == "ID":
            text += f" node {value} is" if "EOS" in before else f" Node {value}"
        elif kind == "PAR":
            text += " has no parent" if value == "ROOT" else f" has the parent {value}"
        else:
            text += {"T": f" and its type is {value}.", "X": f" (see {value})", "EOS": "\n"}[kind]
    return text


_IN_WORDS: dict[str, Phrase] = {
    "flipflop": _light_switch,
    "recall": _keys_and_values,
    "atrpp": _family_tree,
    "pointer_chasing": _family_tree,
}
_ANSWER_WORDS = {"0": "off", "1": "on", "NULL": "none"}
