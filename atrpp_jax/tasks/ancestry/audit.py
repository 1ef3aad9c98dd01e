"""Scores rules that follow no pointer. If one beats the floor, accuracy overstates reasoning."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Float, Int, Shaped

from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.ancestry.roles import paths
from atrpp_jax.tasks.ancestry.shortcuts import OTHER_TYPE
from atrpp_jax.tasks.ancestry.task import AncestryTask
from atrpp_jax.tasks.examples import Example, concatenate, key_batches
from atrpp_jax.tasks.pointers import ancestors, gather, inverse, ranks

TOLERANCE = 0.03
QUERIES_PER_DOCUMENT = 32
_SHUFFLES = 20
_POSITION_BINS = 16

Hits = Shaped[np.ndarray, "documents queries"]  # Whether a rule is right, or its chance to be.


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """The score of one rule that guesses the answer without following the pointers."""

    name: str
    accuracy: float
    margin: float  # Half the width of a 95% interval over documents.
    by_design: float = 0.0  # What it must score, if the rules of the task put it above the floor.


@dataclasses.dataclass(frozen=True)
class Audit:
    """How well the shortcuts do on one split at one hop count, on non-NULL queries."""

    split: str
    hops: int
    floor: float
    shortcuts: tuple[Shortcut, ...]
    information: dict[str, float]  # Bits that a position gives about the answer, less the bias.

    @property
    def leaks(self) -> tuple[Shortcut, ...]:
        """The shortcuts that beat the floor, and their score by design, by over `TOLERANCE`."""
        return tuple(
            rule
            for rule in self.shortcuts
            if rule.accuracy > max(self.floor, rule.by_design) + TOLERANCE
        )


@dataclasses.dataclass(frozen=True)
class Sample:
    """Documents with many queries each."""

    size: Int[np.ndarray, "documents 1"]
    parent: Int[np.ndarray, "documents nodes"]
    type: Int[np.ndarray, "documents nodes"]
    # The two parts of a compound question are neighbours here, as two queries.
    referent: Int[np.ndarray, "documents queries"]
    answer: Int[np.ndarray, "documents queries"]
    question: str = "type"
    # By default, the path follows `parent`, and the records are written in their order.
    path: Int[np.ndarray, "documents queries hops+1"] | None = None
    by_rival_route: Int[np.ndarray, "documents queries"] | None = None
    places: Mapping[str, Int[np.ndarray, "documents nodes"]] | None = None  # By the rules' suffix.

    def outcome(self, types: Int[np.ndarray, "documents queries"]) -> np.ndarray:
        """A number for each question's answer, if its parts end at records of these types."""
        types = np.broadcast_to(types, self.answer.shape)
        first, second = types[:, 0::2], types[:, 1::2]
        if self.question == "pair":
            return first * (self.type.max() + 1) + second
        return (first == second).astype(int) if self.question == "equal" else types

    def record_after(self, hops: int) -> Int[np.ndarray, "documents queries"]:
        """Where each query has got to."""
        if self.path is not None:
            return self.path[..., hops]
        return gather(ancestors(self.parent, hops)[:, -1], self.referent)


def audit(task: AncestryTask, split: str, hops: int, seed: int, documents: int) -> Audit:
    """Samples that many documents of the split, and scores every shortcut on them."""
    asked = task.asking(split, (hops,), queries=QUERIES_PER_DOCUMENT)
    batches = [
        sampled.fetch(task, sampled.batch(task, keys, asked), used)
        for keys, used in key_batches(seed, f"audit/{split}/{hops}", documents)
    ]
    sample = _as_sample(task.encoding, concatenate(batches), hops)
    return Audit(
        split,
        hops,
        floor=1 / task.active_types if sample.question == "type" else task.exact_floor(split),
        shortcuts=score_shortcuts(sample, hops),
        information=_information(sample, hops, seed),
    )


def _as_sample(encoding: Encoding, examples: Example, hops: int) -> Sample:
    document, queries = examples.hidden
    path = paths(encoding, examples, hops)
    by_rival_route = places = None
    if encoding.edges > 1:
        rivals = queries._replace(route=encoding.routes.rivals[queries.route])
        asked_wrongly = examples._replace(hidden=examples.hidden._replace(query=rivals))
        by_rival_route = paths(encoding, asked_wrongly, hops)[..., -1]
    if encoding.tool_calls:
        calls, returns = ranks(np.moveaxis(document.turns, -1, 0))
        places = {", in calls": calls, ", in returns": returns}
    return Sample(
        size=document.size[:, None],
        parent=document.parent,
        type=document.type,
        referent=path[..., 0],
        answer=gather(document.type, path[..., -1]),
        question=encoding.question,
        path=path,
        by_rival_route=by_rival_route,
        places=places,
    )


def score_shortcuts(sample: Sample, hops: int) -> tuple[Shortcut, ...]:
    """The accuracy of every shortcut on the sample, with its margin of error."""
    scores = []
    for name, hits in _shortcuts(sample, hops):
        by_document = hits.mean(-1)
        margin = 1.96 * by_document.std(ddof=1) / np.sqrt(len(by_document))
        parts = 1 if sample.question == "type" else 2
        by_design = _other_type_by_design(sample) ** parts if name == OTHER_TYPE else 0.0
        scores.append(Shortcut(name, float(by_document.mean()), float(margin), by_design))
    return tuple(scores)


def _shortcuts(sample: Sample, hops: int) -> Iterator[tuple[str, Hits]]:
    """Each shortcut's name, and which queries it answers correctly."""
    records = np.arange(sample.type.shape[1])
    is_real = records < sample.size
    outcome = sample.outcome(sample.answer)

    yield "commonest type", sample.outcome(_commonest(sample.type, is_real)) == outcome
    is_root = is_real & (sample.parent < 0)
    if is_root.any():
        yield "root's type", _copying(sample, is_root.argmax(-1)[:, None])
    in_order = {"": np.broadcast_to(records, sample.type.shape)}
    for suffix, places in (sample.places or in_order).items():
        for name, hits in _by_position(sample, places):
            yield name + suffix, hits
    yield "referent's own type", _copying(sample, sample.referent)
    if sample.question != "equal":
        other_types = _type_counts(sample).astype(bool).sum(-1, keepdims=True) - 1
        chance = (gather(sample.type, sample.referent) != sample.answer) / other_types
        yield OTHER_TYPE, chance[:, 0::2] * chance[:, 1::2] if sample.question == "pair" else chance
    yield "one hop too few", _copying(sample, sample.record_after(hops - 1))
    if sample.by_rival_route is not None:
        yield "the wrong edges", _copying(sample, sample.by_rival_route)
    seen, unseen = np.split(outcome, [outcome.shape[1] * 3 // 4], axis=1)
    yield "best query-blind guess", _commonest(seen, np.ones_like(seen, bool)) == unseen


def _copying(sample: Sample, record: np.ndarray) -> Hits:
    """Answers with the type of that record."""
    return sample.outcome(gather(sample.type, record)) == sample.outcome(sample.answer)


def _by_position(
    sample: Sample, places: Int[np.ndarray, "documents nodes"]
) -> Iterator[tuple[str, Hits]]:
    """The rules that go by the records' places in the document."""
    record_at, nodes = inverse(places), places.shape[1]
    first_place = np.zeros_like(sample.size)

    def from_place(place: np.ndarray) -> Hits:
        return _copying(sample, gather(record_at, place % sample.size))

    def best_step_from(origin: np.ndarray) -> Hits:
        """Picks a step on half of the documents and scores it on the rest, to discount luck."""
        half = len(sample.answer) // 2
        best = max(range(-nodes, nodes), key=lambda step: from_place(origin + step)[:half].mean())
        return from_place(origin + best)[half:]

    yield "first mention", from_place(first_place)
    yield "last mention", from_place(sample.size - 1)
    yield "best fixed position", best_step_from(first_place)
    yield "best offset from the referent", best_step_from(gather(places, sample.referent))


def _type_counts(sample: Sample) -> Int[np.ndarray, "documents types"]:
    is_real = np.arange(sample.type.shape[1]) < sample.size
    has_type = sample.type[..., None] == np.arange(sample.type.max() + 1)
    return (has_type & is_real[..., None]).sum(1)


def _other_type_by_design(sample: Sample) -> float:
    """What avoiding the referent's type scores if the answer is any other record, at random.

    Of n records with c_t of type t, two distinct ones share a type with the chance
    sum_t c_t (c_t - 1) / (n (n - 1)). Otherwise the guess is among the remaining types.
    """
    counts, size = _type_counts(sample), sample.size[:, 0]
    same_type = (counts * (counts - 1)).sum(-1) / (size * (size - 1))
    return float(np.mean((1 - same_type) / (counts.astype(bool).sum(-1) - 1)))


def _commonest(values: np.ndarray, counted: np.ndarray) -> Int[np.ndarray, "documents 1"]:
    """The most frequent value in each row, among those where `counted` is set."""
    counts = np.zeros((len(values), values.max() + 1), int)
    np.add.at(counts, (np.arange(len(values))[:, None], values), counted)
    return counts.argmax(-1)[:, None]


def _information(sample: Sample, hops: int, seed: int) -> dict[str, float]:
    """The bits that each kind of position gives about the answer, from one query a document.

    The estimate's bias, which is what shuffled answers score, is taken off.
    """
    referent = sample.referent[:, :1]
    answer = sample.answer[:, 0]
    ancestor = sample.record_after(hops)[:, :1]
    positions = {"referent": referent, "ancestor": ancestor, "offset": ancestor - referent}
    random = np.random.default_rng(seed)
    information = {}
    for name, position in positions.items():
        from_zero = position[:, 0] - position.min()
        bins = from_zero * _POSITION_BINS // (from_zero.max() + 1)
        shuffled = [mutual_information(bins, random.permutation(answer)) for _ in range(_SHUFFLES)]
        information[name] = mutual_information(bins, answer) - float(np.mean(shuffled))
    return information


def mutual_information(first: Int[np.ndarray, " n"], second: Int[np.ndarray, " n"]) -> float:
    """The mutual information of two samples in bits, with frequencies for probabilities.

    I = sum over a and b of p(a, b) log2(p(a, b) / (p(a) p(b)))
    """
    joint: Float[np.ndarray, "a b"] = np.zeros((first.max() + 1, second.max() + 1))
    np.add.at(joint, (first, second), 1 / len(first))
    independent = joint.sum(1, keepdims=True) * joint.sum(0)
    seen = joint > 0
    return float((joint[seen] * np.log2(joint[seen] / independent[seen])).sum())
