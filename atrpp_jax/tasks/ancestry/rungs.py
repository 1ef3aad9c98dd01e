"""The rungs of a ladder of ancestor queries: their sizes, and what training mixes on each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from atrpp_jax.errors import bad_value
from atrpp_jax.tasks.ladder import MOST_RUNGS

# From one rung's records to the next one's, on the way to the task's own size. A model that has
# passed 4 hops on a cycle of 10 records falls to the floor on one of 16.
_MOST_GROWTH = 1.25


class Size(NamedTuple):
    """How hard a rung is."""

    records: int  # The most in a document.
    hops: int


def rung_sizes(rung_records: Sequence[int], rung_hops: Sequence[int], own: Size) -> list[Size]:
    """From the two fields, of which an empty one stands for the task's `own` value on every rung.

    >>> rung_sizes((8, 16), (), Size(8, 1))
    [Size(records=8, hops=1), Size(records=16, hops=1)]
    """
    count = max(len(rung_records), len(rung_hops))
    field, value = "task.rung_records", rung_records
    if not rung_records:
        field, value = "task.rung_hops", rung_hops
    if count > MOST_RUNGS:
        raise bad_value(field, value, f"past the limit; use at most {MOST_RUNGS} rungs")
    if rung_records and rung_hops and len(rung_records) != len(rung_hops):
        remedy = f"give a count for each of task.rung_hops={rung_hops}, or leave one of them empty"
        raise bad_value(field, value, remedy)
    records = rung_records or [own.records] * count
    hops = rung_hops or [own.hops] * count
    sizes = list(map(Size, records, hops))
    for lower, upper in itertools.pairwise(sizes):
        if upper.hops < lower.hops:
            raise bad_value("task.rung_hops", rung_hops, "put them in rising order")
        if upper.records < lower.records or upper == lower:
            raise bad_value(field, value, "put them in rising order, with no rung twice")
    return sizes


def sizes_up_to(
    top: Size, hop_counts: Sequence[int], active_types: int, is_possible: Callable[[Size], bool]
) -> list[Size]:
    """A rung for each hop count, and then records that grow by equal factors up to `top`.

    k hops start on 2k + `active_types` + 1 records, or on more if no document of that size exists.

    >>> [tuple(size) for size in sizes_up_to(Size(16, 2), (1, 2), 4, lambda size: True)]
    [(7, 1), (9, 2), (11, 2), (13, 2), (16, 2)]
    """
    sizes, records = [], 0
    for hops in hop_counts:
        records = max(records, 2 * hops + active_types + 1)
        while records < top.records and not is_possible(Size(records, hops)):
            records = math.ceil(records * _MOST_GROWTH)
        records = min(records, top.records)
        sizes.append(Size(records, hops))

    growth = top.records / records
    count = min(math.ceil(math.log(growth, _MOST_GROWTH)), max(MOST_RUNGS - len(sizes), 1))
    for number in range(1, count + 1):
        size = Size(round(records * growth ** (number / count)), top.hops)
        if size != sizes[-1] and (size == top or is_possible(size)):
            sizes.append(size)
    return sizes


def keys_for(records: int, own_records: int, own_keys: int) -> int:
    """The keys of a rung: records * (own_keys / own_records) ^ min(1, records / own_records).

    So a small rung has few to spare. Each spare key makes the first hops much slower to learn.

    >>> [keys_for(records, 32, 64) for records in (7, 13, 20, 32, 64)]
    [8, 17, 31, 64, 128]
    """
    keys_per_record = (own_keys / own_records) ** min(1, records / own_records)
    return round(records * keys_per_record)


def check_task_is_trained(sizes: Sequence[Size], records: int, hops: Sequence[int]) -> None:
    """The task's own fields shape `test`, so the rungs must cover them."""
    trained = sorted({size.hops for size in sizes})
    if sizes and not set(hops) <= set(trained):
        remedy = f"the rungs train only {trained}; use some of those, or add to task.rung_hops"
        raise bad_value("task.hops", tuple(hops), remedy)
    if sizes and records > sizes[-1].records:
        remedy = f"the task's own documents have up to {records} records; add a rung of that size"
        raise bad_value("task.rung_records", tuple(size.records for size in sizes), remedy)


def unit_and_levels(sizes: Sequence[Size], hops_are_given: bool) -> tuple[str, list[int]]:
    """A ladder is measured in hops if they rise on every rung, and in records if those alone do.

    The rungs of any other are counted from 1.
    """
    records, hops = map(list, zip(*sizes, strict=True))
    if len(set(hops)) == len(hops) and hops_are_given:
        return "hops", hops
    if len(set(hops)) == 1:
        return "records", records
    return "rungs", list(range(1, len(sizes) + 1))


def hops_by_records(sizes: Sequence[Size]) -> dict[int, list[int]]:
    """What training mixes after these rungs: each size of document, with the hops asked of it.

    A size is asked every hop count that was met by the time of its last rung.

    >>> hops_by_records([Size(8, 1), Size(8, 2), Size(16, 3)])
    {8: [1, 2], 16: [1, 2, 3]}
    """
    asked = {}
    for count, size in enumerate(sizes, 1):
        asked[size.records] = sorted({lower.hops for lower in sizes[:count]})
    return asked
