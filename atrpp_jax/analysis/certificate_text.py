"""A certificate in words."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from atrpp_jax.analysis.labels import listed, subset_label
from atrpp_jax.interventions.certificate.reading import ANSWERS, NO_FIT, Certificate

_RECORDS = {0: "the queried", 1: "the parent's", 2: "the grandparent's"}
_CLAUSES = {
    ("binding", "residual"): "joins each key to its record in the residual stream",
    ("binding", "in_mixer"): "joins each key to its record inside the mixer",
    ("binding", "none"): "does not join keys to their records before the query",
    ("binding", "unseen"): "shows no binding of keys to records (a Site on its keys might)",
    ("store", "cache"): "keeps what it has read in a cache that grows with each token",
    ("store", "state"): "keeps what it has read in a state of fixed size",
    ("store", "both"): "keeps what it has read in both a growing cache and a fixed state",
    ("hop_in", "document"): "follows a pointer before the query comes",
    ("hop_in", "query"): "follows every pointer after the query comes",
}


def clauses(certificate: Certificate) -> list[str]:
    """What the model does, each to follow `it`. Blocks are left out, so that seeds can agree."""
    differing = {name: found for name in ANSWERS if (found := certificate.by_subset(name))}
    shared = {name: value for name, value in certificate.answers.items() if name not in differing}
    of_subsets = {
        subset: answer_clauses(
            {name: found.get(subset, "") for name, found in differing.items()}, is_contrasted=True
        )
        for subset in certificate.algorithms
    }
    common = in_common(list(of_subsets.values()))
    ways = [
        f"where {subset_label(subset)}, it {joined(own)}"
        for subset, parts in of_subsets.items()
        if (own := [clause for clause in parts if clause not in common])
    ]
    several = [f"runs more than one algorithm: {'; '.join(ways)}"] if ways else []
    return answer_clauses(shared) + common + several


def in_common(lists: Sequence[Sequence[str]]) -> list[str]:
    """The clauses that every one of the lists has."""
    return [x for first in lists[:1] for x in first if all(x in other for other in lists)]


def answer_clauses(answers: Mapping[str, str], is_contrasted: bool = False) -> list[str]:
    """For the columns of results.csv. That the query takes every hop is usually left unsaid."""
    found = []
    for question, value in answers.items():
        if " | " in value:
            found.append("runs more than one algorithm")
        elif question == "program":
            steps = [stage_label(x) for x in value.split() if x not in (NO_FIT, "key0")]
            found.append("looks up " + " and then ".join(dict.fromkeys(steps)) if steps else "")
        elif is_contrasted or (question, value) != ("hop_in", "query"):
            found.append(_CLAUSES.get((question, value), ""))
    return list(dict.fromkeys(filter(None, found)))


def joined(parts: Sequence[str]) -> str:
    """Clauses may hold an `and` of their own, so a comma comes before the last."""
    return ", and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def sentence(certificate: Certificate) -> str:
    """The same with the blocks, for a figure of one algorithm."""
    block = certificate.binding_block
    where = {None: "over several blocks", -1: "in its embedding"}.get(block, f"in block {block}")
    parts = answer_clauses({"binding": certificate.binding.value})
    if certificate.binding.value in ("residual", "in_mixer"):
        parts[0] += f" ({where})"
    parts += answer_clauses({"hop_in": certificate.hop_in.value, "store": certificate.store.value})
    parts += [_program(certificate)] if certificate.program.value else []
    return f"It {joined(parts)}." if parts else ""


def gains(certificate: Certificate, hops: int) -> dict[int, str]:
    """By block, the stage that its output has and its input lacks, if a hypothesis fits that."""
    pairs = enumerate(itertools.pairwise(certificate.stages(hops)))
    return {block: after for block, (before, after) in pairs if after not in (before, NO_FIT)}


def stage_label(stage: str) -> str:
    """What the query holds at a stage of a program.

    >>> [stage_label(stage) for stage in ("key1", "place0", "key3")]
    ["the parent's key", 'the queried position', 'the key 3 hops up']
    """
    if stage == "answer":
        return "the answer"
    if not (found := re.fullmatch(r"(key|place)(\d+)", stage)):
        return stage  # A variable that the task has named.
    kind, hop = {"key": "key", "place": "position"}[found[1]], int(found[2])
    return f"{_RECORDS[hop]} {kind}" if hop in _RECORDS else f"the {kind} {hop} hops up"


def _program(certificate: Certificate) -> str:
    hops = certificate.hop_counts[-1]
    stages, steps = certificate.stages(hops), []
    for block, stage in gains(certificate, hops).items():
        # After a stage that fits nothing, the work may have begun in an earlier block.
        when = "by" if stages[block] == NO_FIT else "in"
        steps.append(f"{stage_label(stage)} {when} block {block}")
    return f"looks up {listed(steps)}" if steps else "fits no known program"
