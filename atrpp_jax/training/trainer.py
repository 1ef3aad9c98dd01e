"""The loop around the engine: validation, checkpoints, resuming and stopping, for each trial."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial

import jax
import numpy as np
from etils import epath

from atrpp_jax import devices
from atrpp_jax.errors import InterruptionError
from atrpp_jax.models.backbone import Params
from atrpp_jax.storage import DamageError
from atrpp_jax.storage.workdir import METRICS_FILE, read_trial
from atrpp_jax.tasks.curriculum import Aids
from atrpp_jax.training.checkpoints import Checkpoints
from atrpp_jax.training.climb import Climb
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.engine import Engine, Stretch
from atrpp_jax.training.evaluation import validate
from atrpp_jax.training.metrics import MetricsLog, Row
from atrpp_jax.training.optimizer import learning_rate
from atrpp_jax.training.padding import padded_shape
from atrpp_jax.training.prediction import predictor
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.step import TrainState, initial_state

# The learning curve has a stream of its own, so stopping early selects on no reported example.
CURVE_SEED = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One trial's training."""

    config: TrainConfig
    aids: Aids
    seed: int
    folder: epath.Path
    on_start: Callable[[], object] = lambda: None
    on_metrics: Callable[[Row], object] = lambda row: None
    # With no checkpoint of its own, it starts from fresh weights, unless one of these is given.
    first_params: Callable[[], Params] | None = None
    continues: Callable[[], tuple[epath.Path, int]] | None = None  # A trial's folder and last step.


@dataclasses.dataclass(frozen=True)
class Trained:
    """How a job ended, if it did not fail."""

    params: Params
    steps: int
    hint_rate: float  # Above 0 if the curriculum never ended.
    metrics_checksum: int
    took_steps: bool  # False if its last checkpoint was there already.
    rungs: list[Row]  # What it spent on each rung, if the task has a ladder.


DIVERGED = "the loss became NaN or infinite"  # How the stored error of such a trial begins.


class DivergedError(Exception):
    """The loss stopped being finite."""


Outcome = Trained | Exception


def train(
    engine: Engine,
    jobs: Iterable[Job],
    on_progress: Callable[[Job, int, Row], object] = lambda *_: None,
) -> Generator[tuple[Job, Outcome]]:
    """Trains each job from its newest checkpoint, and gives it back as soon as it ends.

    A job that ends frees its slot for the next. Raises InterruptionError, once every open job has a
    checkpoint, if the engine was asked to stop.
    """
    running: list[_OpenJob] = []
    try:
        yield from _take_turns(engine, iter(jobs), running, on_progress)
    except (InterruptionError, GeneratorExit):
        for open_job in running:
            if open_job.outcome is None:
                open_job.save()
        raise


def _take_turns(
    engine: Engine,
    waiting: Iterator[Job],
    running: list[_OpenJob],
    on_progress: Callable[..., object],
) -> Iterator[tuple[Job, Outcome]]:
    slots = engine.layout.slots
    while True:
        # Extra open jobs take turns, so that the last few end together and leave no slot idle.
        for job in itertools.islice(waiting, 2 * slots - 1 - len(running)):
            running.append(_OpenJob(engine.program, job))
        if not running:
            return
        if ended := next((open_job for open_job in running if open_job.outcome is not None), None):
            running.remove(ended)
            yield ended.job, ended.outcome  # type: ignore[misc]
            continue
        by_step = sorted(running, key=lambda open_job: open_job.step)
        # A pack has one shape. Those ahead on a ladder wait, so that packs stay full.
        lowest = min(running, key=lambda open_job: open_job.climb.rung)
        active = [open_job for open_job in by_step if open_job.packs_with(lowest)][:slots]

        def report(steps: list[int], active: list[_OpenJob] = active) -> None:
            for open_job, step in zip(active, steps, strict=True):
                on_progress(open_job.job, step, open_job.last_row)

        states, stopped = engine.advance([open_job.next_stretch() for open_job in active], report)
        for open_job, state in zip(active, states, strict=True):
            if state.step > open_job.step:  # A stop during compilation comes before any step.
                open_job.accept(state)
        if stopped:
            raise InterruptionError


class _OpenJob:
    """One open job, on the host."""

    def __init__(self, program: Program, job: Job) -> None:
        self.program, self.job, self.config = program, job, job.config
        self.outcome: Outcome | None = None
        job.on_start()
        self.checkpoints = Checkpoints(job.folder)
        with self._own_faults():
            self.state, self.log = self._starting_point()
            self.first_step = self.step
            self._check_curve_is_there()
            if self._is_kept:
                self.save()
            self._end_if_finished()

    @property
    def step(self) -> int:
        """How many steps it has taken."""
        return int(self.state.step)

    @property
    def last_row(self) -> Row:
        """The latest line of its learning curve."""
        return self.log.rows[-1] if self.log.rows else {}

    @property
    def climb(self) -> Climb:
        """Where it stands, by its learning curve so far."""
        return Climb(self.program, self.config, self.log.rows)

    @property
    def _is_kept(self) -> bool:
        return self.config.next_kept_step(self.step) == self.step

    def packs_with(self, other: _OpenJob) -> bool:
        """Whether one compiled step serves the rungs of both."""
        ours, theirs = self.climb.rung, other.climb.rung
        shape_on = partial(padded_shape, self.program)
        return ours == theirs or shape_on(ours) == shape_on(theirs)

    def next_stretch(self) -> Stretch:
        """Up to the next validation or checkpoint."""
        config, step = self.config, self.step
        periods = (config.validate_every, config.checkpoint_every)
        due = [step + period - step % period for period in periods]
        last_step = self.climb.last_step
        until = min(last_step, config.next_kept_step(step + 1) or last_step, *due)
        hyperparameters = hyperparameters_of(config, self.job.seed, self.job.aids)
        return Stretch(self.state, hyperparameters, until, self.climb.rung)

    def save(self) -> None:
        """Writes a checkpoint of the present step."""
        self.checkpoints.save(self.state, self.log.checksum, keep=self._is_kept)

    def accept(self, state: TrainState) -> None:
        """Takes the state after a stretch, and does what is due at its step."""
        with self._own_faults():
            self._accept(state)

    @contextlib.contextmanager
    def _own_faults(self) -> Iterator[None]:
        """They end this job alone. A fault of the storage would hit them all."""
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            self.outcome = error

    def _accept(self, state: TrainState) -> None:
        config, step = self.config, int(state.step)
        row: Row = {}
        self.program.task.check_valid(bool(state.valid_data))
        is_scheduled = step % config.validate_every == 0
        if is_scheduled or step == self.climb.last_step:
            row = _metrics(self.climb, state)
        if is_scheduled:  # Otherwise a run that continues this one goes on adding to them.
            state = state._replace(totals=jax.tree.map(np.zeros_like, state.totals))
        arrays = [*jax.tree.leaves(state.params), row.get("validation_log_loss", 0)]
        if not (state.finite and all(np.isfinite(leaf).all() for leaf in arrays)):
            self.outcome = self._diverged(step)
            return
        self.state = state
        if row:
            self.log.add(row)
            self.job.on_metrics(row)
        if step % config.checkpoint_every == 0 or self._is_kept:
            self.save()
        self._end_if_finished()

    def _starting_point(self) -> tuple[TrainState, MetricsLog]:
        job, shapes = self.job, initial_state.eval_shape(self.program, 0)
        if restored := self.checkpoints.restore(shapes):
            state, checksum = restored
            return state, MetricsLog(job.folder, int(state.step), checksum)
        if job.continues:
            earlier, step = job.continues()
            state, checksum = Checkpoints(earlier).state(step, shapes)
            log = MetricsLog(job.folder, step, checksum, earlier)
            if self._ends_with_extra_line(log.rows, earlier):
                log = MetricsLog(job.folder, step - 1, earlier=earlier)
            return state, log
        state = jax.device_get(initial_state(self.program, job.seed))
        if job.first_params:
            state = state._replace(params=job.first_params())
        return state, MetricsLog(job.folder, 0)

    def _ends_with_extra_line(self, rows: list[Row], earlier: epath.Path) -> bool:
        """Whether the earlier run wrote its last line only because it ended between validations.

        One long run has no such line, so it must not move this one up a rung, nor stop it.
        """
        period = read_trial(earlier)["config"]["train"]["validate_every"]
        if not rows or period != self.config.validate_every:
            return False
        step = rows[-1]["step"]
        goes_on = Climb(self.program, self.config, rows[:-1]).last_step > step
        return step % period != 0 and goes_on

    def _check_curve_is_there(self) -> None:
        is_due = self.step >= self.config.validate_every
        if self.program.task.ladder and is_due and not self.log.rows:
            problem = "it is missing, and it says which rung training is on"
            remedy = "restore it, or remove the trial's folder and run again"
            raise DamageError(self.job.folder / METRICS_FILE, problem, remedy)

    def _diverged(self, step: int) -> DivergedError:
        if self.checkpoints.latest_step is None:
            self.save()
        self.log.finish()
        return DivergedError(
            f"{DIVERGED} by step {step}; the checkpoint of step "
            f"{self.checkpoints.latest_step} is kept. Lower "
            f"train.learning_rate={self.config.learning_rate}"
        )

    def _end_if_finished(self) -> None:
        config, row, climb = self.config, self.last_row, self.climb
        good_enough = (
            config.stop_accuracy is not None
            and row.get("step") == self.step
            and row["hint_rate"] == 0
            and (row["validation_accuracy"] or 0) >= config.stop_accuracy
        )
        if self.program.task.ladder:
            good_enough = climb.is_over and (good_enough or config.stop_accuracy is None)
        if self.step >= climb.last_step or good_enough:
            self.save()
            self.log.finish()
            rate = float(config.curriculum.hint_rate_at(self.state.curriculum_step))
            took_steps = self.step > self.first_step
            self.outcome = Trained(
                self.state.params, self.step, rate, self.log.checksum, took_steps, climb.by_rung()
            )


def _metrics(climb: Climb, state: TrainState) -> Row:
    task, model, config = climb.program.task, climb.program.model, climb.config
    totals, curriculum = state.totals, config.curriculum
    with devices.on_the_host():
        share = curriculum.rate_share_at(state.curriculum_step)
        rate = learning_rate(config, state.step - 1) * share
    predict = predictor(model, state.params, task.feeds_back)
    row = {
        "step": int(state.step),
        "train_loss": float(totals.loss / totals.steps),
        "train_accuracy": float(totals.accuracy / totals.steps),
        "gradient_norm": float(totals.gradient_norm / totals.steps),
        "learning_rate": float(rate),
        "hint_rate": float(curriculum.hint_rate_at(state.curriculum_step)),
        **validate(task, predict, CURVE_SEED, config.validation_examples),
    }
    if task.ladder:
        on_rung = validate(
            task.rung_tasks[climb.rung], predict, CURVE_SEED, config.validation_examples
        )
        row["level"], row["tokens"] = climb.level, climb.tokens_at(int(state.step))
        row["rung_accuracy"] = on_rung["validation_accuracy"]
    return row
