"""The parts of the docs that come from the code. `python -m tests.reference_pages` writes them."""

import inspect
import re
import textwrap
from pathlib import Path

import atrpp_jax
from atrpp_jax import dotted
from atrpp_jax.analysis.choice import Choice
from atrpp_jax.analysis.results import Results
from atrpp_jax.interventions.inspector.subspaces import Subspace
from atrpp_jax.models.mixer import mixer_options
from atrpp_jax.models.registry import SHIPPED
from atrpp_jax.running.resolve.trials import SeededSettings
from atrpp_jax.running.trained import TrainedModel
from atrpp_jax.settings import SHARED
from atrpp_jax.tasks.base import HOOKS, Details, Example, PairBatch, Split, Subset, Tokens
from atrpp_jax.tasks.registry import SHIPPED_TASKS, task_options

DOCS = Path(__file__).parents[1] / "docs"

SECTIONS = {
    "Running": ("default_config", "run", "evaluate", "InputError", "read_table"),
    "Your own code": (
        "Mixer",
        "register_mixer",
        "from_torch",
        "from_nnx",
        "from_equinox",
        "Site",
        "Task",
        "register_task",
        "option",
        "aid",
        "Ladder",
        "Lookups",
        "Needed",
        "Variable",
        "Machine",
    ),
    "Types in `atrpp_jax.tasks.base`": (Tokens, Split, Details, Example, Subset, PairBatch),
    "Opening results": ("load", Results, "load_model", TrainedModel, "over_training"),
    "Patching": ("Pairs", "attribution", "Inspector", "At", Subspace, "patch_module"),
}
MEMBERS = {
    "Mixer": ("check_options", "check"),
    "Task": HOOKS,
    "Results": (
        "table",
        "breakdown",
        "certificates",
        "diagnoses",
        "curves",
        "folders",
        "signatures",
        "attributions",
        "select",
        "by_protocol",
    ),
    "TrainedModel": ("sites", "pairs", "patch", "encode", "attention_maps"),
    "Inspector": (
        "activations",
        "intervene",
        "ablate",
        "patch_heads",
        "patch_paths",
        "find_subspace",
    ),
    "Choice": ("table", "results", "to_latex", "to_markdown"),
}
MODULES = {
    "stats": (
        "best",
        Choice,
        "summary",
        "signature_summary",
        "stability",
        "divergence",
        "similarity",
        "reference_similarity",
        "clusters",
        "permutation_test",
        "predict_ood",
    ),
    "plots": atrpp_jax.plots.__all__,
    "sweep": ("values", "product", "zip", "random", "uniform", "log_uniform", "choice"),
}


def field_tables():
    """Each group of the config, each shipped mixer and each shipped task."""
    groups = {}
    for name, value, field in dotted.walk(SeededSettings()):
        title = name.partition(".")[0] if "." in name else "Top level"
        groups.setdefault(title, []).append((name, value, field.metadata))
    for name, kind in SHIPPED.items():
        if options := mixer_options(kind):
            groups[f"Mixer {name}"] = rows_of(options, f"model.mixers.{name}.")
    for name, kind in SHIPPED_TASKS.items():
        groups[f"Task {name}"] = rows_of(task_options(kind), "task.")
    lines = []
    for title, fields in groups.items():
        lines += [
            "",
            f"### {title}",
            "",
            "| Field | Default | Values | Meaning |",
            "|---|---|---|---|",
        ]
        for name, default, rules in fields:
            limits = [
                f"{word} {rules[key]:,}"
                for word, key in (("from", "minimum"), ("to", "maximum"))
                if rules[key] is not None
            ]
            allowed = ", ".join(filter(None, rules["choices"] or ())) or " ".join(limits)
            shown = f"model.{name.rpartition('.')[2]}" if default is SHARED else repr(default)
            lines.append(f"| `{name}` | `{shown}` | {allowed} | {rules['meaning']} |")
    return "\n".join(lines) + "\n"


def rows_of(options, prefix):
    return [(prefix + name, option.default, option.rules) for name, option in options.items()]


def api_entries():
    """Each public name, with its signature and its docstring."""
    parts = []
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(entry(atrpp_jax, name) for name in names)]
    for module, names in MODULES.items():
        parts += [f"## atrpp_jax.{module}", *(entry(getattr(atrpp_jax, module), x) for x in names)]
    return "\n" + "\n\n".join(parts) + "\n"


def entry(module, name):
    value = getattr(module, name) if isinstance(name, str) else name
    name = value.__name__
    parts = [f"### {name}", *([] if inspect.isclass(value) else [f"`{call(name, value)}`"])]
    parts.append(markdown(inspect.getdoc(value)))
    for member_name in MEMBERS.get(name, ()):
        member = inspect.getattr_static(value, member_name, None)
        if inspect.isroutine(getattr(value, member_name, None)) and not hasattr(member, "func"):
            member = getattr(value, member_name)
            parts.append(f"**`{call(member_name, member)}`** {markdown(inspect.getdoc(member))}")
        elif isinstance(member, property) or hasattr(member, "func"):
            parts.append(f"**`{member_name}`** {markdown(inspect.getdoc(member))}")
    return "\n\n".join(parts)


def call(name, function):
    """The signature, without types."""
    signature = inspect.signature(function)
    plain = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}"


def markdown(docstring):
    """Lists for the sections of a docstring, and fences for its examples and formulas."""
    text, prompt, example = docstring.partition(">>>")
    paragraphs = []
    for paragraph in text.strip().split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading in ("Args:", "Attributes:"):
            paragraph = re.sub(r"(?m)^(\S+): ", r"- `\1`: ", textwrap.dedent(body))
        elif heading in ("Returns:", "Raises:"):
            paragraph = f"{heading} {textwrap.dedent(body)}"
        elif paragraph.startswith("    "):
            paragraph = f"```text\n{textwrap.dedent(paragraph)}\n```"
        paragraphs.append(paragraph)
    if prompt:
        paragraphs.append(f"```pycon\n>>>{example}\n```")
    return "\n\n".join(paragraphs)


# By page: the text after which the drawn part starts, and that part.
PAGES = {"config.md": ("\n### ", field_tables), "api.md": ("\n## ", api_entries)}


def page(name):
    start, drawn = PAGES[name]
    return (DOCS / name).read_text().partition(start)[0] + drawn()


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(page(name))
