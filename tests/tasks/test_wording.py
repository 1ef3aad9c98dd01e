import re

import pytest

from atrpp_jax import InputError
from atrpp_jax.tasks.wording import FORMS, Wording
from tests import builders


def read_flipflop(text):
    return re.findall(r"turns the light (on|off)", text)[-1]


def read_recall(text):
    document, question = text.split("\n")
    return dict(re.findall(r"Box (\d+) holds item (\d+)", document))[question.split()[1]]


def read_tree(text):
    document, question = text.split("\n")
    records = re.findall(
        r"Node (\d+) has (?:no parent|the parent (\d+)) and its type is (\d+)", document
    )
    parent, kind = ({record[0]: record[field] for record in records} for field in (1, 2))
    node = re.search(r"node (\d+) is$", question)[1]
    for _ in range(question.count("the parent of")):
        node = parent.get(node)
    return kind.get(node, "none")


@pytest.mark.parametrize(
    ("fields", "read"),
    [
        ({"name": "flipflop", "length": 32}, read_flipflop),
        ({"name": "recall"}, read_recall),
        ({"hops": (1, 2), "max_nodes": 10}, read_tree),
        ({"name": "pointer_chasing", "record_form": "fused", "query_form": "token"}, read_tree),
    ],
)
def test_a_reader_of_the_words_alone_gives_every_answer(fields, read):
    task = builders.task(**fields)
    wording, rows = Wording(task, "words"), task.examples("test", 0, 64)
    for tokens, positions, targets in zip(rows.tokens, rows.positions, rows.targets, strict=True):
        prompt = "".join(wording.pieces(tokens[: positions[-1] + 1]))
        assert f" {read(prompt)}" == wording.answers[targets[-1]]
    for shot in wording.shots(3, seed=0).split("\n\n")[:-1]:
        prompt, answer = shot.rsplit(" ", 1)
        assert read(prompt) == answer


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fields", [{"name": "recall", "num_values": 120}, {}])
def test_no_answer_is_the_start_of_another(fields, form):
    answers = Wording(builders.task(**fields), form).answers
    assert all(sum(other.startswith(answer) for other in answers) == 1 for answer in answers)


def test_a_task_without_a_text_is_refused():
    with pytest.raises(InputError, match="atrpp data score"):
        Wording(builders.task("automata"), "symbols")
