"""Makes those of the four measurements that a task allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from atrpp_jax.interventions.certificate import cases, hypotheses
from atrpp_jax.interventions.certificate.binding import (
    binding_taps,
    measure_binding,
    rehearse_binding,
    unseen_blocks,
)
from atrpp_jax.interventions.certificate.document_hop import just_after, measure_document_hop
from atrpp_jax.interventions.certificate.program import measure_program
from atrpp_jax.interventions.certificate.reader import Reader
from atrpp_jax.interventions.certificate.reading import Certificate, in_subset
from atrpp_jax.interventions.certificate.scores import COLUMNS, Score
from atrpp_jax.interventions.certificate.store import cache_arrays, measure_store
from atrpp_jax.interventions.patcher import Patcher, Rehearsal, tapped
from atrpp_jax.interventions.protocol import BINDING_FROM, CERTIFICATE_VERSION, SignatureConfig
from atrpp_jax.interventions.signature import screening
from atrpp_jax.interventions.signature.measurement import as_pairs, control_positions
from atrpp_jax.interventions.signature.positions import CLASSES, position_classes
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.contract import check_contracts
from atrpp_jax.models.state import hides_its_state
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import select

FEWEST_DRAWN, MOST_DRAWN = 128, 1024
_FIRST_SCREENED = 32


def pairs_drawn(config: SignatureConfig) -> int:
    """For each corruption. Few would save little time, and could miss a store that one hop uses."""
    return min(max(config.pairs, FEWEST_DRAWN), MOST_DRAWN)


def measure_certificate(
    task: BuiltTask,
    model: Backbone,
    params: Params,
    config: SignatureConfig,
    on_progress: Callable[[float], object] = lambda parts: None,
    rungs: Sequence[BuiltTask] = (),
) -> dict[str, Any]:
    """What a certificate's file holds. `reading.Certificate` turns that into answers.

    `on_progress` is told of about 1 in all for each measurement that is made. `program` is also
    measured on those of the `rungs` that have more hops than the task.
    """
    cut = cases.document_length(task, config.seed)
    certificate: dict[str, Any] = {
        "version": CERTIFICATE_VERSION,
        "document_length": cut,
        "mixers": [block.mixer.name for block in model.detached_blocks],
        "unseen_blocks": unseen_blocks(model),
        "scores": [],
    }
    if not cut:
        return certificate
    check_contracts(model, task.sequence_length("test"))
    patcher = Patcher(tapped(model), {"params": params}, config.memory_gb)
    reader = Reader(model, patcher, cut)
    if task.has_anchors:
        measure = partial(_binding, task, reader, config, on_progress)
        certificate["scores"] += _on_enough_pairs("binding", measure, config)
    if hides_its_state(model.mixers):
        certificate["state_is_hidden"] = True
        on_progress(1)
    else:
        measure = partial(_store, task, reader, config, on_progress)
        certificate["scores"] += _on_enough_pairs("store", measure, config)
    so_far = Certificate(certificate)
    if so_far.binding.value or so_far.store.value:  # Otherwise too few edits move its answer.
        certificate["scores"] += _hop(task, reader, config, on_progress)
    certificate["scores"] += _program(task, reader, config, on_progress)
    by_hops = {rung.scored_hops[-1]: rung for rung in rungs}
    for hops, rung in by_hops.items():
        if hops > task.scored_hops[-1] and (cut := cases.document_length(rung, config.seed)):
            reader = Reader(model, patcher, cut)
            certificate["scores"] += _program(rung, reader, config, lambda _: on_progress(0))
            certificate["own_hops"] = task.scored_hops[-1]
    return certificate


def compile_ahead(task: BuiltTask, model: Backbone, config: SignatureConfig) -> None:
    """Starts to compile what `measure_certificate` runs on the task itself."""
    cut = cases.document_length(task, config.seed)
    wanted = task.scored_hops[-1], config.seed, pairs_drawn(config)
    batch = cases.draw(task, task.document_corruptions[0], *wanted) if cut else None
    if batch is None:
        return
    pairs, patcher = as_pairs(batch), Rehearsal(model, config.memory_gb)
    if task.has_anchors:
        rehearse_binding(model, patcher, pairs)
    reader = Reader(model, patcher, cut)
    rows = reader.chunks(*pairs.clean.shape)[0]
    reader.answer(reader.read(pairs.clean[rows]), pairs.clean[rows], pairs.position[rows])


def _on_enough_pairs(
    question: str, measure: Callable[[int], list[Score]], config: SignatureConfig
) -> list[Score]:
    """In screening, only as many as it takes to leave no doubt of the answer."""

    def decides(scores: list[Score]) -> bool:
        return Certificate({"scores": scores}).is_decided(question)

    most = pairs_drawn(config)
    first = _FIRST_SCREENED if config.screening else most
    return screening.until_decided(measure, decides, first, most)[1]


def _binding(
    task: BuiltTask,
    reader: Reader,
    config: SignatureConfig,
    on_progress: Callable[[float], object],
    count: int,
) -> list[Score]:
    corruption, hops = task.document_corruptions[0], task.scored_hops[-1]
    batch = cases.draw(task, corruption, hops, config.seed, count)
    if batch is None:
        return []
    pairs = as_pairs(batch)
    classes = dict(zip(CLASSES, position_classes(pairs, batch.records).swapaxes(0, 1), strict=True))
    controls = control_positions(task.role_names(hops), batch.roles)
    measure = partial(
        measure_binding, reader.model, reader.patcher, pairs, cases.subsets(task, batch)
    )
    scores = _labelled(measure(classes["anchor"], controls, on_progress), tokens="anchors")
    found = [x["score"] for x in scores if x["hypothesis"] != "control" and not x["subset"]]
    if max(found) < BINDING_FROM:
        # A convolution that is wider than a record can gather it at a token of the next one.
        unedited = classes["anchor"] | classes["document"]
        if hops and controls.any():  # A key that reaches a far record of the path has taken a hop.
            unedited &= controls | just_after(classes["edited"] | classes["anchor"], batch.records)
        scores += _labelled(measure(unedited, None, on_progress), tokens="unedited")
    return _labelled(scores, measurement="binding", hops=hops, edit=corruption)


def _hop(
    task: BuiltTask, reader: Reader, config: SignatureConfig, on_progress: Callable[[float], object]
) -> list[Score]:
    hops, scores = task.scored_hops[-1], []
    count = _FIRST_SCREENED if config.screening else pairs_drawn(config)
    for corruption in task.document_corruptions if hops else ():
        if (batch := cases.draw(task, corruption, hops, config.seed, count)) is None:
            continue
        pairs = as_pairs(batch)
        rows = enumerate(pairs.position.tolist())
        needed = [task.needed_records(select(batch.clean, row), place) for row, place in rows]
        if not all(needed):
            break
        taps = reader.block_inputs
        if task.has_anchors:  # Then the program for all of binding's taps is compiled already.
            taps = binding_taps(reader.model, reader.patcher, pairs.clean.shape[1])
        subsets = cases.subsets(task, batch)
        found = measure_document_hop(reader.patcher, taps, pairs, [*filter(None, needed)], subsets)
        scores += _labelled(found, edit=corruption)
        on_progress(0)
    return _labelled(scores, measurement="hop_in", hops=hops)


def _store(
    task: BuiltTask,
    reader: Reader,
    config: SignatureConfig,
    on_progress: Callable[[float], object],
    count: int,
) -> list[Score]:
    hops, scores, in_cache = task.scored_hops[-1], [], None
    for corruption in task.document_corruptions:
        batch = cases.draw(task, corruption, hops, config.seed, count)
        if batch is not None:
            in_cache = in_cache or cache_arrays(reader, as_pairs(batch).clean)
            edits = np.full(len(batch.stage), corruption)
            if len(set(batch.stage)) > 1:  # Such as the pointer of each hop.
                edits = np.array([f"{corruption} {stage}" for stage in batch.stage])
            scores += measure_store(
                reader, in_cache, as_pairs(batch), edits, cases.subsets(task, batch)
            )
        on_progress(1 / len(task.document_corruptions))
    return _labelled(scores, measurement="store", hops=hops)


def _program(
    task: BuiltTask, reader: Reader, config: SignatureConfig, on_progress: Callable[[float], object]
) -> list[Score]:
    scores = []
    # Any clean examples will do, and the last corruption leaves the fewest out.
    corruption = task.document_corruptions[-1]
    for hops in task.scored_hops:
        batch = cases.draw(task, corruption, hops, config.seed, pairs_drawn(config))
        predicted, chance = hypotheses.of_task(task, batch.clean, hops) if batch else ({}, 0.0)
        if batch and predicted:
            pairs, subsets = as_pairs(batch), cases.subsets(task, batch)
            found = measure_program(reader, pairs.clean, pairs.position, predicted, chance, subsets)
            scores += _labelled(found, measurement="program", hops=hops)
        on_progress(1 / len(task.scored_hops))
    return scores


def _labelled(scores: list[Score], **labels: Any) -> list[Score]:
    """Once a score has its measurement, the name of its subset joins that."""
    scores = [{**dict.fromkeys(COLUMNS), **score, **labels} for score in scores]
    for score in scores if "measurement" in labels else ():
        score["measurement"] = in_subset(score["measurement"], score.pop("subset"))
    return scores
