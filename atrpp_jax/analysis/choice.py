"""Chooses each architecture's settings on `validation`, and reports them on another split."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from atrpp_jax import dotted
from atrpp_jax.analysis import over_seeds
from atrpp_jax.analysis.base_task import has_easy_base
from atrpp_jax.analysis.choice_text import Chosen, text_table
from atrpp_jax.analysis.contests import contests, settings_of
from atrpp_jax.analysis.labels import task_label
from atrpp_jax.analysis.naming import grouped
from atrpp_jax.analysis.ranking import CHOOSING_SPLIT, is_scored, ranked_variants
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_task import check_split, has_measured_floor
from atrpp_jax.analysis.stored_trial import STATE_SIZE, Seeds
from atrpp_jax.analysis.typesetting import TextTable
from atrpp_jax.errors import InputError, bad_value, choose_from

_MOST_DIGITS = 12


def best(results: Results, by: str | Sequence[str] = (), split: str = "test") -> Choice:
    """For each task and architecture, the variant that does best on `validation`.

    An architecture is a label, or a model's name where there is no label. Of its variants v, the
    chosen one maximises (1 / S_v) sum_s a(v, s), where a(v, s) is the validation accuracy of seed
    s, or 0 if that seed failed or is unfinished. Ties go to the smaller share of such seeds, then
    the lower validation log-loss, then the variant's name. No other split plays a part.
    On a ladder, how high it climbs on validation comes before all of these, and then the lower
    learning rate.

    Variants that differ in `eval.*`, `model.source` or `task.source` never compete. They get
    separate rows, and a column shows the field.

    Args:
        results: What `load` or `run` returns.
        by: Config fields, such as "model.layers", or "state_size", whose values are to stay
            separate rows. Trials that lack such a field share a row.
        split: The split to report.

    Returns:
        A `Choice`, with `table`, `results`, `to_latex()` and `to_markdown()`.

    >>> from atrpp_jax import load
    >>> from experiments import EXAMPLE_RESULTS
    >>> best(load(EXAMPLE_RESULTS)).table["architecture"].tolist()
    ['mamba2 (tuned)', 'transformer']
    """
    if not isinstance(results, Results):
        raise bad_value("results", type(results).__name__, "give what atrpp_jax.load returns")
    if not len(results):
        raise InputError("there is no trial to choose from; load a workdir that has some")
    check_split(results, split)
    by_fields = _checked_fields(results, by)

    rows, chosen_trials = [], []
    tasks = grouped(results, lambda stored: stored.task_name)
    for task in sorted(tasks):
        for separating, rivals in contests(tasks[task], by_fields):
            ranking = ranked_variants(rivals)
            rows.append(_chosen(ranking, separating, split))
            chosen_trials += [stored.name for stored in ranking[0]]
    return Choice(results.select(trial=chosen_trials), split, rows)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Choice:
    """What `stats.best` chose. It prints as a table, and shows as one in a notebook.

    Attributes:
        results: Every seed of the chosen variants, failed ones too, for plots and statistics.
        split: The split that is reported.
    """

    results: Results
    split: str
    _rows: Sequence[Chosen]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each task and architecture, and a column for each field that separates rows.

        `settings` are the chosen values of the fields that differ among the `tried` variants.
        `validation` is the mean validation accuracy. From `seeds` to `solved`, the other columns
        are those of `stats.summary` on `split`. A ladder also has `frontiers` and `rungs_passed`.
        """
        names = pd.DataFrame(
            {"task": row.task, "architecture": row.architecture} for row in self._rows
        )
        for field in dict.fromkeys(field for row in self._rows for field in row.separating):
            # As objects, whole numbers stay whole beside a row that lacks the field.
            values = [row.separating.get(field) for row in self._rows]
            names[field] = pd.Series(values, dtype=object)
        figures = pd.DataFrame(row.columns(self.split) for row in self._rows)
        return names.join(figures.astype({"solved": "Int64", STATE_SIZE: "Int64"}))

    def to_latex(self, digits: int = 3) -> str:
        """A captioned `table` with `digits` decimals. It needs `booktabs` and `graphicx`."""
        return self._text(digits).latex()

    def to_markdown(self, digits: int = 3) -> str:
        """A pipe table with `digits` decimals, and its caption."""
        return self._text(digits).markdown()

    def __repr__(self) -> str:
        return self._text().plain()

    def _repr_html_(self) -> str:
        return self._text().html()

    def _text(self, digits: int = 3) -> TextTable:
        if type(digits) is not int or not 1 <= digits <= _MOST_DIGITS:
            raise bad_value("digits", digits, f"give a whole number from 1 to {_MOST_DIGITS}")
        return text_table(self._rows, self.split, digits)


def table_for_report(results: Results) -> TextTable | None:
    """The table of `best` in words, or None if no architecture has variants to choose among."""
    choice = best(results)
    has_rivals = any(row.tried > 1 for row in choice._rows)
    return choice._text() if has_rivals else None


def _checked_fields(results: Results, by: Any) -> list[str]:
    fields = [by] if isinstance(by, str) else by
    if not isinstance(fields, list | tuple) or not all(isinstance(name, str) for name in fields):
        raise bad_value("by", by, "give a config field such as 'model.layers', or a list of them")
    known = {STATE_SIZE, *(field for stored in results for field in stored.fields)}
    for field in fields:
        if field not in known:
            varied = dotted.varied([stored.coordinates for stored in results])
            remedy = choose_from(field, varied) if varied else "no field varies, so leave `by` out"
            raise bad_value("by", field, f"no trial has this field; {remedy}")
    return list(fields)


def _without_state(settings: dict[str, Any]) -> dict[str, Any]:
    """The state has a column of its own in every table."""
    return {field: value for field, value in settings.items() if field != STATE_SIZE}


def _chosen(ranking: Sequence[Seeds], separating: dict[str, Any], split: str) -> Chosen:
    """The row of the first variant of a ranking."""
    winner = ranking[0]
    first, settings = winner[0], settings_of(winner)
    tuned = dotted.varied([settings_of(seeds) for seeds in ranking])
    if not any(map(is_scored, winner)):
        tuned = []  # No variant has a score, so the first is no better than the others.
    summary = over_seeds.split_summary(winner, split)
    return Chosen(
        task=first.task_name,
        task_label=task_label(first),
        architecture=first.trial.name,
        separating=_without_state(separating),
        settings=_without_state({field: settings[field] for field in tuned if field in settings}),
        variant=first.variant,
        tried=len(ranking),
        validation=over_seeds.split_summary(winner, CHOOSING_SPLIT)["mean"],
        summary=summary,
        has_split=not math.isnan(summary["floor"]),
        has_measured_floor=has_measured_floor(first),
        parameters=first.record["model"]["parameters"],
        state_size=first.state_on(split).size,
        doubts=_doubts(ranking),
        frontiers=_frontiers(winner),
        rungs=over_seeds.rungs_summary(winner),
        is_circuit=first.trial.is_circuit,
        has_easy_base=has_easy_base(first),
    )


def _frontiers(seeds: Seeds) -> str:
    """Such as "16, -, 32 records", where the second seed failed or is unfinished."""
    if not (unit := seeds[0].ladder_unit):
        return ""
    levels = ("-" if stored.frontier is None else str(stored.frontier) for stored in seeds)
    return f"{', '.join(levels)} {unit}"


def _doubts(ranking: Sequence[Seeds]) -> list[str]:
    """What weakens the choice of a ranking's first variant, or its figures."""
    winner, *losers = ranking
    doubts = []
    finished = sum(map(is_scored, winner))
    ended = sum(stored.status != "running" for stored in winner)
    if not finished:
        doubts.append("no seed has finished, so nothing was chosen")
    elif ended < len(winner):
        doubts.append(f"the means cover only {ended} of {len(winner)} seeds")

    if winner[0].continues:
        doubts.append("its training went on from the end of a shorter run")

    statuses = collections.Counter(stored.status for seeds in losers for stored in seeds)
    if statuses["failed"]:
        doubts.append(f"of the other variants' seeds, {statuses['failed']} failed")
    if statuses["running"]:
        doubts.append(f"of the other variants' seeds, {statuses['running']} did not finish")
    if losers and any(stored.status == "running" for seeds in ranking for stored in seeds):
        doubts.append("the choice may change")

    # A seed that never started, or was skipped as damaged, leaves no trial to count.
    most_seeds = max(map(len, ranking))
    if len(winner) < most_seeds:
        doubts.append(f"another variant has {most_seeds} seeds, and this has {len(winner)}")
    return doubts
