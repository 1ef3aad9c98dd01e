"""A place in a model, as a user names it, and the checks on its positions and heads."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool

from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.pairs import Pairs


@dataclasses.dataclass(frozen=True, eq=False)
class At:
    """A place to patch. Whatever is left as None stands for all.

    Attributes:
      site: One of `model.sites`, or a module's path within a block, such as `mixer/query`. For a
        Linen model of your own, the path from its root.
      layer: A block's number, or a list of them.
      positions: A token's number, a list or a slice of them, or `"answer"` for the place where each
        pair's answer is predicted. Booleans `[time]` or `[pairs, time]` are a mask, and integers
        `[pairs, n]` give each pair its own. For the site `state`, the one token after which the
        carry is replaced.
      heads: A head's number, a list of them, or a mask.
      part: For the site `state`, one array of the mixer's carry, such as `keys` or `memory`.

    >>> At("values", layer=1, positions="answer", heads=[0, 2]).heads
    [0, 2]
    """

    site: str
    layer: Any = None
    positions: Any = None
    heads: Any = None
    part: str | int | None = None


def position_mask(positions: Any, pairs: Pairs) -> Bool[np.ndarray, "pairs time"]:
    """Which tokens of each pair `At.positions` stands for."""
    count, time = pairs.clean.shape
    valid = (
        f"give numbers from 0 to {time - 1}, a slice, 'answer', booleans [{time}] or "
        f"[{count}, {time}], or integers [{count}, n]"
    )
    if isinstance(positions, str) and positions == "answer":
        return np.arange(time) == pairs.position[:, None]
    given = _as_array("positions", positions, time, valid)
    if given.dtype == bool:
        if given.shape not in ((time,), (1, time), (count, time)):
            raise bad_value("positions.shape", given.shape, valid)
        return np.broadcast_to(given, (count, time))

    if given.shape[-1:] == (time,) and time > 2 and given.max() <= 1:
        raise bad_value("positions.dtype", str(given.dtype), "give a mask as booleans")
    if given.shape == (count,) and count > 1 and hasattr(positions, "shape"):
        remedy = "that may be one for each pair, or all for every pair; give x[:, None], or list(x)"
        raise bad_value("positions.shape", given.shape, remedy)
    if given.ndim > 2 or (given.ndim == 2 and len(given) not in (1, count)):
        raise bad_value("positions.shape", given.shape, valid)
    mask = np.zeros((len(np.atleast_2d(given)), time), bool)
    np.put_along_axis(mask, np.atleast_2d(given), True, 1)
    return np.broadcast_to(mask, (count, time))


def chosen_among(field: str, chosen: Any, size: int) -> Bool[np.ndarray, " size"]:
    """Which of `size` heads or layers a number, a list, a slice, a mask or None stands for."""
    valid = f"give numbers from 0 to {size - 1}, or {size} booleans"
    given = _as_array(field, chosen, size, valid)
    if given.ndim > 1 or (given.dtype == bool and given.shape != (size,)):
        raise bad_value(f"{field}.shape", given.shape, valid)
    if given.dtype != bool and len(np.unique(given)) < given.size:
        raise bad_value(field, given.tolist(), "give each number once, or a mask as booleans")
    return given if given.dtype == bool else np.isin(np.arange(size), given)


def _as_array(field: str, value: Any, size: int, valid: str) -> np.ndarray:
    """Booleans, or numbers below `size`."""
    try:
        if value is None or isinstance(value, slice):
            given = np.isin(np.arange(size), np.arange(size)[value or slice(None)])
        else:
            given = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise bad_value(field, value, valid) from error
    if given.dtype.kind not in "biu" or not given.size:
        raise bad_value(field, given.tolist(), valid)
    if given.dtype == bool and not given.any():
        shown = value if isinstance(value, slice) else "all False"
        raise bad_value(field, shown, f"that selects nothing; {valid}")
    if given.dtype != bool and (outside := given[(given < 0) | (given >= size)]).size:
        raise bad_value(field, int(outside[0]), valid)
    return given
