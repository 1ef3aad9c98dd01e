"""The tools for going on by hand, and the checks on what a user gives them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import numpy as np

from atrpp_jax.errors import InputError, bad_value, choose_from
from atrpp_jax.interventions.attribution import FEWEST_PAIRS, attribution
from atrpp_jax.interventions.inspector import copying, paths
from atrpp_jax.interventions.inspector.activations import LOGITS, read_activations
from atrpp_jax.interventions.inspector.at import At
from atrpp_jax.interventions.inspector.places import Places
from atrpp_jax.interventions.inspector.subspaces import Subspace, search_subspace
from atrpp_jax.interventions.model_outputs import check_inputs, check_unpatched_scores
from atrpp_jax.interventions.pairs import Pairs, Patched, checked_pairs
from atrpp_jax.interventions.patcher import Patcher, Tapped, tapped
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.tasks.examples import MAX_SEQUENCE_LENGTH

if TYPE_CHECKING:
    import xarray as xr

Patches = At | Sequence[At | Sequence[At]]


class Inspector:
    """Reads and patches a Linen model that maps tokens `[batch, time]` to logits for each token.

    What `load_model` gives is one of these. For another model, call `Inspector(module, variables)`,
    and again after you edit its code.

    Attributes:
      module: The model.
      variables: What `module.apply` takes.
      memory_gb: What the activations of one call may take up. It starts at 2.
    """

    def __init__(self, module: nn.Module, variables: Any) -> None:
        if not isinstance(module, nn.Module):
            raise bad_value("module", module, "give an instance of flax.linen.Module")
        self.module, self.variables = module, nn.meta.unbox(variables)
        self.memory_gb = SignatureConfig.memory_gb
        self._tapped = tapped(module) if isinstance(module, Backbone) else Tapped(module)

    def activations(self, tokens: Any, sites: str | Sequence[str] = "block_input") -> Any:
        """Runs the model, and gives what it holds at a site.

        Args:
          tokens: Token numbers, `[time]` or `[rows, time]`.
          sites: A site's name, a module's path or `logits`; or a list of those.

        Returns:
          An xarray by `row`, `layer`, `position`, `head` and `channel`, without those that do not
          apply. Where layers differ in size, it is filled up with NaN. A list gives a dictionary.
        """
        rows = _checked_tokens(tokens)
        names: list[Any] = list(sites) if isinstance(sites, list | tuple) else [sites]
        if not all(isinstance(name, str) for name in names):
            raise bad_value("sites", sites, "give a site's name, or a list of names")
        places = self._places(rows, np.zeros(1, int))
        found = read_activations(places, rows, names)
        for name, array in found.items():
            array = self._with_token_names(array, rows)
            found[name] = array.squeeze("row") if np.ndim(tokens) == 1 else array
        return found[sites] if isinstance(sites, str) else found

    def intervene(self, pairs: Pairs, patches: Patches, into: str = "corrupted") -> Patched:
        """Copies chosen places from one run of each pair into the other.

        Args:
          pairs: The clean and corrupted tokens.
          patches: An `At`, or a list with an item for each run. An item that is itself a list
            patches all its places at once.
          into: `corrupted` asks what is enough to bring the answer back. `clean` asks what it
            needs: there a restoration of 1 means no effect, and 0 that the answer is lost.

        Returns:
          Log-probabilities of the clean answer, for `attribution`. `patched` is `[pairs, runs]`.
        """
        places, pairs = self._opened(pairs)
        chosen = places.patches("patches", patches, pairs)
        return self._checked(copying.copy_patches(places.patcher, pairs, chosen, into))

    def ablate(self, pairs: Pairs, patches: Patches, kind: str = "mean", seed: int = 0) -> Patched:
        """Removes what chosen places hold, in the clean run.

        Args:
          pairs: Their corrupted runs give only the scale: a restoration of 1 means no effect, and 0
            as much harm as the corruption does.
          patches: As for `intervene`.
          kind: `zero`; `mean`, over the clean runs at the same position; or `resample`, from the
            clean run of another pair.
          seed: Chooses that other pair.

        Returns:
          As `intervene` does.
        """
        if kind not in copying.ABLATIONS:
            raise bad_value("kind", kind, choose_from(kind, copying.ABLATIONS))
        _check_count("seed", seed, 0, 2**32 - 1)
        places, pairs = self._opened(pairs)
        chosen, count = places.patches("patches", patches, pairs), len(pairs.clean)
        if count < 2 and kind != "zero":
            raise bad_value(
                "pairs.count", count, f"{kind} ablation draws on others; give 2 or more"
            )
        return self._checked(copying.ablate(places.patcher, pairs, chosen, kind, seed))

    def patch_heads(
        self, pairs: Pairs, site: str = "heads", positions: Any = None, into: str = "corrupted"
    ) -> xr.DataArray:
        """The restoration from each head of a site alone, by `pair`, `layer` and `head`.

        `positions` is as in `At`, and `into` as in `intervene`. `plots.heads` draws the result.
        """
        import xarray as xr  # Slow to import.

        places, pairs = self._opened(pairs)
        layers = places.backbone("patch_heads").config.layers
        by_layer, named_head = places.named(site)
        heads = [
            (layer, head)
            for layer, (tap, *_) in by_layer.items()
            for head in range(tap.heads if tap.has_heads and named_head is None else 0)
        ]
        if not heads:
            valid = {tap.path.split("/")[-1]: None for tap in places.taps if tap.has_heads}
            remedy = choose_from(site, valid) if valid else "give a Site a head_axis"
            raise bad_value("site", site, f"it has no heads to choose among; {remedy}")
        patches = [At(site, layer, positions, head) for layer, head in heads]
        layer_of, head_of = np.array(heads).T
        grid = np.full((len(pairs.clean), layers, head_of.max() + 1), np.nan)
        grid[:, layer_of, head_of] = attribution(self.intervene(pairs, patches, into))
        labels = {"layer": np.arange(layers), "head": np.arange(grid.shape[2])}
        return xr.DataArray(grid, labels, ["pair", "layer", "head"], site, {"into": into})

    def patch_paths(
        self, pairs: Pairs, senders: Patches, receivers: Any, into: str = "corrupted"
    ) -> Patched:
        """Patches only what each sender passes straight to each receiver, by the residual stream.

        All other mixers and MLPs are held as they were while the receiver's value is found.

        Args:
          pairs: The clean and corrupted tokens.
          senders: A list of `At`, each in one layer: often `heads`, `mlp_output` or `block_input`.
          receivers: A list of `At`: often `queries`, `keys` or `values`. An item may be `"logits"`.
          into: As for `intervene`.

        Returns:
          Log-probabilities, for `attribution`. `patched` is `[pairs, senders, receivers]`.
        """
        places, pairs = self._opened(pairs)
        starts = places.patches("senders", senders, pairs)
        listed = receivers if isinstance(receivers, list | tuple) and receivers else [receivers]
        ends = [
            None if end == LOGITS else places.patches("receivers", [end], pairs)[0]
            for end in listed
        ]
        return self._checked(paths.patch_paths(places, pairs, starts, ends, into))

    def find_subspace(
        self, pairs: Pairs, at: At, rank: int, steps: int = 200, seed: int = 0
    ) -> Subspace:
        """Learns directions whose patch brings the clean answer back: distributed alignment search.

        Args:
          pairs: The first half fits the subspace, and the second scores it. Give some hundreds.
          at: One site in one layer. All its positions share the subspace.
          rank: The number of directions.
          steps: Of Adam, from each of two starts.
          seed: For the random start, the batches and the untrained control.
        """
        places, pairs = self._opened(pairs)
        (patch,) = places.patches("at", [at], pairs)
        if len(patch.masked) != 1 or patch.carried:
            raise bad_value("at", at, "give one site other than state, in one layer")
        if (count := len(pairs.clean)) < 2 * FEWEST_PAIRS:
            raise bad_value(
                "pairs.count", count, f"half are held out; give {2 * FEWEST_PAIRS} or more"
            )
        (place,) = patch.masked
        _check_count("rank", rank, 1, int(np.sum(place.heads)) * place.tap.channels)
        _check_count("steps", steps, 0, 10**6)
        _check_count("seed", seed, 0, 2**32 - 1)
        return search_subspace(places, pairs, place, rank, steps, seed)

    def _opened(self, pairs: Pairs) -> tuple[Places, Pairs]:
        pairs = checked_pairs(pairs)
        tokens = _checked_tokens(np.concatenate([pairs.clean, pairs.corrupted]))
        return self._places(tokens, pairs.answer), pairs

    def _places(self, tokens: np.ndarray, answers: np.ndarray) -> Places:
        self._check_code()
        check_inputs(self.module, self.variables, tokens, answers)
        return Places(Patcher(self._tapped, self.variables, self.memory_gb), tokens.shape[1])

    def _checked(self, result: Patched) -> Patched:
        check_unpatched_scores(self.module, result.clean, result.corrupted)
        return result

    def _check_code(self) -> None:
        """A trial's model refuses here code that has changed since it was loaded."""

    def _with_token_names(self, array: xr.DataArray, tokens: np.ndarray) -> xr.DataArray:
        return array.assign_coords(token=(("row", "position"), tokens))


def _checked_tokens(tokens: Any) -> np.ndarray:
    valid = "give token numbers, as [time] or as [rows, time] with rows of one length"
    try:
        rows = np.atleast_2d(np.asarray(tokens))
    except ValueError as error:
        raise InputError(f"tokens is no array; {valid}") from error
    if rows.ndim != 2 or not rows.size or rows.dtype.kind not in "iu":
        raise bad_value("tokens", f"{rows.dtype} {list(np.shape(tokens))}", valid)
    if rows.shape[1] > MAX_SEQUENCE_LENGTH:
        remedy = f"past the limit; give at most {MAX_SEQUENCE_LENGTH} tokens"
        raise bad_value("tokens.length", rows.shape[1], remedy)
    return rows


def _check_count(field: str, value: Any, least: int, most: int) -> None:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise bad_value(field, value, f"give a whole number from {least} to {most}")
