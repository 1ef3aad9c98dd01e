"""What is checked, and what the user is told, just before any training starts."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.cone.sizes import choose_sizes
from atrpp_jax.interventions.sites import expand_sites, find_swaps
from atrpp_jax.models import auxiliary_losses
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.contract import check_contracts
from atrpp_jax.models.state import carries_its_inputs
from atrpp_jax.progress import say
from atrpp_jax.running import training_data
from atrpp_jax.running.code_versions import CodeVersions
from atrpp_jax.running.description import describe_model
from atrpp_jax.running.origins import continued_folder
from atrpp_jax.running.resolve.cautions import cautions, warn_of
from atrpp_jax.running.resolve.trials import Trial, stored_trial
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.storage import workdir
from atrpp_jax.tasks.checks import check_examples
from atrpp_jax.tasks.registry import make_task


def check_trials(trials: Sequence[Trial]) -> None:
    """Runs the user's own code on a few inputs, so that a fault in it costs no training."""
    for trial in {trial.task: trial for trial in trials if trial.task.source}.values():
        check_own_task(trial)
    for trial in {(trial.task, trial.model, trial.signature): trial for trial in trials}.values():
        check_model(trial)
    for trial in {trial.identity[0]: trial for trial in trials}.values():
        if trial.train.continue_from and trial.model.source:
            _check_earlier_code(trial)
        if trial.train.data:
            training_data.stored_data(trial, trial.assembly.task)


def say_notes(trials: Sequence[Trial]) -> dict[Trial, list[str]]:
    """Tells the user what they should know before the work starts, and returns the cautions."""
    notes = []
    patched = {trial.task for trial in trials if trial.signature.pairs}
    for config in dict.fromkeys(trial.task for trial in trials):
        task = make_task(config)
        notes += [f"warning: {warning}" for warning in task.warnings]
        notes += [
            f"note: there is no {split} split: {why}" for split, why in task.missing_splits.items()
        ]
        if config in patched and not task.corruptions:
            notes.append(
                f"note: {config.name} has no corruptions, the edits that patching needs, so there "
                "is no certificate or Sig"
            )
    for model in dict.fromkeys(trial.assembly.model for trial in trials if trial.model.source):
        notes += notes_on_own_mixers(model)
    if any(trial.is_circuit for trial in trials):
        notes.append(
            "note: a circuit sets its own sizes and is not trained; only model.circuit changes it"
        )
    for note in dict.fromkeys(notes):
        say(note)
    warn_of(noted := cautions_of(trials))
    return noted


def cautions_of(trials: Sequence[Trial]) -> dict[Trial, list[str]]:
    """What is stored with each trial, for the readers of its results."""
    noted = cautions(trials)
    for trial in trials:
        noted[trial] += _of_earlier_data(trial) if trial.train.origin else []
    return noted


def warn_of_checkpoints_not_kept(runs: Sequence[TrialRun]) -> None:
    """Asking to keep checkpoints trains nothing again."""
    late = 0
    for run in runs:
        wanted = run.trial.train.keep_every, run.trial.train.keep_log_spaced
        if run.record and any(wanted):
            stored = stored_trial(run.folder, run.record).train
            late += wanted != (stored.keep_every, stored.keep_log_spaced)
    if late:
        warnings.warn(
            f"{late} trial(s) have trained without keeping these checkpoints, and past steps are "
            "not taken again; to get them all, use a new workdir",
            stacklevel=2,
        )


def notes_on_own_mixers(model: Backbone) -> Iterator[str]:
    """A line on each that has no carry, or that adds a loss."""
    for name, mixer in model.own_mixers.items():
        if carries_its_inputs(mixer):
            fact = "has no carry" if mixer.replays_inputs else "carries its inputs, and no state"
            yield (
                f"note: {name} {fact}; a carry of its state would make patching faster, and "
                "let its certificate say where it keeps what it has read"
            )
        if losses := auxiliary_losses.sown_by(mixer):
            yield f"note: training adds what {name} sows as {', '.join(map('/'.join, losses))}"


def check_own_task(trial: Trial) -> None:
    """Refuses a task whose examples, floor or pairs are wrong."""
    check_examples(make_task(trial.task), trial.signature.seed, bool(trial.signature.pairs))


def check_model(trial: Trial) -> None:
    """Refuses a mixer that breaks its contract, and patches that would not fit in memory."""
    model, signature = trial.assembly.model, trial.signature
    if not trial.is_circuit:  # With no training to lose, it waits until it is patched.
        check_contracts(model, model.vocabulary.length)
    if trial.model.source:
        describe_model(trial)  # This traces it at the length of every split and rung.
    if signature.pairs and signature.path == "cone":
        sizes = [find_swaps(model, site).size for site in expand_sites(model, signature.sites)]
        choose_sizes(model, model.vocabulary.length, signature.memory_gb, max(sizes, default=0))


def _of_earlier_data(trial: Trial) -> list[str]:
    """What its first weights trained on must be at hand, to be compared with its test examples."""
    folder = continued_folder(trial) if trial.train.continue_from else None
    if folder and "training" not in workdir.read_trial(folder):
        return []  # That run failed, and so will this one.
    runs = training_data.earlier_training(trial, folder and str(folder))
    why = training_data.why_not_at_hand(runs, trial, storage.absolute(trial.train.init_from))
    consequence = "What its first weights trained on is unknown, so no split can count as solved"
    return [f"{consequence}: {why}."] if why else []


def _check_earlier_code(trial: Trial) -> None:
    earlier = TrialRun.open(continued_folder(trial))
    versions = CodeVersions({earlier.folder: earlier.trial})
    if not (earlier.trial.model.source and versions.has_code_of(trial, earlier.trial)):
        problem = f"the code of {trial.model.name} has changed since that run"
        remedy = (
            f"restore it, or take the weights alone with train.init_from{versions.how_to_vouch}"
        )
        raise bad_value("train.continue_from", trial.train.continue_from, f"{problem}; {remedy}")
