"""Forecasts solved models' accuracy on each shifted split, by the rule of the study sig_ood.

It writes each model's measurements to models.csv, and each forecast's error to forecast.csv.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import atrpp_jax
from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.progress import progress_bar, say
from experiments import invariances
from experiments.command_line import Parser, run_command

if TYPE_CHECKING:
    import pandas as pd

    from atrpp_jax.analysis.stored_trial import StoredTrial

SPLITS = ("heldout_bindings", "heldout_structures", "length")
BASELINE = ("accuracy", "log_loss", "is_attention", "is_recurrent")
MODELS_IN_A_HALF = 100
MOST_CHOSEN = 5

_RESAMPLES = 4000


def described(stored: StoredTrial, family: str) -> dict[str, float]:
    """What a forecast may know of a model. Sig's `shift_` components would give the answer away."""
    task = stored.trial.task
    grid = invariances.Grid(task.num_types, task.active_types)
    measured = invariances.measure(atrpp_jax.load_model(stored.folder), grid)
    return {
        "accuracy": stored.score("test"),
        "log_loss": stored.score("test", "log_loss"),
        "is_attention": float(family == "attention"),
        "is_recurrent": float(family == "recurrent"),
        "has_absolute_positions": float(stored.trial.model.positions in ("learned", "sinusoidal")),
        **{f"sig_{x}": value for x, value in stored.components.items() if "shift_" not in x},
        **{f"twin_{name}": value for name, value in measured.items()},
    }


def chosen_features(models: pd.DataFrame, split: str, candidates: Sequence[str]) -> list[str]:
    """Forward selection: the baseline gains the candidate that helps most, while any helps."""
    from atrpp_jax.analysis.inference import held_out_errors  # Slow to import.

    def error(added: list[str]) -> float:
        features = models[[*BASELINE, *added]].to_numpy(float)
        groups = models["architecture"].to_numpy()
        return held_out_errors(features, models[split].to_numpy(), groups).mean()

    chosen: list[str] = []
    while len(chosen) < MOST_CHOSEN:
        longer = [[*chosen, name] for name in candidates if name not in chosen]
        best = min([chosen, *longer], key=error)
        if best == chosen:
            break
        chosen = best
    return chosen


def errors_by_architecture(
    first: pd.DataFrame, second: pd.DataFrame, split: str, features: Sequence[str]
) -> np.ndarray:
    """The mean squared errors on the second half, of a fit to the first."""
    from atrpp_jax.analysis.inference import ridge_forecast

    known, unknown = (half[list(features)].to_numpy(float) for half in (first, second))
    forecast = ridge_forecast(known, first[split].to_numpy(), unknown).clip(0, 1)
    return ((second[split] - forecast) ** 2).groupby(second["architecture"]).mean().to_numpy()


def forecasts(models: pd.DataFrame, split: str) -> list[dict[str, Any]]:
    """A row for each predictor. `low` and `high` come from resampling the architectures."""
    first, second = (models[models["half"] == half] for half in (1, 2))
    sig = [name for name in models.columns if name.startswith("sig_")]
    twins = [name for name in models.columns if name.startswith("twin_")]
    added = {
        "baseline": [],
        "with the kind of positions": ["has_absolute_positions"],  # A control, and no rival.
        "with Sig": chosen_features(first, split, sig),
        "with Sig and invariances": chosen_features(first, split, sig + twins),
    }
    baseline = errors_by_architecture(first, second, split, BASELINE)
    resamples = np.random.default_rng(0).integers(len(baseline), size=(_RESAMPLES, len(baseline)))
    rows = []
    for predictor, features in added.items():
        errors = errors_by_architecture(first, second, split, [*BASELINE, *features])
        ratios = errors[resamples].mean(1) / baseline[resamples].mean(1)
        low, high = np.percentile(ratios, [2.5, 97.5])
        rows.append(
            {
                "split": split,
                "predictor": predictor,
                "rmse": errors.mean() ** 0.5,
                "ratio": errors.mean() / baseline.mean(),
                "low": low,
                "high": high,
                "features": " ".join(features),
            }
        )
    return rows


def measured_models(workdir: str) -> pd.DataFrame:
    """A row for each solved trial."""
    import pandas as pd

    from atrpp_jax.analysis.inference import FEWEST_ARCHITECTURES
    from experiments.configs.sig_ood import FIRST_HALF, SECOND_HALF

    solved = [stored for stored in atrpp_jax.load(workdir) if stored.solved and stored.components]
    architectures, labels = FIRST_HALF | SECOND_HALF, {stored.trial.label for stored in solved}
    if foreign := sorted(labels - architectures.keys()):
        raise bad_value("label", foreign[0], "give a workdir of --config=sig_ood")
    if min(len(labels & half.keys()) for half in (FIRST_HALF, SECOND_HALF)) < FEWEST_ARCHITECTURES:
        remedy = f"each half needs {FEWEST_ARCHITECTURES} solved architectures; finish its run"
        raise bad_value("workdir", workdir, remedy)

    rows = []
    with progress_bar("Measuring", len(solved), "model") as advance:
        for stored in solved:
            label = stored.trial.label
            names = {"trial": stored.name, "architecture": label, "half": 2 - (label in FIRST_HALF)}
            scores = {split: stored.score(split) for split in SPLITS}
            rows.append(names | scores | described(stored, family=architectures[label][0]))
            advance(1)
    return pd.DataFrame(rows)


def main(flags: argparse.Namespace) -> int:
    """Writes the two tables, and prints the second."""
    import pandas as pd

    from atrpp_jax.analysis.tables import to_csv

    models = measured_models(flags.workdir)
    table = pd.DataFrame([row for split in SPLITS for row in forecasts(models, split)])
    for name, written in {"models.csv": models, "forecast.csv": table}.items():
        storage.write_text(storage.absolute(flags.workdir) / name, to_csv(written))
    print(table.to_string(index=False, float_format="{:.3f}".format))
    if (fewest := models["half"].value_counts().min()) < MODELS_IN_A_HALF:
        say(f"A half has only {fewest} solved models of the rule's {MODELS_IN_A_HALF}: add seeds.")
    return 0


def parser() -> Parser:
    """The command's arguments."""
    parser = Parser(prog="python -m experiments.forecast", description=__doc__)
    parser.add_argument("workdir", metavar="DIR", help="the workdir of --config=sig_ood")
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
