"""From a certificate's scores to its answers."""

import numpy as np

from atrpp_jax.analysis.certificate_text import sentence
from atrpp_jax.interventions.certificate.reading import Certificate
from atrpp_jax.interventions.certificate.scores import COLUMNS, agreement_score


def made_up(measurement, *rows):
    """Each row is a hypothesis, a block, a score and optionally the pairs that were kept."""
    scores = [
        {
            **dict.fromkeys(COLUMNS),
            "measurement": measurement,
            "hypothesis": name,
            "block": block,
            "hops": 1,
            "score": score,
            "low": score - 0.05,
            "high": score + 0.05,
            "chance": 0.25,
            "count": (*kept, 128)[0],
            "drawn": 128,
            "tokens": "anchors" if measurement == "binding" else None,
        }
        for name, block, score, *kept in rows
    ]
    return Certificate({"mixers": ["a", "b"], "unseen_blocks": [], "scores": scores})


def test_an_answer_needs_evidence_and_says_when_it_is_close():
    assert made_up("binding", ("residual", 1, 0.9, 60), ("in_mixer", 1, 0.9, 60)).binding == (
        "",
        "binding was not measured, since too few of the edits changed its answer",
    )
    close = made_up("binding", ("residual", 1, 0.48), ("in_mixer", -1, 0.9))
    assert close.binding.value == "in_mixer" and "binding is too close to call" in close.doubts
    assert "over several blocks" in sentence(close)
    spread = made_up("binding", ("residual", 1, 0.9), ("in_mixer", 1, 0.9), ("control", -1, 0.4))
    assert spread.binding == ("residual", "other records restore 0.40 of the answer too")
    assert made_up("store", ("cache", None, 0.6), ("state", None, 0.4)).store == ("both", "")
    rows = [("key0", 0, 1.0), ("key0", 1, 0.9), ("key1", 1, 0.9), ("answer", 2, 1.0)]
    two_fit = made_up("program", *rows)
    assert two_fit.program.value == "key0 ? answer"
    assert sentence(two_fit) == "It looks up the answer by block 1."


def test_the_interval_of_an_agreement_is_clopper_and_pearsons():
    score = agreement_score(np.arange(20) < 5)
    assert (round(score["low"], 4), round(score["high"], 4)) == (0.0866, 0.4910)


def test_a_hop_is_in_the_document_if_one_block_gains_two_steps():
    def hop_in(*stages):
        rows = [(stage, block, 0.9) for block, stage in enumerate(stages)]
        return made_up("program", *rows).hop_in.value

    assert hop_in("key0", "key1", "answer") == "query"
    assert hop_in("key0", "answer", "answer") == "document"
    assert hop_in("key0", "something else", "answer") == ""


def test_a_stored_binding_that_may_have_been_a_hop_is_not_given():
    scores = made_up("binding", ("residual", 1, 0.56), ("in_mixer", 1, 0.9)).scores
    stored = {"scores": [{**score, "tokens": "unedited"} for score in scores]}
    assert Certificate({**stored, "version": 2}).binding.value == "residual"
    value, note = Certificate({**stored, "version": 1}).binding
    assert not value and "run its command again" in note
