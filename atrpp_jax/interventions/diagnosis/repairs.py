"""Tries each repair that the task and the model allow, and its control."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from atrpp_jax.interventions.diagnosis import edits, shares
from atrpp_jax.interventions.diagnosis.cases import Cases
from atrpp_jax.interventions.diagnosis.edited_model import EditedModel, Rows
from atrpp_jax.interventions.diagnosis.reading import ONLY_STALE
from atrpp_jax.interventions.diagnosis.shares import Answers
from atrpp_jax.interventions.protocol import REPAIR_FROM, REPAIRS_TIE_WITHIN

Repair = dict[str, Any]  # One row of a diagnosis.

_SHARPNESSES = (2.0, 8.0, 64.0)
_LAGS = (0, 1)


def try_repairs(model: EditedModel, cases: Cases, on_pass: Callable[[], object]) -> list[Repair]:
    """A row for each. `on_pass` is called after each pass over the cases."""
    trying = _Repairs(model, cases, on_pass)
    found = list(trying.of_tokens()) if trying.knows_records else []
    if not found:
        trying.run()  # It finds the attention layers.
    return [*found, *(trying.of_attention() if model.attention_layers else ())]


class _Repairs:
    def __init__(self, model: EditedModel, cases: Cases, on_pass: Callable[[], object]) -> None:
        self.model, self.cases, self.on_pass = model, cases, on_pass
        self.knows_records = any(case.needed for case in cases.each)
        tokens = np.stack([case.tokens for case in cases.each])
        self.rows = Rows(tokens, np.array([case.position for case in cases.each]))

    def run(self, **changes: Any) -> Answers:
        answers = self.model.answers(self.rows._replace(**changes))
        self.on_pass()
        return answers

    def of_tokens(self) -> Iterator[Repair]:
        each = self.cases.each
        moved, control = (
            self.run(
                tokens=np.stack([edits.moved(x, n % 2 == 0, sham) for n, x in enumerate(each)])
            )
            for sham in (False, True)
        )
        yield self.row("forgets", "", moved, control)

        yield self.blanking()

        for hops_left in range(max(map(edits.hops_of, each))):
            handed, control = (
                self.run(tokens=np.stack([edits.handed_on(x, hops_left, sham) for x in each]))
                for sham in (False, True)
            )
            yield self.row(f"hop {hops_left + 1}", "", handed, control)

    def blanking(self) -> Repair:
        """If the stale records alone do nearly as much, it fails to overwrite, and has room."""

        def tried(only_stale: bool) -> Repair:
            def run(lag: int, sham: bool = False) -> Answers:
                each = self.cases.each
                return self.run(is_blank=[edits.blanks(x, lag, only_stale, sham) for x in each])

            lag, blanked = self.best({lag: run(lag) for lag in _LAGS})
            setting = ONLY_STALE if only_stale else f"lag {lag}"
            return self.row("interference", setting, blanked, run(lag, sham=True))

        of_all = tried(only_stale=False)
        if not any(case.needed and len(case.needed.stale) for case in self.cases.each):
            return of_all
        of_stale = tried(only_stale=True)
        is_enough = of_stale["share"] >= max(REPAIR_FROM, of_all["share"] - REPAIRS_TIE_WITHIN)
        return of_stale if is_enough else of_all

    def of_attention(self) -> Iterator[Repair]:
        sharpness, sharpened = self.best({x: self.run(sharpness=x) for x in _SHARPNESSES})
        softened = self.run(sharpness=1 / sharpness)
        dilution = self.row("dilution", f"scores times {sharpness:g}", sharpened, softened)
        yield dilution
        if not self.knows_records:
            return

        with_answers = list(zip(self.cases.each, self.cases.right, strict=True))
        needed, decoy = (
            [edits.token_to_read(*x, sham) for x in with_answers] for sham in (False, True)
        )
        layers = range(self.model.attention_layers)
        layer, pointed = self.best({x: self.run(layer=x, target=needed) for x in layers})
        beyond = sharpened if dilution["share"] > 0 else None
        setting, control = f"attention layer {layer}", self.run(layer=layer, target=decoy)
        yield self.row("misdirected", setting, pointed, control, beyond)

    def best(self, by_setting: dict[Any, Answers]) -> tuple[Any, Answers]:
        return max(by_setting.items(), key=lambda item: shares.share(self.cases, item[1]))

    def row(
        self,
        name: str,
        setting: str,
        repaired: Answers,
        control: Answers,
        beyond: Answers | None = None,
    ) -> Repair:
        low, high = shares.share_interval(self.cases, repaired, beyond)
        return {
            "repair": name,
            "setting": setting,
            "share": shares.share(self.cases, repaired, beyond),
            "low": low,
            "high": high,
            "control": shares.fall_in_errors(self.cases, control),
        }
