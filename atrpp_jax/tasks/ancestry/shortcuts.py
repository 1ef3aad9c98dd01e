"""Guesses that read the query and beat the floor by design. Their scores stand beside it."""

from __future__ import annotations

import jax
import numpy as np

from atrpp_jax.devices import host_jit
from atrpp_jax.tasks.ancestry.documents import Instance
from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.pointers import ancestors, gather

OTHER_TYPE = "any type but the referent's own"


def any_other_type(instances: Instance, active_types: int) -> float:
    """Types are equally frequent, so in a small document the answer seldom has the referent's.

    The score is a mean over the documents, and exact over the referents of each.
    """
    document, queries = instances
    hops, chances = np.asarray(queries.hops)[:, 0], np.asarray(queries.chances)[:, 0]
    answer = ancestors(document.parent, hops.max())[np.arange(len(hops)), hops]
    differs = (answer >= 0) & (gather(document.type, answer) != document.type)
    chances = chances / chances.sum(-1, keepdims=True)
    return float((chances * differs).sum(-1)[hops > 0].mean() / (active_types - 1))


def along_the_tree(encoding: Encoding, examples: Example) -> float:
    """In a graph, what a model scores if it takes the first edge at every hop."""
    document, queries = examples.hidden
    misread = queries._replace(route=encoding.routes.along_edge[0][queries.route])
    _, guesses = host_jit(jax.vmap(encoding.answers))(Instance(document, misread))
    return float((np.asarray(guesses) == examples.targets)[examples.scored].mean())
