"""Entries whose scores the tests choose."""

import json

from atrpp_jax.leaderboard.entry import Entry
from atrpp_jax.leaderboard.measures import PARTS
from atrpp_jax.leaderboard.protocol import ENTRY, NAME, Protocol
from atrpp_jax.leaderboard.scoring import AxisScores


def finished(protocol, score_of):
    """Asks for runs as training does. Every part of a run gets that function's score."""
    ended = {}
    while missing := AxisScores(protocol, ended).missing():
        for run in missing:
            parts = {"tracking": [run.group], "length": PARTS["length"]}
            names = parts.get(protocol.axis, ("", *PARTS.get(protocol.axis, ())))
            ended[run] = dict.fromkeys(names, score_of(run))
    return AxisScores(protocol, ended)


def around(mean, spread=0.0, at_first=None, axis="capacity"):
    """Scores that rise with the seed, and that are `at_first` at the shorter budget."""
    shorter = Protocol(axis).budgets[0]

    def score_of(run):
        centre = at_first if at_first is not None and run.steps == shorter else mean
        return centre + spread * (run.seed % 100 - 2)

    return score_of


def entry(name, seeds=ENTRY, is_yours=False, **score_of):
    axes = {}
    for axis, function in score_of.items():
        runs = finished(Protocol(axis, seeds=seeds), function).ended
        axes[axis] = {
            "longer": 1,
            "width": 32,
            "layers": 1,
            "heads": 1,
            "state": 400,
            "parameters": 9,
            "aids": "none",
            "versions": {"devices": "1 x cpu"},
            "other_states": [],
            "runs": [
                {**run._asdict(), "status": "complete", "test_accuracy": 1.0, "scores": scores}
                for run, scores in runs.items()
            ],
        }
    stated = {"name": NAME, "size": "small", "search_seed": seeds.search, "seeds": seeds.scored}
    contents = {"name": name, "protocol": stated, "model": {"name": "gla"}, "axes": axes}
    return Entry(json.loads(json.dumps(contents)), is_yours)
