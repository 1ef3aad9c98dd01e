"""The names of a trial's analyses. Each holds a hash of all that its figures depend on."""

from __future__ import annotations

from typing import Any

from atrpp_jax import dotted, storage
from atrpp_jax.interventions import protocol
from atrpp_jax.interventions.certificate.measuring import pairs_drawn
from atrpp_jax.interventions.own_sites import own_site_hashes
from atrpp_jax.interventions.sites import expand_sites, site_names
from atrpp_jax.running.resolve.trials import Trial

PREFIXES = ("evaluation-", "signature-", "certificate-", "diagnosis-")


def names(trial: Trial, file_contents: str) -> dict[str, str | None]:
    """By kind. `file_contents` is a hash of the rows of `eval.file`."""
    scored = {**dotted.result_fields(trial.eval), "file": file_contents, **_task_code(trial)}
    evaluation = _name("evaluation", [protocol.EVALUATION_VERSION, scored])
    files: dict[str, str | None] = {"evaluation": evaluation}
    if trial.eval.diagnose:
        files["diagnosis"] = _name("diagnosis", [protocol.DIAGNOSIS_VERSION, evaluation])
    if not (trial.signature.pairs and trial.assembly.task.corruptions):
        return {**files, "signature": None}
    return {
        **files,
        "signature": _name("signature", _of_signature(trial)),
        "certificate": _name("certificate", _of_certificate(trial)),
    }


def agree(kind: str, first: Trial, second: Trial) -> bool:
    """Whether two settings of one trial ask for the same analysis of that kind."""
    if first.task != second.task:
        return False
    if kind in ("evaluation", "diagnosis"):
        is_alike = dotted.result_fields(first.eval) == dotted.result_fields(second.eval)
        return is_alike and not first.eval.file  # A file may have changed.
    return dotted.result_fields(first.signature) == dotted.result_fields(second.signature)


def _of_signature(trial: Trial) -> dict[str, Any]:
    config, model = trial.signature, trial.assembly.model
    settings = {"pairs": config.pairs, "seed": config.seed, "sites": config.sites}
    settings |= {"protocol": protocol.PROTOCOL_VERSION, **_task_code(trial)}
    if config.screening:
        settings["screening"] = True
    # A site that a mixer has gained, or that now stands elsewhere, is measured anew.
    if trial.model.source and (own := own_site_hashes(model, expand_sites(model, config.sites))):
        settings["own_sites"] = own
    return settings


def _of_certificate(trial: Trial) -> list[Any]:
    config, (task, model, _) = trial.signature, trial.assembly
    settings = [protocol.CERTIFICATE_VERSION, pairs_drawn(config), config.seed, _task_code(trial)]
    if trial.model.source and task.has_anchors:  # A new site may show a binding.
        settings.append(own_site_hashes(model, site_names(model)))
    if task.ladder:  # The evaluation says which rungs it covers.
        settings.append(dotted.result_fields(trial.eval))
    if config.screening:
        settings.append("screened")
    return settings


def _task_code(trial: Trial) -> dict[str, Any]:
    return {"task": trial.task.analysis_source} if trial.task.source else {}


def _name(kind: str, settings: Any) -> str:
    return f"{kind}-{storage.fingerprint(settings)}.json"
