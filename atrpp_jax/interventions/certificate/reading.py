"""From a certificate's stored scores to its answers, and its components of Sig.

The thresholds are applied whenever results are read, so one rule covers every table.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from atrpp_jax.interventions.certificate.scores import ALL_BLOCKS, Score
from atrpp_jax.interventions.protocol import (
    BINDING_FROM,
    CONTROL_NOTED_FROM,
    HOP_FROM,
    PROGRAM_FROM,
    STORE_FROM,
    SUBSETS_DIFFER_FROM,
)
from atrpp_jax.interventions.verdict import PairCount

ANSWERS = ("binding", "store", "program", "hop_in")
NO_FIT = "?"
_LABELS = ("hypothesis", "hops", "block", "edit", "tokens")


class Answer(NamedTuple):
    """One of them, and what a reader should know of it."""

    value: str = ""  # Empty if it does not apply, or has too little evidence.
    note: str = ""


class Certificate:
    """The scores of one model. It is for the caller to say whether that has solved the task."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._stored = stored
        self.mixers: list[str] = stored.get("mixers", [])
        self._unseen_blocks: list[int] = stored.get("unseen_blocks", [])
        self._state_is_hidden: bool = stored.get("state_is_hidden", False)
        # Sig rests on these, since the further hops of a ladder differ from seed to seed.
        self._own_hops: int | None = stored.get("own_hops")
        self.scores: list[Score] = [_with_nan(score) for score in stored.get("scores", ())]

    def __bool__(self) -> bool:
        return bool(self.scores)

    def select(self, measurement: str, **labels: Any) -> list[Score]:
        """The scores of one measurement that have these labels."""
        wanted = {"measurement": measurement, **labels}.items()
        return [score for score in self.scores if wanted <= score.items()]

    @property
    def answers(self) -> dict[str, str]:
        """By their names in `ANSWERS`."""
        return {
            name: " | ".join(dict.fromkeys(self.by_subset(name).values()))
            or getattr(self, name).value
            for name in ANSWERS
        }

    @property
    def doubts(self) -> str:
        """The answers' notes. Where subsets disagree, they are those of each subset."""
        notes = [
            getattr(part, name).note
            for name in ANSWERS
            for part in (self._subsets.values() if self.by_subset(name) else [self])
        ]
        return "; ".join(dict.fromkeys(x for note in filter(None, notes) for x in note.split("; ")))

    @property
    def subset_note(self) -> str:
        """For the others, which subset has which answer."""
        return "; ".join(
            f"{name} is " + ", ".join(f"{value} ({subset})" for subset, value in values.items())
            for name in ANSWERS
            if (values := self.by_subset(name))
        )

    @cached_property
    def algorithms(self) -> dict[str, Certificate]:
        """Each subset's own certificate, if they disagree on some answer. Otherwise nothing."""
        return self._subsets if any(map(self.by_subset, ANSWERS)) else {}

    @cached_property
    def _subsets(self) -> dict[str, Certificate]:
        scores: dict[str, list[Score]] = {}
        for score in self.scores:
            measurement, _, subset = score["measurement"].partition(": ")
            scores.setdefault(subset, []).append({**score, "measurement": measurement})
        named = sorted(filter(None, scores))
        return {
            name: Certificate({**self._stored, "scores": scores[name], "is_subset": True})
            for name in named
        }

    def by_subset(self, question: str) -> dict[str, str]:
        """Each subset's answer, where they disagree and so their mean describes no algorithm."""
        return self._disagreements[question]

    @cached_property
    def _disagreements(self) -> dict[str, dict[str, str]]:
        return {question: self._disagreement(question) for question in ANSWERS}

    def _disagreement(self, question: str) -> dict[str, str]:
        """Empty unless two subsets have other answers, and scores too far apart for luck."""
        values = {name: getattr(part, question).value for name, part in self._subsets.items()}
        values = {name: value for name, value in values.items() if value}
        differ = (
            _are_far_apart(*(self._subsets[name]._deciding(question) for name in (first, second)))
            for first, second in itertools.combinations(values, 2)
            if values[first] != values[second]
        )
        return values if any(differ) else {}

    def _deciding(self, question: str) -> dict[Any, Score]:
        """The scores behind an answer, each under a name that it has in any subset."""
        scores = list(filter(_has_evidence, self.select(question)))
        if question == "program":
            return {tuple(score[label] for label in _LABELS): score for score in scores}
        best = {score["hypothesis"]: self.best(question, score["hypothesis"]) for score in scores}
        found = {name: score for name, score in best.items() if score and name != "control"}
        return found | (self._deciding("program") if question == "hop_in" else {})

    def is_decided(self, question: str) -> bool:
        """Whether more pairs would be unlikely to change its `binding` or its `store`."""
        threshold = BINDING_FROM if question == "binding" else STORE_FROM
        scores = self.select(question)
        if question == "binding":
            scores = list(filter(None, (self.best(question, x) for x in ("residual", "in_mixer"))))
        is_clear = all(map(_has_evidence, scores)) and not _doubt(question, scores, threshold)
        return bool(getattr(self, question).value) and is_clear

    @cached_property
    def binding(self) -> Answer:
        """`residual`, `in_mixer`, `none` or `unseen`."""
        residual, inside = (self.best("binding", name) for name in ("residual", "in_mixer"))
        if residual is None or inside is None:
            return Answer(note=_too_few("binding") if self.select("binding") else "")
        in_residual = residual["score"] >= BINDING_FROM
        if in_residual and self._may_be_a_hop:
            return Answer(
                note="binding may be a hop in the document; run its command again to tell"
            )
        doubt = _doubt("binding", [residual] if in_residual else [residual, inside], BINDING_FROM)
        if in_residual or inside["score"] >= BINDING_FROM:
            notes = doubt, self._where_else_it_binds
            return Answer("residual" if in_residual else "in_mixer", "; ".join(filter(None, notes)))
        if self._unseen_blocks:
            names = dict.fromkeys(self.mixers[block] for block in self._unseen_blocks)
            remedy = "put a Site on the keys and values that it stores, after any mixing of tokens"
            return Answer("unseen", f"a key could move unseen in {' or '.join(names)}: {remedy}")
        return Answer("none", doubt)

    @property
    def _may_be_a_hop(self) -> bool:
        """Version 1 patched the other records of the path too, among the unedited tokens."""
        takes_hops = any(score["hops"] for score in self.select("binding", tokens="unedited"))
        return takes_hops and self._stored.get("version") == 1

    @property
    def _where_else_it_binds(self) -> str:
        if self.binding_tokens == "unedited":
            return "a key joins its record only at a token after that record"
        control = _highest(self.select("binding", hypothesis="control"))
        if control and control["score"] >= CONTROL_NOTED_FROM:
            return f"other records restore {control['score']:.2f} of the answer too"
        return ""

    @property
    def binding_tokens(self) -> str:
        """`anchors`, or `unedited` if the key was not found there and all those were tried."""
        return "unedited" if self.select("binding", tokens="unedited") else "anchors"

    @property
    def binding_block(self) -> int | None:
        """The first block in which the key joins its record. -1 is the embedding's local mixing.

        None if it does not, or only all blocks together show it.
        """
        blocks = [
            score["block"] - (score["hypothesis"] == "residual")  # An input is the last's output.
            for score in self.select("binding", tokens=self.binding_tokens)
            if score["block"] != ALL_BLOCKS and score["score"] >= BINDING_FROM
        ]
        return min(blocks, default=None)

    @cached_property
    def store(self) -> Answer:
        """`cache`, `state` or `both`: each that has a large enough share under some edit."""
        if self._state_is_hidden:
            return Answer(note="store cannot be measured until the mixer has a carry of its state")
        cache, state = (self.best("store", name) for name in ("cache", "state"))
        if cache is None or state is None:
            return Answer(note=_too_few("store") if self.select("store") else "")
        used = [best["hypothesis"] for best in (cache, state) if best["score"] >= STORE_FROM]
        notes = [_doubt("store", [cache, state], STORE_FROM)]
        if len(used) == 1 and not all(map(_has_evidence, self.select("store"))):
            notes.append("store leaves out the edits that seldom changed its answer")
        return Answer("both" if len(used) == 2 else used[0], "; ".join(filter(None, notes)))

    @cached_property
    def program(self) -> Answer:
        """The stages at the most hops, with repeats merged."""
        if not self.hop_counts:
            return Answer()
        hops = self.hop_counts[-1]
        if not any(map(_has_evidence, self.select("program", hops=hops))):
            return Answer(note=_too_few("program"))
        stages = self.stages(hops)
        notes = [_doubt("program", self._leaders(hops), PROGRAM_FROM)]
        if unfitted := [str(block) for block, stage in enumerate(stages) if stage == NO_FIT]:
            notes.append(f"what the query holds before block {', '.join(unfitted)} is unclear")
        return Answer(merged(stages), "; ".join(filter(None, notes)))

    @cached_property
    def hop_in(self) -> Answer:
        """`document` if some hop is taken there, and `query` if the query holds every key in turn.

        A block looks up only once for the query. So if the program gains two steps in one block,
        the document has taken the other, perhaps inside a recurrent state where no token shows it.
        A user's mixer might look up twice, unless it does so for only one order of the records.
        """
        best = self.best("hop_in", "document")
        doubt = _doubt("hop_in", filter(None, [best]), HOP_FROM)
        hops = self.hop_counts[-1] if self.hop_counts else 0
        steps = [_step(stage, hops) for stage in self.stages(hops)] if hops else []
        skips = any(later - earlier > 1 for earlier, later in itertools.pairwise(steps))
        if best and best["score"] >= HOP_FROM:
            return Answer("document", "" if skips else doubt)
        if skips and self._unseen_blocks and not self._stored.get("is_subset"):
            return Answer(note="either the document takes a hop, or a block looks up twice")
        if skips:
            return Answer("document")
        return Answer("query", doubt) if hops and set(range(hops + 2)) <= set(steps) else Answer()

    @property
    def hop_counts(self) -> list[int]:
        """Those at which the program was measured."""
        return sorted({score["hops"] for score in self.select("program")})

    def stages(self, hops: int) -> list[str]:
        """The one hypothesis that fits each block's input, and then the last block's output."""
        stages = []
        for block in range(len(self.mixers) + 1):
            fitting = [
                score["hypothesis"]
                for score in self.select("program", hops=hops, block=block)
                if _has_evidence(score) and score["score"] >= PROGRAM_FROM
                if score["low"] > score["chance"]
            ]
            stages.append(fitting[0] if len(fitting) == 1 else NO_FIT)
        return stages

    def best(self, measurement: str, hypothesis: str) -> Score | None:
        """The highest of a hypothesis's scores that have enough pairs."""
        tokens = self.binding_tokens if measurement == "binding" else None
        return _highest(self.select(measurement, hypothesis=hypothesis, tokens=tokens))

    @cached_property
    def component_scores(self) -> dict[str, Score | None]:
        """The score behind each of its components of Sig. None if that is undefined."""
        components = {}
        for measurement, names in (
            ("binding", ("residual", "in_mixer")),
            ("store", ("cache", "state")),
        ):
            for name in names if self.select(measurement) else ():
                components[f"{measurement}_{name}"] = self.best(measurement, name)
        for hops in [self._own_hops] if self._own_hops else self.hop_counts[-1:]:
            at_most_hops = self.select("program", hops=hops)
            places = [
                score for score in at_most_hops if re.fullmatch(r"place\d+", score["hypothesis"])
            ]
            last_key = self.select("program", hops=hops, hypothesis=f"key{hops}")
            components["program_fit"] = min(self._leaders(hops), key=_value, default=None)
            components["program_key"] = _highest(last_key)
            components["program_place"] = _highest(places)
        return components

    @property
    def components(self) -> dict[str, float]:
        """Its part of Sig. An undefined component is NaN."""
        scores = self.component_scores.items()
        return {name: score["score"] if score else math.nan for name, score in scores}

    def _leaders(self, hops: int) -> list[Score]:
        """The best hypothesis at each block."""
        blocks = range(len(self.mixers) + 1)
        leaders = [_highest(self.select("program", hops=hops, block=block)) for block in blocks]
        return [leader for leader in leaders if leader]


def in_subset(measurement: str, subset: str) -> str:
    """What a measurement is called on a subset of the pairs, such as `store: referent first`."""
    return f"{measurement}: {subset}" if subset else measurement


def merged(stages: Iterable[str]) -> str:
    """The stages as text, without repeats."""
    return " ".join(stage for stage, _ in itertools.groupby(stages))


def _step(stage: str, hops: int) -> float:
    """How many lookups lead to a stage, or NaN if that is unknown."""
    if reached := re.fullmatch(r"(key|place)(\d+)", stage):
        return int(reached[2])
    return hops + 1 if stage == "answer" else math.nan


def _are_far_apart(first: Mapping[Any, Score], second: Mapping[Any, Score]) -> bool:
    both = (
        sorted([first[name], second[name]], key=_value) for name in first.keys() & second.keys()
    )
    return any(
        higher["score"] - lower["score"] >= SUBSETS_DIFFER_FROM and higher["low"] > lower["high"]
        for lower, higher in both
    )


def _has_evidence(score: Score) -> bool:
    return score["count"] >= PairCount(score["count"], score["drawn"]).needed


def _highest(scores: Iterable[Score]) -> Score | None:
    return max(filter(_has_evidence, scores), key=_value, default=None)


def _value(score: Score) -> float:
    return score["score"]


def _doubt(name: str, scores: Iterable[Score], threshold: float) -> str:
    """A note if other pairs could well have given another answer."""
    if not any(score["low"] < threshold <= score["high"] for score in scores):
        return ""
    return f"{name} is too close to call, unless signature.pairs=1024 decides it"


def _too_few(name: str) -> str:
    return f"{name} was not measured, since too few of the edits changed its answer"


def _with_nan(score: Score) -> Score:
    """JSON has null for NaN."""
    figures = ("score", "low", "high", "chance")
    return {**score, **{name: math.nan for name in figures if score[name] is None}}
