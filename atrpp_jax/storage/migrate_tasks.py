"""What formats 1 and 2 stored of tasks, in today's terms."""

from __future__ import annotations

from typing import Any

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


def _first_traits(name: str) -> dict[str, Any]:
    return {
        "training_only": [_TRAINING_ONLY[name]],
        "named_by": ["automaton"] if name == "automata" else [],
        "independent_errors": name != "automata",
        "hint_name": "key hints" if name in _AIDS else "hints",
    }
