"""How much of a model's errors a repair mends, beyond luck.

An answer counts 1 if it is right, -1 if it is the decoy's, and otherwise 0. With m its mean over
all the split's answers, the share is

    (m after the repair - m before) / (1 - m before)

So right answers that the repair breaks count against it, and a guess between the needed record and
the decoy gains nothing.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from atrpp_jax.interventions.attribution import interval
from atrpp_jax.interventions.diagnosis.cases import Cases

Answers = Int[np.ndarray, " cases"]

_RESAMPLES = 1000


def share(cases: Cases, repaired: Answers, beyond: Answers | None = None) -> float:
    """With `beyond`, the part that those answers have not gained already."""
    gain, room = _gain_and_room(cases, repaired, beyond)
    return float(cases.weight @ gain / (cases.weight @ room))


def share_interval(
    cases: Cases, repaired: Answers, beyond: Answers | None = None
) -> tuple[float, float]:
    """The central 95% of a Bayesian bootstrap, within the wrong answers and within the right ones.

    Each kind gets half a case that is mended and half a case that is not. Otherwise a repair that
    broke none of a few right answers would seem sure to break none of them all.
    """
    gain, room = _gain_and_room(cases, repaired, beyond)
    random, totals = np.random.RandomState(0), np.zeros((2, _RESAMPLES))
    for is_of_kind, unseen_gains, unseen_room in (
        (cases.is_wrong, [0, 1], [1, 1]),
        (~cases.is_wrong, [-1, 0], [0, 0]),
    ):
        values = [np.r_[gain[is_of_kind], unseen_gains], np.r_[room[is_of_kind], unseen_room]]
        weights = random.dirichlet(np.r_[np.ones(is_of_kind.sum()), 0.5, 0.5], _RESAMPLES)
        totals += cases.weight[is_of_kind].sum() * (np.array(values) @ weights.T)
    (low, high), middle = interval(totals[0] / totals[1]), share(cases, repaired, beyond)
    return min(float(low), middle), max(float(high), middle)


def fall_in_errors(cases: Cases, edited: Answers) -> float:
    """The plain share by which an edit lowers the errors, which is what a control is held to."""
    return float(1 - cases.weight @ (edited != cases.right) / (cases.weight @ cases.is_wrong))


def _gain_and_room(
    cases: Cases, repaired: Answers, beyond: Answers | None
) -> tuple[np.ndarray, np.ndarray]:
    def counted(answers: Answers) -> np.ndarray:
        return 1.0 * (answers == cases.right) - (answers == cases.decoy)

    before = counted(cases.given)
    return counted(repaired) - (before if beyond is None else counted(beyond)), 1 - before
