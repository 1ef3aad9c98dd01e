"""A trial's model, to inspect and to patch by hand."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.interventions import cone
from atrpp_jax.interventions.inspector.at import At
from atrpp_jax.interventions.inspector.inspector import Inspector
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched, checked
from atrpp_jax.interventions.signature.measurement import as_pairs
from atrpp_jax.interventions.sites import find_swaps, head_name, site_names
from atrpp_jax.models import behaviour
from atrpp_jax.models.attention_maps import maps_in
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.layers import MAPS
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import MAX_SEQUENCE_LENGTH
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.training.trained_contract import check_trained

if TYPE_CHECKING:
    import xarray as xr


class TrainedModel(Inspector):
    """What `load_model` gives. It has all the tools of an `Inspector`, and these.

    Attributes:
      module: The Linen model. `module.apply(variables, tokens)` gives logits over the first tokens
        of `vocabulary`.
      variables: Its weights.
      vocabulary: The name of each token.
      step: The training step that the weights are from.
      stored_steps: Every step that `load_model` could give for this trial.
    """

    module: Backbone

    def __init__(
        self, task: BuiltTask, module: Backbone, params: Params, step: int, stored_steps: list[int]
    ) -> None:
        super().__init__(module, {"params": params})
        self.vocabulary = task.token_names()
        self.step, self.stored_steps = step, stored_steps
        self._task, self._keeps_contract = task, False
        self._programs = behaviour.present_outputs(module)

    @property
    def sites(self) -> list[str]:
        """The names that `patch` takes as its `site`."""
        return site_names(self.module)

    def pairs(
        self,
        corruption: str | None = None,
        count: int = 32,
        split: str = "test",
        hops: int | None = None,
        seed: int = 0,
    ) -> Pairs:
        """Clean and corrupted examples: by default, of Sig's corruption at the most hops."""
        task = self._task
        if not task.corruptions:
            remedy = (
                "it has no corruptions; define them and corrupt, or make atrpp_jax.Pairs by hand"
            )
            raise bad_value("task.name", task.config.name, remedy)
        corruption = corruption or next(iter(task.corruptions))
        hops = hops or task.scored_hops[-1]
        return as_pairs(draw_pairs(task, split, corruption, hops, seed, count))

    def patch(
        self,
        pairs: Pairs,
        site: str | Sequence[str] = "block_input",
        masks: Masks | None = None,
        head: int | None = None,
    ) -> Patched:
        """Copies a site's clean activation into the corrupted run, one layer at a time.

        Args:
          pairs: From `pairs`, or your own.
          site: One of `sites`, or a list of them to patch at once.
          masks: The positions that each patch covers, as `[pairs or 1, patches, time]`. By default,
            each position alone.
          head: Patch this head of the site alone.

        Returns:
          Log-probabilities, for `attribution`. `patched` is `[pairs, layers, patches]`, and NaN in
          a layer that lacks the site.
        """
        if head is not None and (not isinstance(head, numbers.Integral) or head < 0):
            raise bad_value("head", head, "give one head's number, from 0")
        sites: list[Any] = list(site) if isinstance(site, list | tuple) and site else [site]
        if head is not None:
            sites = [head_name(name, int(head)) for name in sites]
        if len(sites) > 1:
            return self._patch_together(pairs, sites, masks)
        self._check_code()
        params = self.variables["params"]
        if not self._keeps_contract:  # The fast patcher rests on it.
            check_trained(self._task, self.module, params)
            self._keeps_contract = True
        return cone.patch_layers(self.module, params, pairs, sites[0], masks, self.memory_gb)

    def encode(self, names: str | Sequence[str]) -> np.ndarray:
        """Token numbers from names, as `atrpp data sample` prints them."""
        # Where an answer and an input share a name, as in automata, this takes the input.
        number = {name: token for token, name in enumerate(self.vocabulary)}
        listed = names.split() if isinstance(names, str) else names
        if unknown := [name for name in listed if name not in number]:
            remedy = choose_from(unknown[0], list(number)[:200])
            raise bad_value("token", unknown[0], f"unknown; {remedy}")
        return np.array([number[name] for name in listed], np.int32)

    def attention_maps(self, tokens: Any) -> xr.DataArray:
        """The weights for one sequence of token numbers, by `layer`, `head`, `query` and `key`.

        It has the layers whose mixers offer weights. A head that a layer lacks is NaN there.
        """
        import xarray as xr  # Slow to import.

        tokens = self._checked_row(tokens)
        self._check_code()
        with jax.default_matmul_precision("highest"):
            sown = _attention_weights(self.module, self.variables, tokens[None])
        by_layer = {}
        for layer in range(self.module.config.layers):
            of_mixer = sown.get(MAPS, {}).get(f"blocks_{layer}", {}).get("mixer", {})
            if maps := maps_in(of_mixer, 1, len(tokens)):
                by_layer[layer] = np.concatenate(maps, axis=1)[0]
        if not by_layer:
            remedy = f"it has no attention; a mixer offers it by self.sow({MAPS!r}, 'weights', w)"
            raise bad_value("model.name", self.module.config.name, remedy)

        heads = max(map(len, by_layer.values()))
        weights = np.full((len(by_layer), heads, len(tokens), len(tokens)), np.nan, np.float32)
        for row, of_layer in zip(weights, by_layer.values(), strict=True):
            row[: len(of_layer)] = of_layer
        names = [self.vocabulary[token] for token in tokens]
        labels: dict[str, Any] = {"layer": list(by_layer), "head": np.arange(heads)}
        labels |= {"query_token": ("query", names), "key_token": ("key", names)}
        return xr.DataArray(weights, labels, ["layer", "head", "query", "key"])

    def _patch_together(self, pairs: Pairs, sites: list[str], masks: Masks | None) -> Patched:
        """In each layer that has all of the sites."""
        pairs, masks = checked(pairs, masks)
        by_site = [find_swaps(self.module, site, masks).by_layer for site in sites]
        layers = [layer for layer, swaps in enumerate(zip(*by_site, strict=True)) if all(swaps)]
        if not layers:
            raise bad_value("site", sites, "no layer has them all; use intervene, with an At each")
        patches = [
            [At(site, layer, mask) for site in sites]
            for layer in layers
            for mask in masks.swapaxes(0, 1)
        ]
        result = self.intervene(pairs, patches)
        count, per_layer, _ = masks.shape
        patched = np.full((count, self.module.config.layers, per_layer), np.nan, np.float32)
        patched[:, layers] = result.patched.reshape(count, len(layers), per_layer)
        return result._replace(patched=patched)

    def _with_token_names(self, array: xr.DataArray, tokens: np.ndarray) -> xr.DataArray:
        names = np.array(self.vocabulary)
        if "answer" in array.dims:
            array = array.assign_coords(answer=names[: array.sizes["answer"]])
        return array.assign_coords(token=(("row", "position"), names[tokens]))

    def _checked_row(self, tokens: Any) -> np.ndarray:
        row, size = np.asarray(tokens), len(self.vocabulary)
        is_row = row.ndim == 1 and row.size and row.dtype.kind in "iu"
        if not is_row or row.min() < 0 or row.max() >= size:
            raise bad_value(
                "tokens", row.tolist(), f"give one row of numbers below {size}, as encode makes"
            )
        if len(row) > MAX_SEQUENCE_LENGTH:
            remedy = f"past the limit; give at most {MAX_SEQUENCE_LENGTH} tokens"
            raise bad_value("tokens.length", len(row), remedy)
        return row

    def _check_code(self) -> None:
        """A mixer's class stays, but it may read a constant that a notebook has set again."""
        if self._programs != behaviour.present_outputs(self.module):
            remedy = "a value that its code reads has changed since loading; set it back"
            raise bad_value("model.name", self.module.config.name, remedy)


@partial(jax.jit, static_argnums=0, compiler_options=COMPILE_MODEL)
def _attention_weights(model: Backbone, variables: Any, tokens: Any) -> Any:
    return model.apply(variables, tokens, mutable=MAPS)[1]
