"""Does this worker's share of an experiment."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import jax
from etils import epath

from atrpp_jax import ahead, devices, storage
from atrpp_jax.errors import InputError, InterruptionError
from atrpp_jax.progress import progress_bar, say, say_lines, waiting
from atrpp_jax.running import compiled_programs, hosts, preflight
from atrpp_jax.running.placement import place
from atrpp_jax.running.plan import Group, Machine, make_plan
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.running.shared_signature import share_signature
from atrpp_jax.running.tracking import OnMetrics, Tracking
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.storage.lease import lease
from atrpp_jax.storage.workdir import Row
from atrpp_jax.tasks.ladder import level_text
from atrpp_jax.tasks.registry import traits_of
from atrpp_jax.tracebacks import traceback_text
from atrpp_jax.training.engine import Engine, Layout
from atrpp_jax.training.trained_contract import BreachError
from atrpp_jax.training.trainer import DivergedError, Job, Outcome, train

# Slurm sends SIGUSR2 to every process of a job before its time limit.
_STOP_SIGNALS = [
    known for known in signal.Signals if known.name in ("SIGTERM", "SIGINT", "SIGUSR2")
]


def checked_plan(
    trials: Sequence[Trial], workdir: epath.Path, machine: Machine
) -> tuple[dict[Trial, epath.Path], list[Group]]:
    """Each trial's folder, and the groups that train together. It writes nothing.

    All that a run refuses is refused here, so that `--dry_run` refuses the same.
    """
    storage.check_credentials(workdir)
    with waiting("Checking the models and the task"):
        folders = place(trials, workdir)
        groups = make_plan(list(folders), machine)
        preflight.check_trials(list(folders))
    return folders, groups


def run_trials(
    trials: Sequence[Trial],
    workdir: epath.Path,
    shard: tuple[int, int] = (0, 1),
    on_metrics: OnMetrics | None = None,
    with_notes: bool = True,
) -> int:
    """Does whatever is left to do, and returns how many trials failed.

    A caller that has chosen the settings itself, so that no user can act on them, gives no notes.
    """
    machine, worker = Machine.here(shard[1]), shard[0] + jax.process_index()
    folders, groups = checked_plan(trials, workdir, machine)
    trials = list(folders)
    noted = preflight.say_notes(trials) if with_notes else preflight.cautions_of(trials)

    shares = [[*(folders[trial].name for trial in group.trials), group.worker] for group in groups]
    with (
        lease(workdir, storage.fingerprint(shares), worker) as lost,
        _stop_requests() as stop,
        contextlib.closing(Tracking(on_metrics)) as tracking,
        ahead.cancelled_at_the_end(),
    ):
        own_trials = [trial for group in groups if group.worker == worker for trial in group.trials]
        own_runs = [TrialRun(trial, folders[trial], noted[trial]) for trial in own_trials]
        preflight.warn_of_checkpoints_not_kept(own_runs)
        runs = {run.trial: run for run in own_runs if not run.is_complete}
        say(f"{len(runs)} of {len(trials)} trials to run here, on {devices.in_use()}")
        work = _Worker(stop.is_set, lost.is_set, tracking, total=len(runs))
        for run in runs.values():
            run.check_weights()
        own_groups = {
            number: (group, [runs[trial] for trial in group.trials if trial in runs])
            for number, group in enumerate(groups)
            if group.worker == worker
        }
        for number, group in enumerate(groups):
            if group.layout.spans_hosts:
                hosts.meet(f"training-{number}")  # A collective gives up on a host that is late.
            if group.worker == worker:
                with waiting("Preparing to train"):
                    work.compile_ahead(*itertools.islice(own_groups.values(), 2))
                work.train(*own_groups.pop(number))
            elif group.layout.spans_hosts:
                work.engine(group, TrialRun(group.trials[0], folders[group.trials[0]])).follow()
            for trial in group.trials if group.layout.spans_hosts else ():
                share_signature(trial, runs.get(trial), work.must_stop)
        for run in runs.values():
            compiled_programs.release_if_many()
            work.analyse(run)
    return work.failures


@dataclasses.dataclass
class _Worker:
    should_stop: Callable[[], bool]
    lease_is_lost: Callable[[], bool]
    tracking: Tracking
    total: int
    failures: int = 0
    ended: set[TrialRun] = dataclasses.field(default_factory=set)
    tracebacks_shown: set[str] = dataclasses.field(default_factory=set)

    def engine(self, group: Group, run: TrialRun) -> Engine:
        """For the group, with the stored data that this run of it reads."""
        stored = run.data and partial(run.data.training_batch, run.trial.train.batch_size)
        return Engine(group.program, group.layout, self.must_stop, stored)

    def compile_ahead(self, *groups: tuple[Group, list[TrialRun]]) -> None:
        """Starts to compile what these groups need, in the order in which they will."""
        compiled_programs.release_if_many()
        for group, runs in groups:
            first = next((run for run in runs if run.needs_training), None)
            if not first or group.layout.spans_hosts or self.should_stop():
                continue
            # A trial that resumes on a ladder may be past its first rung.
            if not (first.task.ladder and first.record):
                with contextlib.suppress(Exception):  # Training will meet the same error.
                    self.engine(group, first).compile_ahead()
            first.compile_ahead()

    def train(self, group: Group, runs: list[TrialRun]) -> None:
        """Trials that are out of memory together get another try, each alone."""
        try:
            self._train(
                group, [run for run in runs if run.needs_training and run not in self.ended]
            )
        except (InterruptionError, OSError):
            raise
        except Exception as error:
            if group.layout.spans_hosts:
                raise
            left = [run for run in runs if run.needs_training and run not in self.ended]
            if group.layout.per_device > 1:
                say(f"warning: a pack failed ({_summary(error)}); trying smaller ones")
                smaller = Layout(group.layout.shared_by, group.layout.per_device // 2)
                return self.train(dataclasses.replace(group, layout=smaller), left)
            for run in left:
                self._fail(run, error)
        return None

    def analyse(self, run: TrialRun) -> None:
        """Takes a trained trial to its end, unless it is there already."""
        if run in self.ended:
            return None
        try:
            self._check_stop()
            with waiting(f"{run.title}, analyse"):
                run.analyse(self._check_stop)
        except (InterruptionError, OSError):
            raise
        except Exception as error:
            return self._fail(run, error)
        self.ended.add(run)
        self.tracking.ended(run)
        return say(f"[{len(self.ended)}/{self.total}] {run.folder.name} is done")

    def _train(self, group: Group, runs: list[TrialRun]) -> None:
        if not runs:
            return Engine(group.program, group.layout).dismiss()
        self._check_stop(unless=group.layout.spans_hosts)
        engine = self.engine(group, runs[0])
        jobs = {run.job(partial(self.tracking.metrics, run)): run for run in runs}
        reached = dict.fromkeys(jobs, 0)
        # A budget usually ends a ladder long before its steps do.
        in_tokens = bool(group.program.task.ladder) and all(j.config.token_budget for j in jobs)
        ends = {job: (in_tokens and job.config.token_budget) or job.config.steps for job in jobs}
        unit = "token" if in_tokens else "step"
        options, named_by = runs[0].trial.task.options, traits_of(group.program.task).named_by
        title = " ".join(["Training", *(f"on {options[field]}" for field in named_by)])
        time_left = _time_left(jobs, has_ladder=bool(group.program.task.ladder))
        with progress_bar(title, sum(ends.values()), unit, time_left=time_left) as advance:

            def reach(job: Job, amount: int, row: Row, skipped: bool) -> None:
                if amount > reached[job]:
                    advance(amount - reached[job], _progress_note(jobs[job], row), skipped)
                    reached[job] = amount

            def show(job: Job, step: int, row: Row) -> None:
                is_first = not reached[job]  # It includes what an earlier launch did.
                reach(job, row.get("tokens", 0) if in_tokens else step, row, skipped=is_first)

            with contextlib.closing(train(engine, jobs, show)) as outcomes:
                for job, outcome in outcomes:
                    reach(job, ends[job], {}, skipped=True)
                    self._after_training(jobs[job], outcome, group.layout.spans_hosts)
        return engine.dismiss()

    def _after_training(self, run: TrialRun, outcome: Outcome, hosts_wait: bool) -> None:
        if isinstance(outcome, Exception):
            self._fail(run, outcome)
            return
        run.trained(outcome)
        if not hosts_wait:
            self.analyse(run)

    def _fail(self, run: TrialRun, error: Exception) -> None:
        run.fail(_summary(error), voids_results=isinstance(error, BreachError))
        self.ended.add(run)
        self.tracking.ended(run)
        self.failures += 1
        if _is_in_code(error) and (text := traceback_text(error)) not in self.tracebacks_shown:
            self.tracebacks_shown.add(text)
            say_lines(text)
        say(f"error: trial {run.folder.name} stopped: {_summary(error)}")

    def must_stop(self) -> bool:
        """Whether it was asked to. It raises an OSError if the workdir is no longer its own."""
        if self.lease_is_lost():
            raise OSError("another launch has taken over the workdir")
        return self.should_stop()

    def _check_stop(self, unless: bool = False) -> None:
        if self.must_stop() and not unless:
            raise InterruptionError


def _time_left(jobs: Iterable[Job], has_ladder: bool) -> str:
    """A ladder has no estimate, since each rung is slower than the last."""
    if has_ladder:
        return ""
    may_stop = any(job.config.stop_accuracy or job.config.token_budget for job in jobs)
    return "about {} left, or less" if may_stop else "about {} left"


def _progress_note(run: TrialRun, row: Row) -> str:
    accuracy = row.get("rung_accuracy", row.get("validation_accuracy"))
    if accuracy is None:
        return ""
    note, ladder = f"{run.title}: accuracy {accuracy:.1%}", run.task.ladder
    if not ladder:
        return note
    if ladder.unit == "rungs":
        return f"{note} on rung {row['level']}"
    return f"{note} at {level_text(row['level'], ladder.unit)}"


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:300]
    if _is_out_of_memory(error):
        return f"out of memory; use a smaller train.batch_size or model ({first_line})"
    return f"{type(error).__name__}: {first_line}" if _is_in_code(error) else first_line


def _is_in_code(error: Exception) -> bool:
    """Whether it takes a traceback to mend, and not just another setting."""
    return not (isinstance(error, DivergedError | InputError) or _is_out_of_memory(error))


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("RESOURCE_EXHAUSTED", "Out of memory")
    return isinstance(error, MemoryError) or any(sign in str(error)[:300] for sign in signs)


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """SIGTERM and a first Ctrl-C ask for a checkpoint and a stop. A second Ctrl-C stops at once."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def request(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    before = {number: signal.signal(number, request) for number in _STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
