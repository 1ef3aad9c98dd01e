"""Study: do harder groups need deeper Transformers?

    python -m experiments.run --config=automata_depth:small

Small: Grid9, C2, D8 and S5 on 16 inputs, in about 15 minutes on 2 CPU cores. Full: the 19
automata and 16 depths of Liu et al., 6,080 trials and about 7e19 FLOPs.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import _studies

_PUBLISHED = (
    "Dyck", "Grid4", "Grid9", "C2", "C3", "C4", "C5", "C6", "C7", "C8", "C2xC2", "C2xC2xC2", "D6",
    "D8", "Q8", "A4", "A5", "S4", "S5",
)  # fmt: skip
_NOT_SOLVABLE = ("A5", "S5")


def get_config(size: str = "small") -> ConfigDict:
    """A sweep over automata and the Transformer's depth, and the circuits that simulate each."""
    config = _studies.automata(size)
    full = _studies.is_full(size)
    automata = _PUBLISHED if full else ("Grid9", "C2", "D8", "S5")
    trained = sweep.product(
        sweep.values("task.automaton", automata),
        sweep.values("model.layers", range(1, 17) if full else (1, 2, 4, 6)),
    )
    hand_set = [
        {"task.automaton": automaton, "model.name": circuit}
        for automaton in automata
        for circuit in _circuits(automaton)
    ]
    config.sweep = [*trained, *hand_set]
    return config


def _circuits(automaton: str) -> list[str]:
    circuits = ["log_depth"]
    if automaton not in _NOT_SOLVABLE:
        circuits.append("krohn_rhodes")
    if automaton.startswith("Grid"):
        circuits.append("boundary_detector")
    return circuits
