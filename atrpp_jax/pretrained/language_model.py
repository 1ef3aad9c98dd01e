"""Opens a causal language model, by its name on the hub or its folder."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int

from atrpp_jax.errors import bad_value
from atrpp_jax.pretrained.prompts import Prompts
from atrpp_jax.pretrained.scoring import answer_scores, first_line, logits_at
from atrpp_jax.tasks.wording import Wording

# Architectures give the most tokens that they can read one of these names.
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class LanguageModel:
    """Its config and tokenizer are read at once, and its weights when they are first needed."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        self.name, self._device = name, device
        try:
            torch.empty(0, device=device)
        except (AssertionError, RuntimeError):
            raise bad_value("device", device, "PyTorch has no such device here; use cpu") from None
        with self._opening():
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
        if (
            config.is_encoder_decoder
            or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            raise bad_value("model", name, "it is no causal language model; name one")
        if not self._tokenizer.is_fast:
            remedy = "its tokenizer cannot say where a token starts; save it as a tokenizer.json"
            raise bad_value("model", name, remedy)
        self._config = config.get_text_config()
        # They are written down before use, which can change them.
        self._settings = (
            config.to_json_string(use_diff=False),
            self._tokenizer.backend_tokenizer.to_str(),
            self._tokenizer.bos_token_id,
            self._tokenizer.split_special_tokens,
        )

    @cached_property
    def network(self) -> Any:
        """In float32, whatever its weights were stored in."""
        with self._opening():
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        network, found = loaded
        if problem := _misfit(network, found):
            remedy = f"{problem}; give the weights and config.json of one causal language model"
            raise bad_value("model", self.name, remedy)
        network = network.to(self._device).eval()
        self._check_causal(network)
        return network

    @cached_property
    def checksum(self) -> str:
        """Of all that its scores depend on: its config, its tokenizer and its weights."""
        digest = hashlib.sha256(repr(self._settings).encode())
        for value in self.network.state_dict().values():
            if isinstance(value, torch.Tensor):
                digest.update(value.cpu().contiguous().ravel().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:12]

    @property
    def sizes(self) -> dict[str, int]:
        """As a trial's record has them."""
        return {
            "layers": self._config.num_hidden_layers,
            "width": self._config.hidden_size,
            "parameters": self.network.num_parameters(),
        }

    def prompts(self, wording: Wording, preamble: str) -> Prompts:
        """The task in this model's tokens."""
        limits = (getattr(self._config, name, None) for name in _CONTEXT_NAMES)
        context = next(filter(None, limits), None)
        return Prompts(wording, preamble, self._tokenizer, context, self._config.vocab_size)

    def logits(
        self,
        prompts: Prompts,
        tokens: Int[np.ndarray, " time"],
        positions: Int[np.ndarray, " outputs"],
    ) -> Float[np.ndarray, "outputs answers"]:
        """Of each answer, at those positions of one row."""
        return answer_scores(self.network, [prompts.question(tokens, at) for at in positions])

    def _check_causal(self, network: Any) -> None:
        """The library also opens encoders such as BERT, which would see each answer."""
        first, second = logits_at(network, torch.tensor([[1, 2, 3], [1, 2, 4]]), [0, 1])
        if (first - second).abs().max() > 1e-4 * first.abs().max():
            raise bad_value("model", self.name, "it sees later tokens; name a causal model")

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library that reads a part has its own kinds of error.
            remedy = (
                f"it cannot be opened ({first_line(error)}); give a name on the hub, or a whole "
                "folder"
            )
            raise bad_value("model", self.name, remedy) from None


def _misfit(network: Any, found: dict[str, Any]) -> str:
    """The library would fill in random weights, or leave layers out, with only a warning."""

    def in_any_layer(key: str) -> str:
        return re.sub(r"\.\d+\.", ".N.", "." + key.removeprefix(f"{network.base_model_prefix}."))

    if found["missing_keys"]:
        return f"its checkpoint lacks {min(found['missing_keys'])}"
    if found["mismatched_keys"]:
        key, stored, wanted = min(found["mismatched_keys"])
        return f"its {key} has the shape {tuple(stored)}, and its config needs {tuple(wanted)}"
    known = {in_any_layer(key) for key, _ in network.named_parameters()}
    if extra := [key for key in found["unexpected_keys"] if in_any_layer(key) in known]:
        return f"its config has no place for its {min(extra)}"
    return ""
