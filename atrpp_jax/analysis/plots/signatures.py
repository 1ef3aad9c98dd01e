"""Signatures across seeds, and their similarity."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from scipy.cluster import hierarchy

from atrpp_jax.analysis import clustering, inference
from atrpp_jax.analysis.labels import variant_label
from atrpp_jax.analysis.naming import by_variant
from atrpp_jax.analysis.plots.style import Figure, floor_label, marks, styled, wrapped
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_task import check_split
from atrpp_jax.analysis.stored_trial import Look, StoredTrial
from atrpp_jax.errors import InputError

_MOST_LABELS = 60


@styled
def signatures(results: Results) -> Figure:
    """Each defined component of Sig, with a point for each seed.

    A point is hollow if its seed is unsolved, or has too few pairs.

    Args:
        results: Trials of one task and protocol.
    """
    signed = results.comparable()
    variants = by_variant(signed)
    is_defined = ~np.isnan(clustering.vectors(signed)).all(0)
    names = list(itertools.compress(clustering.component_names(signed), is_defined))
    figure = Figure(figsize=(9.2, 1.0 + len(names) * (0.16 + 0.045 * len(variants))))
    axes = figure.add_subplot()
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", linewidth=0)
    axes.axvline(0, color="#999999", linewidth=0.8)
    for lane, seeds in enumerate(variants.values()):
        places = np.arange(len(names)) - 0.4 + 0.8 * (lane + 0.5) / len(variants)
        axes.plot([], [], label=wrapped(variant_label(seeds[0])), **marks(seeds[0].look))
        for stored in seeds:
            values = [stored.components.get(name, np.nan) for name in names]
            axes.plot(values, places, **marks(stored.look, filled=stored.is_evidence))
    _explain_hollow(axes, signed)
    axes.update_datalim([(0, 0), (1, 0)])
    axes.set_yticks(range(len(names)), [name.replace("_", " ") for name in names])
    axes.set(ylim=(max(len(names), 1) - 0.5, -0.5), xlabel="value of the component of Sig")
    figure.legend(loc="outside right upper")
    return figure


@styled
def generalisation(results: Results, split: str = "length") -> Figure:
    """Each seed's accuracy on a shifted split, against its test accuracy and its anchor score.

    Args:
        results: Trials of one protocol, on a task that has anchors.
        split: The shifted split.
    """
    check_split(results, split)
    signed = [stored for stored in results.comparable() if stored.has_verdict]
    if not signed:
        raise InputError("no trial has an anchor score; use a task that gets a verdict")
    figure = Figure(figsize=(9.2, 3.6))
    by_test, by_anchor = figure.subplots(1, 2, sharey=True)
    for seeds in by_variant(signed).values():
        by_test.plot([], [], label=wrapped(variant_label(seeds[0])), **marks(seeds[0].look))
        for stored in seeds:
            style = marks(stored.look, filled=stored.is_evidence)
            by_test.plot(stored.score("test"), stored.score(split), **style)
            by_anchor.plot(stored.anchor[0], stored.score(split), **style)
    _explain_hollow(by_test, signed)
    by_anchor.update_datalim([(0, 0), (1, 0)], updatey=False)
    # The axes fit the points, since solved models differ by a few hundredths. So the floor, which
    # would be far below them, is given in words.
    floor = f"{floor_label(signed)} {signed[0].floors[split]:.3f}"
    by_test.set(xlabel="test accuracy", ylabel=f"{split} accuracy ({floor})")
    by_test.locator_params("x", nbins=4)
    by_anchor.set(xlabel="anchor score")
    figure.legend(loc="outside right center")
    return figure


@styled
def similarity(results: Results, metric: str = "gaussian") -> Figure:
    """How alike signatures are, the reference circuits' among them, under a dendrogram.

    The dendrogram is by average linkage on the distance 1 - similarity.

    Args:
        results: Trials of one task and protocol.
        metric: As for `stats.similarity`.
    """
    signed = results.comparable()
    present = {stored.trial.identity for stored in signed}
    circuits = results.references().values()
    signed += [circuit for circuit in circuits if circuit.trial.identity not in present]
    usable = clustering.with_enough_components(signed)

    size = min(len(usable), _MOST_LABELS)
    figure = Figure(figsize=(4.6 + 0.2 * size, 2.4 + 0.17 * size))
    top, axes = figure.subplots(2, height_ratios=(1, 1.6 + 0.17 * size))
    tree = hierarchy.dendrogram(
        clustering.linkage(usable, metric),
        ax=top,
        no_labels=True,
        link_color_func=lambda _: "#333333",
    )
    ordered = [usable[leaf] for leaf in tree["leaves"]]
    similarities = clustering.similarities(ordered, ordered, metric)
    top.set_ylabel("distance")
    top.set_title(_coverage(ordered, similarities, left_out=len(signed) - len(usable)), fontsize=8)

    palette = colormaps["cividis"].with_extremes(bad="#cccccc")
    image = axes.imshow(similarities, cmap=palette, vmin=0, vmax=1, aspect="auto")
    labels = [_trial_label(stored) for stored in ordered] if len(usable) <= _MOST_LABELS else []
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(xticks=[], xlabel="the same trials, in the same order")
    figure.colorbar(image, ax=axes, label=f"similarity of Sig ({metric})")
    return figure


def _coverage(trials: Sequence[StoredTrial], similarities: np.ndarray, left_out: int) -> str:
    """Says how many components the similarities rest on."""
    vectors = clustering.vectors(trials)
    shared = inference.shared_components(vectors, vectors)
    fewest, most = shared[~np.isnan(similarities)].min(), shared.max()
    notes = [f"From {fewest} to {most} of {vectors.shape[1]} components"]
    if np.isnan(similarities).any():
        notes.append("grey: under half")
    if left_out:
        notes.append(f"{left_out} with under half left out")
    return "; ".join(notes)


def _trial_label(stored: StoredTrial) -> str:
    if stored.trial.is_circuit:
        return f"{stored.trial.name} (circuit)"
    label = f"{variant_label(stored)[:48]}, seed {stored.trial.seed}"
    if stored.is_evidence:
        return label
    return f"{label} (too few pairs)" if stored.solved else f"{label} (unsolved)"


def _explain_hollow(axes: Axes, trials: Sequence[StoredTrial]) -> None:
    """Adds hollow points to the legend, if there are any."""
    if not all(stored.is_evidence for stored in trials):
        style = {**marks(Look(), filled=False), "color": "grey"}
        axes.plot([], [], label="unsolved, or\ntoo few pairs", **style)
