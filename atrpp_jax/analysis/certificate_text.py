"""A certificate in words."""

from __future__ import annotations

import itertools
import re

from atrpp_jax.interventions.certificate.reading import NO_FIT, Certificate

_STORES = {"cache": "a cache", "state": "a fixed state", "both": "both a cache and a fixed state"}
_RECORDS = {0: "the queried", 1: "the parent's", 2: "the grandparent's"}


def sentence(certificate: Certificate) -> str:
    """Such as: It binds in block 0, keeps the document in a cache, and fetches ... in block 1."""
    if algorithms := certificate.algorithms:
        each = (f"{subset.capitalize()}: {sentence(part)}" for subset, part in algorithms.items())
        return " ".join(["It runs more than one algorithm.", *each])
    clauses = [_binding(certificate)]
    if certificate.hop_in.value == "document":
        clauses.append("takes a hop inside the document")
    if store := certificate.store.value:
        clauses.append(f"keeps the document in {_STORES[store]}")
    clauses.append(_program(certificate))
    return f"It {_listed(list(filter(None, clauses)), ', and ')}." if any(clauses) else ""


def gains(certificate: Certificate, hops: int) -> dict[int, str]:
    """By block, the stage that its output has and its input lacks, if a hypothesis fits that."""
    pairs = enumerate(itertools.pairwise(certificate.stages(hops)))
    return {block: after for block, (before, after) in pairs if after not in (before, NO_FIT)}


def _binding(certificate: Certificate) -> str:
    block = certificate.binding_block
    where = {None: "over several blocks", -1: "in its embedding"}.get(block, f"in block {block}")
    return {
        "residual": f"binds {where}, into the residual stream",
        "in_mixer": f"binds {where}, inside the mixer",
        "none": "binds no key to its record",
        "unseen": "shows no binding, but may hide it",
    }.get(certificate.binding.value, "")


def _program(certificate: Certificate) -> str:
    if not certificate.program.value:
        return ""
    hops = certificate.hop_counts[-1]
    stages, fetched = certificate.stages(hops), []
    for block, stage in gains(certificate, hops).items():
        # After a stage that fits nothing, the work may have begun in an earlier block.
        fetched.append(
            f"{_in_words(stage)} {'by' if stages[block] == NO_FIT else 'in'} block {block}"
        )
    return f"fetches {_listed(fetched, ' and ')}" if fetched else "fits no program"


def _in_words(stage: str) -> str:
    if stage == "answer":
        return "the answer"
    if not re.fullmatch(r"(key|place)\d+", stage):
        return stage  # A variable that the task has named.
    kind = stage.rstrip("0123456789")
    hop = int(stage.removeprefix(kind))
    return f"{_RECORDS[hop]} {kind}" if hop in _RECORDS else f"the {kind} {hop} hops up"


def _listed(items: list[str], last_separator: str) -> str:
    return last_separator.join(filter(None, [", ".join(items[:-1]), items[-1]]))
