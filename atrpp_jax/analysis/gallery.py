"""Chooses the figures that a report shows, and draws them."""

from __future__ import annotations

import collections
import copy
import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.analysis import diagnosis_text, pages, plots, stored_task
from atrpp_jax.analysis.base_task import has_easy_base
from atrpp_jax.analysis.labels import task_label
from atrpp_jax.analysis.naming import by_variant, grouped, in_turn
from atrpp_jax.analysis.plots.frontiers import RATE
from atrpp_jax.analysis.plots.machines import has_machine
from atrpp_jax.analysis.plots.states import why_left_out
from atrpp_jax.analysis.plots.style import Figure
from atrpp_jax.analysis.ranking import CHOOSING_SPLIT, ranked_variants
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import STATE_SIZE, StoredTrial
from atrpp_jax.errors import InputError
from atrpp_jax.storage.workdir import Row

Shown = list[dict[str, Any]]  # For each figure, what the template needs to show it.

_MOST_HEATMAP_PANELS = 12
_MOST_HEATMAPS = 16
_MOST_CERTIFICATES = 8
_MOST_DIAGNOSES = 6
_MOST_MACHINES = 3
_MOST_SWEPT_FIELDS = 8
_MOST_CLUSTERED = 40
_FEWEST_TO_SCATTER = 3  # Fewer points say no more than the table does.

_POINTS = "One point for each seed."
_LINES = "One point for each seed. Any lines join their means."
_BREAKDOWNS = (
    ("Accuracy by hop count", f"On test. {_LINES}", plots.accuracy_by_hops),
    ("Accuracy under shift", _LINES, plots.accuracy_under_shift),
    ("Accuracy by length", _LINES, plots.length_extrapolation),
)


class _Condition(NamedTuple):
    """What one heatmap is of."""

    corruption: str
    hops: int
    site: str


@dataclasses.dataclass
class Gallery:
    """Draws a report's figures. With a `format` it also saves each in `folder`, under its title."""

    folder: epath.Path
    format: str | None = None
    _names: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def splits(self, results: Results, suffix: str = "") -> Shown:
        """For trials of one kind of task. `suffix` ends each title."""
        if not any(stored.evaluation for stored in results):
            return []
        text = f"{_POINTS} The floor is what guessing scores."
        return self._figure(
            f"Accuracy on each split{suffix}", text, plots.accuracy_by_split, results
        )

    def breakdowns(self, results: Results, suffix: str = "") -> Shown:
        """The other figures of accuracy that suit them, and their learning curves."""
        shown = []
        for title, text, plot in _BREAKDOWNS:
            shown += self._figure(title + suffix, text, plot, results)
        if len(results) >= _FEWEST_TO_SCATTER:
            text = f"{_POINTS} Bars are 95% intervals over answers."
            shown += self._figure(f"Rare errors{suffix}", text, plots.flipflop_errors, results)
        if any(len(stored.metrics) > 1 for stored in results):
            text = "Validation examples have no hints. Any hint rate is that of training."
            shown += self._figure(f"Learning curves{suffix}", text, plots.learning_curves, results)
        return shown

    def sweeps(self, results: Results, suffix: str = "") -> Shown:
        """Accuracy against each field that varies. `suffix` ends each title.

        Readers choose settings by these figures, so they show `validation` and never `test`. On a
        task with two tails, where alone the models may differ, each tail has a figure too.
        """
        # A ladder's sweeps are drawn by their frontiers. Its base task tells no settings apart.
        results = Results([stored for stored in results if not has_easy_base(stored)])
        if not any(stored.evaluation for stored in results):
            return []
        swept = _swept_fields(results)
        limit = _limit_note(_MOST_SWEPT_FIELDS, len(swept), "swept fields have a figure")
        texts = {CHOOSING_SPLIT: _LINES + limit}
        for stored in results:
            for tail in stored_task.tails(stored):
                texts[tail] = f"{_LINES} This split is held out: choose on {CHOOSING_SPLIT}."

        shown = self._states(results, suffix) if _varies_the_state(results) else []
        # Nobody chooses the length or the load that `atrpp evaluate` set, so those show `test`.
        evaluated = {f"task.{name}" for stored in results for name in stored.evaluated_fields}
        on_test = {"test" if x == CHOOSING_SPLIT else x: _LINES + limit for x in texts}
        for field in swept[:_MOST_SWEPT_FIELDS]:
            for split, text in (on_test if field in evaluated else texts).items():
                title = f"Accuracy against {field}, on {split}{suffix}"
                shown += self._figure(title, text, plots.accuracy_against, results, field, split)
        if "model.layers" in swept and any(stored.trial.is_circuit for stored in results):
            text = "The best seed counts. A circuit shows that its depth is enough, not the least."
            shown += self._figure(f"Least depth{suffix}", text, plots.least_depth, results)
        if len(swept) == 2:
            title = f"Accuracy against {swept[0]} and {swept[1]}, on {CHOOSING_SPLIT}{suffix}"
            text = "Each cell is a mean over seeds."
            shown += self._figure(title, text, plots.accuracy_grid, results, *swept, CHOOSING_SPLIT)
        return shown

    def _states(self, results: Results, suffix: str) -> Shown:
        """This one shows `test`, since validation has already chosen all but the state."""
        title, left_out = f"Accuracy against state{suffix}", why_left_out(list(results))
        if not any(stored.state_size for stored in results):
            return [{"title": title, "text": left_out, "picture": None}]
        text = (
            f"On test. {_LINES} At each state, a model has the settings that did best on "
            f"{CHOOSING_SPLIT}. The state is what all its blocks keep of one row, so attention's "
            f"grows with the row. {left_out}"
        )
        return self._figure(title, text, plots.accuracy_against, results, STATE_SIZE)

    def ladders(self, results: Results) -> Shown:
        """Accuracy by rung and the climb, for each unit that a ladder is measured in."""
        text = (
            f"{_LINES} On the right, each line is one seed, and ends with its budget or at the "
            "top. rungs.csv has the figures."
        )
        shown = []
        climbers = [stored for stored in results if stored.ladder_unit]
        for unit, trials in grouped(climbers, lambda stored: stored.ladder_unit).items():
            shown += self._figure(f"The ladder of {unit}", text, plots.ladder, Results(trials))
            shown += self._frontiers(Results(trials), unit)
        return shown

    def _frontiers(self, results: Results, unit: str) -> Shown:
        """Against each swept field, and on a ladder of records against the state's size too."""
        fields = [field for field in _swept_fields(results) if field != RATE][:_MOST_SWEPT_FIELDS]
        if unit == "records" and (fields or len({stored.trial.name for stored in results}) > 1):
            fields.append(STATE_SIZE)
        text = (
            "A dot's area is its share of the seeds, and a bar is the 95% interval of their mean "
            f"rung. Each setting has the learning rate that did best on {CHOOSING_SPLIT}."
        )
        shown = []
        for field in fields:
            title = f"The frontier in {unit} against {field}"
            shown += self._figure(title, text, plots.frontier_against, results, field)
        return shown

    def diagnoses(self, results: Results) -> Shown:
        """The repairs that were tried, once for the seeds that fail alike."""
        failed = [x for x in results if any(failure.repairs for failure in x.diagnosis.failures)]
        drawn, note = _one_of_each(failed, _ways_of_failing, _MOST_DIAGNOSES)
        text = (
            "Each bar is a repair: an edit at test time that undoes one possible fault. Right "
            "answers that it breaks count against it, and lucky guesses do not count. Its control "
            "is the same edit aimed at a wrong record, or for dilution softer attention. Values "
            "under -25% are drawn there. diagnoses.csv has every seed."
        )
        return self._figure("Repairs", text + note, plots.diagnosis, drawn)

    def certificates(self, results: Results) -> Shown:
        """The certificates and machines of the solved seeds, once for those that agree."""
        certified = [stored for stored in results if stored.solved and stored.certificate]
        drawn, note = _one_of_each(certified, _algorithm, _MOST_CERTIFICATES)
        text = (
            "An edit to the input changes the answer, and one activation is then copied back from "
            "the unedited run. A score of 1 means that this brings the answer back, and 0 that it "
            "changes nothing."
        )
        if any(stored.certificate.hop_counts for stored in drawn):
            text += (
                " Each column of the program is the query's residual stream before a block, or "
                "after the last, and a frame marks what it holds there. In results.csv, key0 is "
                "the queried key and key1 its parent's."
            )
        if any(stored.stands_for for stored in drawn):
            text += " Seeds that agree have the same answers, though perhaps in other blocks."
        text += f" certificates.csv has every seed, with intervals.{note}"
        shown = self._figure("Certificates", text, plots.certificate, drawn)

        drawn, note = _one_of_each(list(filter(has_machine, results)), _machine, _MOST_MACHINES)
        text = (
            "On the right, each node is a cluster of the model's recurrent states, with the number "
            "of the task's state that it stands for. A dashed arrow leads to a wrong state."
        )
        return shown + self._figure("The machine it learned", text + note, plots.machine, drawn)

    def mechanism(self, results: Results, named: bool) -> dict[str, Any]:
        """The heatmaps and Sig of trials whose signatures can be compared.

        With `named`, the section gets a name that sets it apart from those of other protocols.
        """
        drawn, note = _one_of_each(list(results), _algorithm, _MOST_HEATMAP_PANELS)
        heatmaps, measured = self._heatmaps(list(drawn))
        note += _limit_note(len(heatmaps), measured, "edits, hop counts and sites are shown")
        if note:
            note += " plots.attribution draws any of the others."
        best = max(ranked_variants(results)[0], key=lambda stored: stored.score(CHOOSING_SPLIT))
        text = f"Each token is patched alone, in the best variant's best seed on {CHOOSING_SPLIT}."
        return {
            "name": f"{task_label(best)} ({', '.join(by_variant(results))})" if named else "",
            "heatmaps": heatmaps,
            "note": note,
            "example": self._figure("One example", text, plots.example, Results([best])),
            "signatures": self._signatures(results) if len(results) > 1 else [],
        }

    def _signatures(self, results: Results) -> Shown:
        text = "Undefined components are left out. signatures.csv has them all."
        shown = self._figure("Sig across seeds", text, plots.signatures, results)
        names = [stored.name for stored in in_turn(by_variant(results).values())[:_MOST_CLUSTERED]]
        text = "The similarity is exp(-|u - v|² / 2). Trials are clustered by average linkage."
        text += _limit_note(len(names), len(results), "trials are shown")
        return shown + self._figure(
            "Similarity", text, plots.similarity, results.select(trial=names)
        )

    def _heatmaps(self, trials: Sequence[StoredTrial]) -> tuple[Shown, int]:
        """The heatmaps to show, and how many conditions were measured in all."""
        rows_of: dict[_Condition, list[Row]] = collections.defaultdict(list)
        for stored in trials:
            for row in stored.signature["measurements"]:
                if "by_role" in row:
                    rows_of[_Condition(row["corruption"], row["hops"], row["site"])].append(row)

        shown = []
        for condition in _conditions_to_show(list(rows_of)):
            rows = rows_of[condition]
            figure = plots.attribution(Results(trials), *condition)
            shown.append(
                {
                    **condition._asdict(),
                    "text": trials[0].record["task"]["corruptions"].get(condition.corruption, ""),
                    **self._drawn(f"Attribution {tuple(condition)}", figure),
                    "pairs": min(row["pairs"] for row in rows),
                    "possible": min(row["possible_share"] for row in rows),
                    "dropped": max(row["dropped_share"] for row in rows),
                }
            )
        return shown, len(rows_of)

    def _figure(self, title: str, text: str, plot: Callable[..., Figure], *arguments: Any) -> Shown:
        """A list of this one figure, or an empty list if the results have nothing for it."""
        try:
            figure = plot(*arguments)
        except storage.DamageError as error:
            return [{"title": title, "text": f"This cannot be drawn: {error}.", "picture": None}]
        except InputError:
            return []
        return [{"text": text, **self._drawn(title, figure)}]

    def _drawn(self, title: str, figure: Figure) -> dict[str, Any]:
        """The figure's title, picture and file name. It also saves it, if there is a `format`."""
        picture, name = pages.picture(figure), self._file_name(title)
        if self.format:
            contents = picture._asdict().get(self.format) or pages.as_file(figure, self.format)
            storage.write_bytes(self.folder / f"{name}.{self.format}", contents)
        return {"title": title, "picture": picture, "name": name}

    def _file_name(self, title: str) -> str:
        """The title's words, with a number if an earlier figure had the same."""
        name = "-".join(re.findall(r"\w+", title.lower()))
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}-{self._names[name]}"


def _conditions_to_show(measured: Sequence[_Condition]) -> list[_Condition]:
    """Every site and corruption at the most hops, then the first corruption at the fewest."""
    if not measured:
        return []
    hop_counts = sorted({condition.hops for condition in measured})
    shown = [condition for condition in measured if condition.hops == hop_counts[-1]]
    if len(hop_counts) > 1:
        shown += [
            condition
            for condition in measured
            if condition.hops == hop_counts[0] and condition.corruption == shown[0].corruption
        ]
    return shown[:_MOST_HEATMAPS]


def _one_of_each(
    trials: Sequence[StoredTrial], kind: Callable[[StoredTrial], Hashable], most: int
) -> tuple[Results, str]:
    """The first seed of each kind in each variant, up to `most`, and a note on any left out."""
    firsts = []
    for first, *others in grouped(trials, lambda one: (one.variant, kind(one))).values():
        firsts.append(copy.copy(first))
        firsts[-1].stands_for = tuple(other.trial.seed for other in others)
    commonest_first = sorted(firsts, key=lambda stored: -len(stored.stands_for))
    chosen = in_turn(by_variant(commonest_first).values())[:most]
    covered = sum(1 + len(stored.stands_for) for stored in chosen)
    note = _limit_note(covered, len(trials), "trials are covered")
    return Results([stored for stored in firsts if stored in chosen]), note


def _algorithm(stored: StoredTrial) -> Hashable:
    """Equal for seeds whose certificates have the same answers."""
    return tuple(stored.answers.values()) if any(stored.answers.values()) else stored.name


def _ways_of_failing(stored: StoredTrial) -> Hashable:
    return tuple(map(diagnosis_text.gist, stored.diagnosis.failures))


def _machine(stored: StoredTrial) -> Hashable:
    return stored.tracks, stored.diagnosis.tracking["carries"]


def _limit_note(shown: int, total: int, things: str) -> str:
    return f" Only {shown} of {total} {things}." if shown < total else ""


def _varies_the_state(results: Results) -> bool:
    """Whether models were matched by it, or one model comes in several sizes on one task."""
    models = grouped(results, lambda stored: (stored.task_name, stored.trial.model.name))
    return any(stored.trial.match == "state" for stored in results) or any(
        len({stored.state_size or stored.trial.model.width for stored in sizes}) > 1
        for sizes in models.values()
    )


def _swept_fields(results: Results) -> list[str]:
    """The fields that vary among trials of one name. One that follows another is left out."""
    trials = [stored for stored in results if stored.status != "running"]
    varied = []
    for members in grouped(trials, lambda stored: stored.trial.name).values():
        varied += dotted.varied([stored.fields for stored in members])

    # Two fields follow one another if they divide the trials in the same way.
    field_of_division: dict[tuple[int, ...], str] = {}
    for field in dict.fromkeys(varied):
        values = [stored.fields.get(field) for stored in trials]
        number_of = {value: number for number, value in enumerate(dict.fromkeys(values))}
        division = tuple(number_of[value] for value in values)
        field_of_division.setdefault(division, field)
    return list(field_of_division.values())
