"""Scores a causal language model of the `transformers` library on a task written as text."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
from collections.abc import Collection, Sequence

from atrpp_jax.errors import InputError
from atrpp_jax.progress import say
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.wording import FORMS
from experiments.command_line import (
    Parser,
    chosen_config,
    chosen_workdir,
    run_command,
    whole_number,
)

# A language model is far slower than one of ours, so only a flag can ask for more than these.
_MOST_EXAMPLES, _MOST_PAIRS = 64, 32


def main(flags: argparse.Namespace) -> int:
    """Stores a trial for each task of the config, and writes the report."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError("this needs PyTorch and transformers; install with the extra [torch]")
    from atrpp_jax.running.resolve.overrides import with_overrides
    from atrpp_jax.running.resolve.resolution import resolve

    file, config = chosen_config(flags)
    trials = resolve(with_overrides(config, {"train.climb": False}))  # Nothing is trained here.
    trials = with_fewer_examples(trials, flags.overrides)
    workdir = chosen_workdir(flags, file)

    import transformers  # These are slow to import.

    from atrpp_jax.experiment import report_on
    from atrpp_jax.pretrained.language_model import LanguageModel
    from atrpp_jax.running.pretrained_trials import score_tasks

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = LanguageModel(flags.model, flags.device)
    score_tasks(model, trials, workdir, flags.form, flags.shots)
    print(report_on(workdir))
    return 0


def with_fewer_examples(trials: Sequence[Trial], flagged: Collection[str]) -> list[Trial]:
    """Lowers each large count that no flag has set, and says so."""
    notes = []

    def lowered(field: str, count: int, most: int) -> int:
        if field in flagged or count <= most:
            return count
        notes.append(
            f"note: {field} is {most} here; for the config's, add --config.{field}={count}"
        )
        return most

    def smaller(trial: Trial) -> Trial:
        examples = lowered("eval.examples", trial.eval.examples, _MOST_EXAMPLES)
        sparse = trial.eval.sparse_examples
        if sparse:
            sparse = lowered("eval.sparse_examples", sparse, examples)
        pairs = lowered("signature.pairs", trial.signature.pairs, _MOST_PAIRS)
        return dataclasses.replace(
            trial,
            eval=dataclasses.replace(trial.eval, examples=examples, sparse_examples=sparse),
            signature=dataclasses.replace(trial.signature, pairs=pairs),
        )

    found = list(map(smaller, trials))
    for note in dict.fromkeys(notes):
        say(note)
    return found


def parser() -> Parser:
    """The command's flags."""
    parser = Parser(prog="python -m experiments.pretrained", description=__doc__)
    parser.add_config()
    parser.add_argument("--model", required=True, help="a name on the hub, or a folder")
    parser.add_argument("--workdir", help="where results go (default: runs/<config name>)")
    parser.add_argument("--form", choices=FORMS, default="symbols", help="default: symbols")
    parser.add_argument(
        "--shots", type=whole_number(0, 100), default=0, help="worked examples (default: 0)"
    )
    parser.add_argument("--device", default="cpu", help="PyTorch's name for it (default: cpu)")
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
