"""The text that ends a run: a short table, and each model in a few sentences."""

from __future__ import annotations

from collections.abc import Sequence

from etils import epath

from atrpp_jax.analysis import findings, tables
from atrpp_jax.analysis.base_task import has_easy_base
from atrpp_jax.analysis.contests import best_of_each_model
from atrpp_jax.analysis.labels import task_label
from atrpp_jax.analysis.next_steps import next_step
from atrpp_jax.analysis.stored_task import has_measured_floor
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.analysis.tables import figure

Trials = Sequence[StoredTrial]

_MOST_ROWS = 40
_MOST_MODELS = 8


def summary_text(trials: Trials, written_to: epath.Path | None = None) -> str:
    """Given the folder of their report, it also says what to run next."""
    shown = trials[:_MOST_ROWS]
    has_tasks = len({stored.task_name for stored in trials}) > 1
    lines = _table(shown, has_tasks)
    if len(trials) > len(shown):
        lines.append(f"... and {len(trials) - len(shown)} more, in results.csv")
    lines += _notes(shown)
    models = best_of_each_model(trials)
    for seeds, *others in models[:_MOST_MODELS]:
        sentences = [_one_line(line) for line in (*findings.how(seeds), *findings.failures(seeds))]
        if written_to and (step := next_step(seeds, trials, written_to)):
            sentences += [f"Next: {step.text}", *([f"  {step.command}"] if step.command else [])]
        heading = seeds[0].variant + f", on {task_label(seeds[0])}" * has_tasks
        heading += f" (the first of {1 + len(others)} settings on validation)" * bool(others)
        if sentences:
            lines += ["", _one_line(heading), *(f"  {sentence}" for sentence in sentences)]
    if len(models) > _MOST_MODELS:
        lines += ["", f"... and {len(models) - _MOST_MODELS} more models, in results.csv"]
    return "\n".join(lines)


def _table(trials: Trials, has_tasks: bool) -> list[str]:
    questions = tables.answered(trials)
    has_ladder = any(stored.ladder_unit for stored in trials)
    accuracy = "base-task accuracy" if trials and all(map(has_easy_base, trials)) else "accuracy"
    heading = ["task", "model", "seed", accuracy, "floor", "outcome", *questions]
    rows = [heading + ["frontier"] * has_ladder]
    for stored in sorted(trials, key=lambda stored: stored.task_name):
        names = map(_one_line, (stored.task_name, stored.variant))
        figures = map(figure, (stored.score("test"), stored.floors["test"]))
        answers = [stored.all_answers[name] or "-" for name in questions]
        answers += [tables.frontier_text(stored)] * has_ladder
        rows.append([*names, str(stored.trial.seed), *figures, tables.outcome(stored), *answers])
    rows = rows if has_tasks else [row[1:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _notes(trials: Trials) -> list[str]:
    notes = tables.evaluation_notes(trials)
    if any(map(has_measured_floor, trials)):
        notes.append("The floor is measured on sampled examples, and not derived.")
    if any(map(has_easy_base, trials)):
        notes.append(
            "A ladder's result is its frontier, the hardest rung that it solves. Its accuracy is "
            "on its easy base task."
        )
    if seen := max(map(tables.seen_share, trials), default=0):
        notes.append(
            f"Up to {seen:.1%} of the test examples were trained on; solved leaves them out."
        )
    guesses = [stored.shortcut for stored in trials if stored.shortcut and not stored.solved]
    scores = (f"Guessing {guess['name']} scores {figure(guess['accuracy'])}." for guess in guesses)
    return [*notes, *dict.fromkeys(scores)]


def _one_line(text: str) -> str:
    return " ".join(text.split())
