"""What formats 1 and 2 stored of models and of their optimiser, in today's terms.

In those formats a mixer had our aids to learning unless its option `published` was set, and `muon`
was whatever Optax's `scale_by_muon` did.
"""

from __future__ import annotations

from typing import Any

_WITH_AIDS = ("mamba", "mamba2", "based", "deltanet", "gated_deltanet", "gla", "kda",
              "deltaproduct")  # fmt: skip


def update(config: dict[str, Any], record: dict[str, Any]) -> None:
    """Changes a stored config in place. `record` has its trial's `own_mixers` and `versions`."""
    model, train = config["model"], config["train"]
    if "outside" in record:
        return
    # A circuit has no steps, and only the default in `optimizer`.
    if train["optimizer"] == "muon" and train["steps"]:
        was_scaled = record.get("versions", {}).get("optax") == "0.2.6"  # The oldest admitted.
        train["optimizer"] = "muon_debiased" if was_scaled else "muon_unscaled"

    pattern = {name.strip() for name in model["name"].split("+")}
    for name in sorted(pattern.intersection(_WITH_AIDS) - set(record["own_mixers"])):
        options = model.setdefault("mixers", {}).pop(name, {})
        if options := _options(name, options, model.get("canon", "")):
            model["mixers"][name] = options
        # Those of a shipped mixer follow from the config.
        for field in list(record.get("options", ())):
            if field.startswith(f"model.mixers.{name}."):
                del record["options"][field]


def _options(name: str, stored: dict[str, Any], canon: str) -> dict[str, Any]:
    """Those under which the mixer starts and computes as it did. Defaults are left out."""
    options = dict(stored)
    if not options.pop("published", False):
        return {**options, "tuned": True}

    # `published` fell short of the published layer in these ways.
    if name == "mamba":
        options["spaced_steps"] = True
    if name == "gated_deltanet":
        options["least_rate"] = 1.0
    if name == "deltaproduct" and options.pop("forgets", True):
        options |= {"forgets": True, "least_rate": 1.0}
    if name == "gla" and "B" in canon:
        options["canon_b"] = False
    return options
