"""Stores the scores of a model that was trained elsewhere as a trial, for the usual report."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.running.description import describe_task, versions
from atrpp_jax.running.placement import check_is_workdir
from atrpp_jax.running.resolve.resolution import UNTRAINED
from atrpp_jax.running.resolve.trials import Trial, stored_trial, trial_values
from atrpp_jax.running.stored_work import StoredWork
from atrpp_jax.storage import workdir
from atrpp_jax.tasks.registry import without_aids

_UNKNOWN_SIZES = dict.fromkeys(("parameters", "flops_per_token", "state_size"))


class OutsideTrial:
    """It has a task, `eval` and `signature` as any trial does, and no weights of ours.

    `origin` says where the scores come from, and tells apart two models of one name.
    """

    def __init__(
        self, root: epath.Path, like: Trial, name: str, label: str, origin: Mapping[str, Any]
    ) -> None:
        self._like = dataclasses.replace(
            like, task=without_aids(like.task), model=ModelConfig(), train=UNTRAINED, match="none"
        )
        self._origin = dict(origin)
        model = ModelConfig(name=name, source=storage.fingerprint(self._origin))
        self.trial = dataclasses.replace(self._like, model=model, seed=0, label=label)
        plain_name = re.sub(r"[^A-Za-z0-9_]+", "_", name)[-40:]
        self.folder = StoredWork(root).folder_for(self.trial, plain_name)

    def stored(self) -> dict[str, Any]:
        """Its analyses by kind, if it is stored whole and under the present settings."""
        if not workdir.is_trial(self.folder):
            return {}
        try:
            record = workdir.read_trial(self.folder)
            analyses = {
                kind: workdir.read_analysis(self.folder, kind, name, record)
                for kind, name in record["files"].items()
            }
        except storage.DamageError:
            return {}
        return analyses if stored_trial(self.folder, record) == self.trial else {}

    def store(
        self,
        evaluation: dict[str, Any],
        sizes: Mapping[str, int] | None = None,
        signature: tuple[dict[str, Any], dict[str, Any]] | None = None,
        cautions: Sequence[str] = (),
    ) -> None:
        """The record goes last, so a trial is never there in part."""
        settings = dataclasses.asdict(self.trial.eval)
        files = {"evaluation": f"evaluation-{storage.fingerprint(settings)}.json"}
        scores = {"settings": settings, **evaluation, "file_contents": ""}
        workdir.write_analysis(self.folder, files["evaluation"], scores)
        if signature:
            summary, arrays = signature
            name = f"signature-{storage.fingerprint(summary['settings'])}"
            checksum = storage.write_arrays(self.folder / f"{name}.npz", arrays)
            summary = {**summary, "arrays": f"{name}.npz", "arrays_checksum": checksum}
            files["signature"] = f"{name}.json"
            workdir.write_analysis(self.folder, files["signature"], summary)
        record = {
            "status": "complete",
            "error": None,
            "files": files,
            "checksums": {
                name: workdir.analysis_checksum(self.folder, name) for name in files.values()
            },
            "config": trial_values(self.trial),
            "task": describe_task(self._like),
            "model": {**_UNKNOWN_SIZES, **(sizes or {})},
            "options": {},
            "own_mixers": [],
            "versions": versions(),
            "cautions": list(cautions),
            "outside": self._origin,
        }
        workdir.write_trial(self.folder, record)


def check_workdir(root: epath.Path, trials: list[Trial]) -> None:
    """Refuses a place whose files a report would overwrite, and settings that cannot apply."""
    check_is_workdir(root)
    for trial in trials:
        if trial.eval.file:
            raise bad_value(
                "eval.file", trial.eval.file, "only atrpp run reads one; leave it empty"
            )
