"""Trains what one axis of a model's profile needs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from etils import epath

from atrpp_jax.analysis.loading import load_trial
from atrpp_jax.errors import InputError
from atrpp_jax.leaderboard import making
from atrpp_jax.leaderboard.protocol import OTHER_STATES, Protocol, Run
from atrpp_jax.leaderboard.scoring import AxisScores
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.registry import is_shipped
from atrpp_jax.running.placement import place
from atrpp_jax.running.preparation import prepare_jax
from atrpp_jax.running.resolve.overrides import Overridden
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.running.runner import run_trials

# Their chunks cost the most, with a decay for each channel or several writes for each token. With
# heads this small, a CPU takes 25 to 40% less time for `gated_deltanet2` token by token.
_FASTER_BY_TOKEN = ("kda", "gated_deltanet2", "deltaproduct")


@dataclasses.dataclass(frozen=True)
class AxisTraining:
    """One model on one axis."""

    protocol: Protocol
    model: Mapping[str, Any]  # `model.name` and any other fields of the model, by dotted name.
    flagged: Collection[str] = ()  # Those that flags have set. One that does nothing is refused.

    def first_trials(self) -> list[Trial]:
        """Those that depend on no score. Finding them refuses a model that cannot be built."""
        return self._trials(AxisScores(self.protocol, {}).needed())

    def train(self, workdir: epath.Path) -> None:
        """The search, any further rates that it asks for, and then the scored seeds. It resumes."""
        found = AxisScores(self.protocol, {})
        while found.missing():
            trials = self._trials(found.needed())
            run_trials(trials, workdir, with_notes=False)
            stored = list(map(load_trial, place(trials, workdir).values()))
            if failed := next((one for one in stored if not making.has_score(one)), None):
                problem = f"{failed.folder} has no score ({failed.record['error']})"
                raise InputError(f"{problem}; mend that, or leave its axis out of --axes")
            ended = making.matched_trials(self.protocol, stored)
            if not ended.keys() >= set(found.needed()):
                raise InputError(f"{workdir} holds trials of another state; use another --workdir")
            found = making.axis_scores(self.protocol, ended)
        if self.protocol.axis == "capacity" and self.protocol.seeds.search is not None:
            run_trials(self._at_each_state(found.scored()[0]), workdir, with_notes=False)

    def _at_each_state(self, run: Run) -> list[Trial]:
        """A state is left out if no width gives it, as with attention."""
        by_width: dict[int, Trial] = {}
        for share in (1, *OTHER_STATES):
            with contextlib.suppress(InputError):
                (trial,) = self._trials([run], match_target=round(share * self.protocol.state))
                by_width.setdefault(trial.model.width, trial)
        return list(by_width.values())

    def _trials(self, runs: Sequence[Run], **fields: Any) -> list[Trial]:
        config = self.protocol.config({**self._chunks(), **self.model, **fields}, runs)
        overrides = {path: value for path, value in self.model.items() if path in self.flagged}
        return resolve(Overridden(config, overrides), prepare_jax)

    def _chunks(self) -> dict[str, int]:
        """A user's mixer is left alone, since its chunks may be a part of what it computes."""
        pattern = ModelConfig(self.model["model.name"]).pattern
        is_ours = all(map(is_shipped, pattern))
        is_small = self.protocol.size == "small" and jax.default_backend() == "cpu"
        by_token = is_ours and is_small and any(name in _FASTER_BY_TOKEN for name in pattern)
        return {"model.chunk_size": 1} if by_token else {}
