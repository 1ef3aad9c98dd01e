"""Opens a causal language model, by its name on the hub or its folder."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int

from atrpp_jax.errors import bad_value
from atrpp_jax.pretrained.prompts import Prompts
from atrpp_jax.pretrained.scoring import answer_scores
from atrpp_jax.tasks.wording import Wording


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
        self._config = config.get_text_config()

    @cached_property
    def network(self) -> Any:
        """In float32, whatever its weights were stored in."""
        with self._opening():
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        network, found = loaded
        if missing := sorted(found["missing_keys"]):
            remedy = f"its checkpoint lacks {missing[0]}; name a whole causal language model"
            raise bad_value("model", self.name, remedy)
        network = network.to(self._device).eval()
        self._check_causal(network)
        return network

    @cached_property
    def checksum(self) -> int:
        """Of its weights and its tokenizer. A name can come to stand for others."""
        checksum = zlib.crc32(repr(sorted(self._tokenizer.get_vocab().items())).encode())
        for weights in self.network.parameters():
            checksum = zlib.crc32(weights.detach().cpu().contiguous().numpy().data, checksum)
        return checksum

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
        context = getattr(self._config, "max_position_embeddings", None)
        return Prompts(wording, preamble, self._tokenizer, context)

    def logits(
        self,
        prompts: Prompts,
        tokens: Int[np.ndarray, " time"],
        positions: Int[np.ndarray, " outputs"],
    ) -> Float[np.ndarray, "outputs answers"]:
        """Of each answer, at those positions of one row."""
        return answer_scores(self.network, [prompts.question(tokens, at) for at in positions])[0]

    def _check_causal(self, network: Any) -> None:
        """The library also opens encoders such as BERT, which would see each answer."""
        with torch.inference_mode():
            rows = torch.tensor([[1, 2, 3], [1, 2, 4]], device=network.device)
            first, second = network(rows).logits[:, :2]
        if (first - second).abs().max() > 1e-4 * first.abs().max():
            raise bad_value("model", self.name, "it sees later tokens; name a causal model")

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            remedy = f"it cannot be opened ({cause}); give a name on the hub, or a folder"
            raise bad_value("model", self.name, remedy) from None
