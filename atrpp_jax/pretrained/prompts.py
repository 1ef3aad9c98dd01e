"""From rows of a task to a language model's own tokens. This needs a tokenizer, and no weights."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from atrpp_jax.errors import bad_value
from atrpp_jax.tasks.wording import Wording

Ids = tuple[int, ...]


class Question(NamedTuple):
    """A prompt with each possible answer after it, in the model's tokens.

    A tokenizer may join the end of a prompt to the start of an answer, so each whole is encoded.
    """

    answered: list[Ids]
    shared: int  # How many tokens they all start with. The rest tell the answers apart.
    owners: Int[np.ndarray, " shared"]  # The task's token that each of those is part of, or -1.


@dataclasses.dataclass(frozen=True)
class Prompts:
    """One wording of a task, for one tokenizer."""

    wording: Wording
    preamble: str
    tokenizer: Any
    context: int | None  # The most tokens that the model can read.
    vocabulary: int  # How many kinds of token it has embeddings for.

    def question(self, tokens: Int[np.ndarray, " time"], position: int) -> Question:
        """What asks for the answer at that position of a row."""
        pieces = self.wording.pieces(tokens[: position + 1].tolist())
        prompt = self.preamble + "".join(pieces)
        encoded = self.tokenizer(
            [prompt + answer for answer in self.wording.answers],
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        start = () if self.tokenizer.bos_token_id is None else (self.tokenizer.bos_token_id,)
        answered = [(*start, *ids) for ids in encoded["input_ids"]]
        self._check(answered)
        shared = next(n for n, ids in enumerate(zip(*answered, strict=False)) if len(set(ids)) > 1)

        # A token belongs to the piece that holds its last character, and at most to the query's.
        piece_ends = np.cumsum([len(self.preamble), *map(len, pieces)])
        token_ends = [0] * len(start) + [end for _, end in encoded["offset_mapping"][0]]
        owners = np.searchsorted(piece_ends, token_ends[:shared]) - 1
        return Question(answered, shared, np.minimum(owners, position))

    def _check(self, answered: list[Ids]) -> None:
        longest = max(map(len, answered)) - 1  # An answer's last token is not read.
        if self.context and longest > self.context:
            remedy = (
                f"the model reads at most {self.context} tokens; use a shorter task, fewer "
                "--shots, or --form=symbols"
            )
            raise bad_value("prompt.length", longest, remedy)
        if (largest := max(map(max, answered))) >= self.vocabulary:
            remedy = (
                f"its tokenizer gives the token {largest}, and it has only {self.vocabulary} "
                "embeddings; save the two from one model"
            )
            raise bad_value("model", self.tokenizer.name_or_path, remedy)
        has_start = self.tokenizer.bos_token_id is not None  # It may double as the unknown token.
        unknown = self.tokenizer.unk_token_id
        if any(unknown in ids[has_start:] for ids in answered):
            remedy = "its tokenizer does not know some of the task's text; try the other --form"
            raise bad_value("model", self.tokenizer.name_or_path, remedy)
        if any(b[: len(a)] == a for a, b in itertools.pairwise(sorted(answered))):
            remedy = "its tokenizer cannot tell the answers apart; try the other --form"
            raise bad_value("model", self.tokenizer.name_or_path, remedy)
