"""The parts of the docs' pages that are drawn from the code: causes, commands, spec keys and the action's inputs."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import typer
import yaml

from detaudit.causes.table import CAUSES
from detaudit.cli.help import Heading
from detaudit.cli.main import app
from detaudit.spec.model import KEYS
from detaudit.spec.rules import misfit
from tools.schemas import spec_schema

ROOT = Path(__file__).parents[1]

# These keys of a spec are explained in a section of their own, on the same page unless another is named.
_SECTIONS = {
    "model": "#the-model-file",
    "weights": "#weights",
    "inputs": "#inputs",
    "keyword_inputs": "#inputs",
    "loop": "#loops",
    "targets": "#losses",
    "loss": "#losses",
    "optimizer": "#optimizers",
    "attack": "#attacks",
    "flags": "#backend-flags",
    "step_on": "programs.md#steps-and-phases",
    "depth": "programs.md#depths",
    "budget": "programs.md#audits-that-end-early",
    "restore_files": "files.md",
    "keep_outputs": "files.md#keeping-what-the-runs-wrote",
    "keep_limit": "files.md#originals",
    "allow_uploads": "uploads.md",
    "vary": "vary.md",
    "atol": "gating.md#tolerances",
    "allow": "gating.md#the-allow-list",
    "baseline": "gating.md#baselines",
    "forecast": "ops.md#which-gpu",
    "fix": "causes.md#what---fix-tries",
}
_MOST_CHOICES = 8  # A longer list of choices is left to the key's own section.


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_row(header), "|---" * len(header) + "|"]
    lines += [_row(cells) for cells in rows]
    return "\n".join(lines)


def _row(cells: Sequence[str]) -> str:
    escaped = [cell.replace("|", "\\|") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:].removesuffix(".") + "."


def _causes_in_brief() -> str:
    return _table(["Cause", "Meaning"], [(f"`{cause}`", _sentence(row.meaning)) for cause, row in CAUSES.items()])


def _causes() -> str:
    paragraphs: list[str] = []
    for cause, row in CAUSES.items():
        paragraphs += [
            f"### `{cause}`",
            f"{_sentence(row.meaning)} {row.mechanism}",
            f"- **How it is established:** {row.evidence}\n- **What to do:** {row.advice}",
        ]
    return "\n\n".join(paragraphs)


def _click_commands() -> dict[str, Any]:
    group: Any = typer.main.get_command(app)
    return dict(group.commands)


def _commands() -> str:
    rows = []
    for name, command in _click_commands().items():
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        usage = " ".join(["detaudit", name, *arguments])
        rows.append((f"`{usage}`", " ".join(command.help.split())))
    return _table(["Command", "What it does"], rows)


def _options() -> str:
    """Return a table for each heading of --help. Commands share a row if the option has the same help in them."""
    commands_of: dict[tuple[Heading, str, str], list[str]] = {}
    for name, command in _click_commands().items():
        for option in command.params:
            if option.param_type_name == "option":
                commands_of.setdefault((option.rich_help_panel, _usage(option), option.help), []).append(name)

    parts: list[str] = []
    for heading in Heading:
        rows = [
            (usage, ", ".join(names), text) for (panel, usage, text), names in commands_of.items() if panel == heading
        ]
        if rows:
            parts += [f"### {heading}", _table(["Option", "Commands", "Meaning"], rows)]
    return "\n\n".join(parts)


def _usage(option: Any) -> str:
    value = f" {option.metavar}" if option.metavar else ""
    return ", ".join(f"`{flag}{value}`" for flag in [*option.opts, *option.secondary_opts])


def _spec_keys(*, only_for_models: bool) -> str:
    properties = spec_schema()["properties"]
    rows = []
    for key in KEYS:
        is_refused_for_scripts = misfit(key, {"script": "train.py"}) is not None
        if is_refused_for_scripts == only_for_models:
            name = f"[`{key}`]({_SECTIONS[key]})" if key in _SECTIONS else f"`{key}`"
            rows.append((name, _default(properties[key]), _meaning(properties[key])))
    return _table(["Key", "Default", "Meaning"], rows)


def _default(schema: dict[str, Any]) -> str:
    value = schema.get("default")
    if value is None or value == []:
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _meaning(schema: dict[str, Any]) -> str:
    """Return the key's description, or that of the mapping which it holds, followed by its choices."""
    description = schema.get("description", "")
    choices: list[str] = []
    for alternative in [schema, *schema.get("anyOf", [])]:
        choices += alternative.get("enum", [])
        if "$ref" in alternative and not description:
            description = spec_schema()["$defs"][alternative["$ref"].rpartition("/")[2]]["description"]
    if 1 < len(choices) <= _MOST_CHOICES:
        return f"{description} One of {', '.join(f'`{choice}`' for choice in choices)}."
    return str(description)


def _action() -> str:
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    inputs = [(f"`{name}`", _default(entry), entry["description"]) for name, entry in action["inputs"].items()]
    outputs = [(f"`{name}`", entry["description"]) for name, entry in action["outputs"].items()]
    return _table(["Input", "Default", "Meaning"], inputs) + "\n\n" + _table(["Output", "Meaning"], outputs)


BLOCKS: dict[str, Callable[[], str]] = {
    "causes in brief": _causes_in_brief,
    "causes": _causes,
    "commands": _commands,
    "options": _options,
    "keys of every audit": partial(_spec_keys, only_for_models=False),
    "keys of a model": partial(_spec_keys, only_for_models=True),
    "inputs and outputs of the action": _action,
}
