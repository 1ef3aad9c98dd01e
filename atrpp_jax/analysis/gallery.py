"""Chooses the figures that a report shows, and draws them."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.analysis import pages, plots, stored_task
from atrpp_jax.analysis.base_task import has_easy_base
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
_MOST_CERTIFICATES = 12
_MOST_DIAGNOSES = 6
_MOST_MACHINES = 3
_MOST_SWEPT_FIELDS = 8
_MOST_CLUSTERED = 40

_POINTS = "One point for each seed."
_LINES = "One point for each seed. Lines join their means."
_ACCURACY_FIGURES = (
    ("Accuracy by hop count", f"On test. {_LINES}", plots.accuracy_by_hops),
    ("Accuracy on each split", _POINTS, plots.accuracy_by_split),
    (
        "Errors on the tails",
        f"{_POINTS} Bars are 95% intervals over answers.",
        plots.flipflop_errors,
    ),
    ("Accuracy under shift", _LINES, plots.accuracy_under_shift),
    ("Length", _LINES, plots.length_extrapolation),
    ("Learning curves", "Validation examples have no training aids.", plots.learning_curves),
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

    def accuracy(self, results: Results, suffix: str = "") -> Shown:
        """The accuracy figures that suit trials of one kind of task. `suffix` ends each title."""
        shown = []
        for title, text, plot in _ACCURACY_FIGURES:
            shown += self._figure(title + suffix, text, plot, results)
        return shown

    def sweeps(self, results: Results, suffix: str = "") -> Shown:
        """Accuracy against each field that varies. `suffix` ends each title.

        Readers choose settings by these figures, so they show `validation` and never `test`. On a
        task with two tails, where alone the models may differ, each tail has a figure too.
        """
        # A ladder's sweeps are drawn by their frontiers. Its base task tells no settings apart.
        results = Results([stored for stored in results if not has_easy_base(stored)])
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
            return [{"title": title, "text": left_out, "image": None}]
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
        """For each variant's first seeds, the repairs that were tried and the machines found."""
        failed = [x for x in results if any(failure.repairs for failure in x.diagnosis.failures)]
        drawn = _first_seeds(Results(failed), _MOST_DIAGNOSES)
        text = (
            "Each bar is a repair. Right answers that it breaks count against it, and lucky "
            "guesses do not count. Its control is the same edit aimed at a wrong record, or for "
            "dilution softer attention. Values under -25% are drawn there. diagnoses.csv has all."
        )
        text += _limit_note(len(drawn), len(failed), "trials are shown")
        shown = self._figure("Why it fails", text, plots.diagnosis, Results(drawn))

        tracking = list(filter(has_machine, results))
        drawn = _first_seeds(Results(tracking), _MOST_MACHINES)
        text = (
            "On the right, each node is a cluster of the model's carries, with the number of the "
            "state that it stands for. A dashed arrow leads to a cluster of the wrong state."
        )
        text += _limit_note(len(drawn), len(tracking), "trials are shown")
        return shown + self._figure(
            "The machine that it learned", text, plots.machine, Results(drawn)
        )

    def certificates(self, results: Results) -> Shown:
        """The certificate of each variant's first seeds, solved ones before the others."""
        certified = [stored for stored in results if stored.certificate]
        solved_first = Results(sorted(certified, key=lambda stored: not stored.solved))
        drawn = _first_seeds(solved_first, _MOST_CERTIFICATES)
        text = "certificates.csv has every score with its interval."
        if any(stored.certificate.hop_counts for stored in drawn):
            text += (
                " Each column of the program is the query's residual stream before a block, or "
                "after the last. key1 is the key of the record one hop up, and place1 its "
                "position. A frame marks the one hypothesis that fits."
            )
        text += _limit_note(len(drawn), len(certified), "trials are shown")
        return self._figure("Certificates", text, plots.certificate, Results(drawn))

    def mechanism(self, results: Results, named: bool) -> dict[str, Any]:
        """The heatmaps and figures of trials whose signatures can be compared.

        With `named`, the section gets a name that sets it apart from those of other protocols.
        """
        drawn = _first_seeds(results, _MOST_HEATMAP_PANELS)
        heatmaps, measured = self._heatmaps(drawn)
        note = _limit_note(len(drawn), len(results), "trials are shown, each variant's first seeds")
        note += _limit_note(len(heatmaps), measured, "corruptions, hop counts and sites are shown")
        if note:
            note += " plots.attribution draws any of the others."
        return {
            "name": f"{drawn[0].task_name} ({', '.join(by_variant(results))})" if named else "",
            "heatmaps": heatmaps,
            "note": note,
            "figures": self._signature_figures(results),
        }

    def _signature_figures(self, results: Results) -> Shown:
        best = max(ranked_variants(results)[0], key=lambda stored: stored.score(CHOOSING_SPLIT))
        text = f"Each token is patched alone, in the best variant's best seed on {CHOOSING_SPLIT}."
        shown = self._figure("One example", text, plots.example, Results([best]))

        text = (
            "Sig sums up the heatmaps and the certificate in a vector. Undefined components are "
            "left out; signatures.csv has them all."
        )
        shown += self._figure("Sig across seeds", text, plots.signatures, results)

        names = [stored.name for stored in _first_seeds(results, _MOST_CLUSTERED)]
        text = "The similarity is exp(-|u - v|² / 2). Trials are clustered by average linkage."
        text += _limit_note(len(names), len(results), "trials are shown")
        shown += self._figure("Similarity", text, plots.similarity, results.select(trial=names))

        if shifted := stored_task.shifted_splits(best):
            length = stored_task.length_axis(best)
            split = length.split if length else shifted[-1]
            title = f"Mechanism and {split}"
            shown += self._figure(title, _POINTS, plots.generalisation, results, split)
        return shown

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
                    "image": self._image(f"Attribution {tuple(condition)}", figure),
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
            return [{"title": title, "text": f"This cannot be drawn: {error}.", "image": None}]
        except InputError:
            return []
        return [{"title": title, "text": text, "image": self._image(title, figure)}]

    def _image(self, title: str, figure: Figure) -> str:
        """The figure as an image for the page. It also saves it, if there is a `format`."""
        png = pages.as_file(figure)
        if self.format:
            contents = png if self.format == "png" else pages.as_file(figure, self.format)
            storage.write_bytes(self.folder / f"{self._file_name(title)}.{self.format}", contents)
        return pages.image(png)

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


def _first_seeds(results: Results, most: int) -> list[StoredTrial]:
    """Up to `most` trials, shared evenly among the variants."""
    chosen = in_turn(by_variant(results).values())[:most]
    return [stored for stored in results if stored in chosen]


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
