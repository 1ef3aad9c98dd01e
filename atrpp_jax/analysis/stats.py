"""Statistics of results. Intervals here are over seeds; `Results.table` has those over examples."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from atrpp_jax.analysis import clustering, inference, over_seeds, tables
from atrpp_jax.analysis.base_task import has_easy_base
from atrpp_jax.analysis.choice import best
from atrpp_jax.analysis.naming import by_variant
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_task import check_split
from atrpp_jax.errors import InputError, bad_value, choose_from
from atrpp_jax.interventions.attribution import binomial_interval
from atrpp_jax.training.solved import rungs_passed

__all__ = [
    "best", "clusters", "compare", "divergence", "permutation_test", "predict_ood",
    "reference_similarity", "signature_summary", "similarity", "stability", "summary",
]  # fmt: skip

_MEASURES = ("accuracy", "log_loss", "calibrated_log_loss")
_SHIFT_PREFIX = "shift_"  # Starts the name of each component that is measured on a shifted split.


def summary(results: Results, split: str = "test", measure: str = "accuracy") -> pd.DataFrame:
    """Each variant's mean over seeds on one split, and the share of its seeds that solve it.

    For n seeds the standard error is s / sqrt(n). `low` and `high` bound a 95% bootstrap interval,
    widened for few seeds, and are NaN with fewer than 3. The solved share has Clopper and
    Pearson's interval. A seed that failed counts as unsolved and scores the floor. It has no
    loss, so the mean loss of its variant is NaN. An unfinished seed is not counted.

    Args:
        results: What `load` or `run` returns.
        split: The split that every column is about.
        measure: "accuracy", "log_loss" or "calibrated_log_loss".

    Returns:
        A row for each variant. `seeds` counts those that have ended, failed ones too. If any
        has a ladder, `rungs_passed`, `rungs_low` and `rungs_high` say how high its seeds get.
    """
    if measure not in _MEASURES:
        raise bad_value("measure", measure, choose_from(measure, _MEASURES))
    check_split(results, split)
    has_ladder = any(stored.ladder_unit for stored in results)
    rows = [
        {
            "variant": variant,
            **(over_seeds.rungs_summary(seeds) if has_ladder else {}),
            **over_seeds.split_summary(seeds, split, measure),
        }
        for variant, seeds in by_variant(results).items()
    ]
    return pd.DataFrame(rows).set_index("variant")


def compare(first: Results, second: Results, split: str = "test") -> dict[str, Any]:
    """Tests whether two variants differ in their mean over seeds, by Welch's t-test.

    A seed's score is its accuracy on the split. On a ladder whose `test` is only its easy base
    task, it is the number of rungs passed. A seed that failed scores the floor, or no rung, and an
    unfinished one is not counted. The p-value is not corrected for any other tests that you make.

    Args:
        first: The seeds of one variant, as from `results.select(variant=...)`.
        second: Those of another.
        split: The split whose accuracy is compared.

    Returns:
        The `measure`, each variant's count of `seeds`, the `difference` of the first mean less the
        second, the `low` and `high` ends of its 95% interval, and the two-sided `p_value`.
    """
    if {stored.folder for stored in first} & {stored.folder for stored in second}:
        raise InputError("a trial is in both groups; select groups that share none")
    (measure, scores), (other_measure, other_scores) = (
        _scores_of_one_variant(seeds, split) for seeds in (first, second)
    )
    if measure != other_measure:
        raise InputError("only one group is scored by its rungs; compare variants of one task")
    gap = inference.welch_test(scores, other_scores)
    return {"measure": measure, "seeds": (len(scores), len(other_scores)), **gap._asdict()}


def _scores_of_one_variant(results: Results, split: str) -> tuple[str, list[float]]:
    check_split(results, split)
    if len(variants := list(by_variant(results))) > 1:
        raise bad_value("variant", variants, "a group holds the seeds of one; select it")
    ended = [stored for stored in results if stored.status != "running"]
    ended = [stored for stored in ended if not stored.skipped(split)]
    if len(ended) < inference.FEWEST_SEEDS:
        remedy = f"a test needs {inference.FEWEST_SEEDS} of {variants[0]} that have ended"
        raise bad_value("seeds", len(ended), remedy)
    if split == "test" and has_easy_base(ended[0]):
        return "rungs_passed", [rungs_passed(stored.evaluation) for stored in ended]
    return "accuracy", [over_seeds.counted_accuracy(stored, split) for stored in ended]


def signature_summary(results: Results, solved_only: bool = True) -> pd.DataFrame:
    """The mean over seeds of each component of Sig, with its standard error and 95% interval.

    Args:
        results: Trials of one task and protocol.
        solved_only: Leave out unsolved seeds, and those with too few pairs: their Sig says little.

    Returns:
        A row for each variant and component. `seeds` counts those in which it is defined.
    """
    signed = results.comparable()
    if solved_only:
        signed = [stored for stored in signed if stored.is_evidence]
    rows = []
    for variant, seeds in by_variant(signed).items():
        by_component = clustering.vectors(seeds).T.tolist()
        for component, values in zip(clustering.component_names(seeds), by_component, strict=True):
            defined = int(np.count_nonzero(~np.isnan(values)))
            estimate = over_seeds.mean_with_interval(seeds, values)
            rows.append({"variant": variant, "component": component, "seeds": defined, **estimate})
    columns = ["variant", "component", "seeds", *inference.Estimate._fields, "note"]
    return pd.DataFrame(rows, columns=columns).set_index(["variant", "component"])


def divergence(results: Results, solved_only: bool = True) -> pd.DataFrame:
    """How far attribution moves from `test` on each shifted split, from 0 to 1.

    This is the total variation, `sum |p - q| / 2`, between the two splits' shares of restoration by
    layer and class of token, averaged over corruptions.

    Args:
        results: Trials of one task and protocol.
        solved_only: Leave out unsolved seeds, and those with too few pairs.

    Returns:
        A row for each variant and shifted split, with the mean over seeds and its 95% interval.
    """
    table = signature_summary(results, solved_only).reset_index()
    is_shift = np.array([name.startswith(_SHIFT_PREFIX) for name in table["component"]], bool)
    shifts = table.loc[is_shift]
    splits = [name.removeprefix(_SHIFT_PREFIX) for name in shifts["component"]]
    return shifts.drop(columns="component").assign(split=splits).set_index(["variant", "split"])


def stability(results: Results) -> pd.DataFrame:
    """How far each variant's seeds agree on `binding`, `store` and `program`.

    Args:
        results: What `load` or `run` returns.

    Returns:
        A row for each variant and measurement that any seed answers. `answer` is the commonest,
        which `agree` of the `solved` seeds give, out of all its `seeds`. `low` and `high` bound
        that share by Clopper and Pearson's 95% interval, and `others` counts the other answers.
    """
    rows = []
    for variant, seeds in by_variant(results).items():
        solved = [stored for stored in seeds if stored.solved]
        for name in tables.answered(solved):
            counts = collections.Counter(stored.all_answers[name] for stored in solved)
            if not (given := [count for count in counts.most_common() if count[0]]):
                continue
            answer, agree = given[0]
            others = [
                f"{n} {other or 'with none'}" for other, n in counts.items() if other != answer
            ]
            low, high = map(float, binomial_interval(agree, len(solved)))
            counted = agree, len(solved), len(seeds)
            rows.append((variant, name, answer, *counted, low, high, ", ".join(others)))
    columns = ["variant", "measurement", "answer", "agree", "solved", "seeds", "low", "high"]
    return pd.DataFrame(rows, columns=[*columns, "others"]).set_index(columns[:2])


def similarity(results: Results, metric: str = "gaussian") -> pd.DataFrame:
    """How alike each two trials' signatures u and v are: `exp(-|u - v|^2 / 2)`.

    Equal ones give 1, and each component in which they differ by 1 takes off a factor of 0.61. It
    is over the components that both define, and NaN if those are under half of Sig.

    Args:
        results: Trials of one task and protocol.
        metric: `cosine` gives `u.v / (|u| |v|)` instead. That is high for any two solved models,
            because of the components that they all share.
    """
    signed = results.comparable()
    names = [stored.name for stored in signed]
    return pd.DataFrame(clustering.similarities(signed, signed, metric), index=names, columns=names)


def reference_similarity(results: Results, metric: str = "gaussian") -> pd.DataFrame:
    """The `similarity` of each trial's signature (a row) to each reference circuit's (a column).

    Args:
        results: Trials of one task and protocol, on which a reference circuit was measured.
        metric: As for `similarity`.
    """
    signed, references = results.comparable(), results.references()
    if not references:
        raise InputError(
            "no reference circuit was measured on this task; add pointer_jumping to the sweep"
        )
    values = clustering.similarities(signed, list(references.values()), metric)
    return pd.DataFrame(values, index=[stored.name for stored in signed], columns=list(references))


def clusters(results: Results, count: int = 2, metric: str = "gaussian") -> pd.Series:
    """Each trial's cluster, by average linkage on the distance 1 - `similarity`.

    Args:
        results: Trials of one task and protocol.
        count: The most clusters to form.
        metric: As for `similarity`.

    Returns:
        A number from 1 for each trial, or NaN for one that defines under half of Sig.
    """
    signed = results.comparable()
    usable = clustering.with_enough_components(signed)
    labels = hierarchy.fcluster(clustering.linkage(usable, metric), count, "maxclust")
    by_trial = pd.Series(labels, index=[stored.name for stored in usable], name="cluster")
    return by_trial.reindex([stored.name for stored in signed])


def permutation_test(first: Results, second: Results) -> dict[str, Any]:
    """Tests whether two groups of trials have different mean signatures.

    The statistic is the Euclidean distance between the two means, over the components that every
    trial defines. The p-value is the share of regroupings of the trials that give one as large.

    Args:
        first: Some trials of one task and protocol.
        second: Other trials of the same task and protocol.

    Returns:
        `distance`, `p_value`, the number of `components` used, and a `note` on any weakness. The
        first two are NaN if under half of the components could be used.
    """
    Results([*first, *second]).comparable()  # Refuses groups of different tasks or protocols.
    if {stored.folder for stored in first} & {stored.folder for stored in second}:
        raise InputError("a trial is in both groups; select groups that share none")
    vectors = clustering.vectors([*first.comparable(), *second.comparable()])
    first_vectors, second_vectors = np.split(vectors, [len(first.comparable())])
    is_defined = ~np.isnan(vectors)
    shared, total = int(is_defined.all(axis=0).sum()), is_defined.shape[1]

    distance, p_value, least = inference.permutation_p_value(first_vectors, second_vectors)
    note = f"too few seeds: p cannot fall below {least:.2g}" if least > 0.05 else ""
    if 2 * shared < total:
        distance = p_value = np.nan
        note = f"only {shared} of {total} components are defined in all; select(solved=True)"
    return {"distance": distance, "p_value": p_value, "note": note, "components": shared}


def predict_ood(results: Results, split: str = "length") -> dict[str, Any]:
    """Tests whether Sig predicts accuracy on a shifted split better than `test` accuracy does.

    Each architecture is predicted by a ridge regression on all the others. The gain is the mean
    squared error from `test` accuracy less that from Sig. Components measured on shifted splits
    are left out, because they would give the answer away, and so are hand-set circuits.

    Args:
        results: Trials of one task and protocol, and of 4 or more architectures.
        split: The shifted split whose accuracy is predicted.

    Returns:
        The counts of `trials` and `architectures`, and a `conclusion`. With enough architectures,
        also each predictor's root mean squared error, and the `gain` with its 95% interval.
    """
    check_split(results, split)
    signed = results.comparable()
    trained = [stored for stored in signed if not stored.trial.is_circuit]
    is_used = [not name.startswith(_SHIFT_PREFIX) for name in clustering.component_names(trained)]
    comparison = inference.compare_predictors(
        signatures=clustering.vectors(trained)[:, is_used],
        accuracy=np.array([stored.score("test") for stored in trained]),
        targets=np.array([stored.score(split) for stored in trained]),
        groups=np.array([stored.trial.model.name for stored in trained]),
    )
    return {"trials": len(trained), **comparison}
