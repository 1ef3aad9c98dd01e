"""What formats 1 and 2 stored of tasks and their data sets, in today's terms."""

from __future__ import annotations

from typing import Any

import numpy as np

# These were fields of `train.curriculum`. Each has its words for tables, and whether it acts only
# while hints last.
_ZERO_HOPS = ("zero_hop_share", "{:.0%} 0-hop queries", False)
_REFERENT_FIRST = ("referent_first", "referent-first queries", True)
_CUT = ("cut_share", "{:.0%} cut cycles", False)
_AIDS = {
    "atrpp": (_ZERO_HOPS, _REFERENT_FIRST),
    "pointer_chasing": (_ZERO_HOPS, _REFERENT_FIRST, _CUT),
}

# Format 1 had these tasks alone, and stored no traits. Each has one field that shapes only `train`.
_TRAINING_ONLY = {
    "atrpp": "queries",
    "pointer_chasing": "queries",
    "flipflop": "mixture",
    "automata": "reveal",
    "recall": "queries",
    "treecall": "queries",
}

_MOST_HOPS = 64


def update(config: dict[str, Any], record: dict[str, Any]) -> None:
    """Changes a stored config in place. `record` is its trial's, and may be empty.

    A field that a shipped task has gained since needs nothing here: it takes its default.
    """
    task, train = config["task"], config.get("train", {})
    aids = () if "source" in task else _AIDS.get(task["name"], ())
    curriculum = train.get("curriculum", {})
    for aid in (_ZERO_HOPS, _REFERENT_FIRST, _CUT):
        field = aid[0]
        value = curriculum.pop(field, None)
        if value is not None and aid in aids:
            task[field] = 0.0 if train.get("data") else value  # No aid acted on stored rows.

    if record.get("config") is config and "task" in record:
        traits = record["task"].get("traits") or _first_traits(task["name"])
        if "aids" not in traits:
            traits["training_only"] = [*traits["training_only"], *(aid[0] for aid in aids)]
            traits["aids"] = [list(aid) for aid in aids]
        record["task"]["traits"] = traits


def update_rows(features: dict[str, np.ndarray]) -> None:
    """Changes a batch of a data set's rows in place.

    The extended forms of ATR++ stored all edges as `tree_links`, and had an axis for the parts of a
    question. They named a route by its number alone: with e edges, e^h routes have h hops.
    """
    if "tree_links" not in features:
        return
    links = features.pop("tree_links")
    features["tree_parent"], features["tree_more_parents"] = links[..., 0], links[..., 1:]
    for name in ("query_referent", "query_route"):
        features[name] = features[name].reshape(len(links), -1)
    routes_so_far = np.cumsum(float(links.shape[-1]) ** np.arange(_MOST_HOPS + 1))
    features["query_hops"] = np.searchsorted(routes_so_far, features["query_route"], side="right")


def _first_traits(name: str) -> dict[str, Any]:
    return {
        "training_only": [_TRAINING_ONLY[name]],
        "named_by": ["automaton"] if name == "automata" else [],
        "independent_errors": name != "automata",
        "hint_name": "key hints" if name in _AIDS else "hints",
    }
