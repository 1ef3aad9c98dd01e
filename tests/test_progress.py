import re

import tqdm.std

from atrpp_jax.progress import progress_bar


def lines_of(monkeypatch, capsys, total, amounts):
    """What a log file gets, if each piece of the work takes 20 seconds."""
    clock = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    with progress_bar("Patching", total, "pair") as advance:
        for amount in amounts:
            clock[0] += 20
            advance(amount, "seed 3")
    return capsys.readouterr().err.splitlines()


def test_work_of_unknown_size_shows_its_count_and_no_share(monkeypatch, capsys):
    assert lines_of(monkeypatch, capsys, None, [16, 32]) == [
        "Patching: 16 pairs [00:20, seed 3]",
        "Patching: 48 pairs [00:40, seed 3]",
    ]


def test_a_bar_never_passes_its_total(monkeypatch, capsys):
    lines = lines_of(monkeypatch, capsys, 40, [16, 32])
    assert [re.findall(r"\d+%|\d+/\d+", line) for line in lines] == [
        ["40%", "16/40"],
        ["100%", "40/40"],
    ]
