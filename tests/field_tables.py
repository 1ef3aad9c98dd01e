"""The docs' tables of fields, from the settings' own rules. Running this module writes them."""

from pathlib import Path

from atrpp_jax import dotted
from atrpp_jax.models.mixer import mixer_options
from atrpp_jax.models.registry import SHIPPED
from atrpp_jax.running.resolve.trials import SeededSettings
from atrpp_jax.settings import SHARED
from atrpp_jax.tasks.registry import SHIPPED_TASKS, task_options

PAGE = Path(__file__).parents[1] / "docs/reference/fields.md"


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
            f"## {title}",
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


def page():
    return PAGE.read_text().partition("\n## ")[0] + field_tables()


if __name__ == "__main__":
    PAGE.write_text(page())
