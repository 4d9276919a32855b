"""The part of a model card that says how to prompt and sample the model, as it was in training."""

import json
import re
from typing import Any

from reroll.runs.folder import Run
from reroll.terminal import printable

_SAMPLING_OPTIONS = ("temperature", "max_new_tokens", "stop")


def sampling_of(run: Run) -> dict[str, Any]:
    """Return the settings with which a run sampled in training. Only RL has any."""
    if run.info["command"] != "train":
        return {}
    options = run.info["options"]
    return {name: options[name] for name in _SAMPLING_OPTIONS if options.get(name)}


def usage_section(run: Run) -> list[str]:
    """Return the card's lines on the prompts' form and on sampling, for the run or else for each of its tasks."""
    lines = ["## Using it\n"]
    if "tasks" in run.info:
        for task, described in run.info["tasks"].items():
            own_options = run.info["options"]["tasks"][task]
            lines.append(f"For the task {_as_json(task)}:\n")
            lines += _prompt_lines(described["chat"], run.info["options"] | own_options)
    elif "chat" in run.info:  # Runs of format version 1 did not record it.
        lines += _prompt_lines(run.info["chat"], run.info["options"])

    sampling = sampling_of(run)
    if sampling:
        settings = ", ".join(f"`{name}` {_as_json(value)}" for name, value in sampling.items())
        lines.append(f"It was sampled with {settings}, and with no top-k, top-p or repetition penalty.\n")
    return lines if len(lines) > 1 else []


def _prompt_lines(chat: dict[str, Any], options: dict[str, Any]) -> list[str]:
    """Return the lines on how prompts were written out: as chats or plain, and with what around them."""
    if chat["is_chat"]:
        lines = ["It was trained on chats, through its chat template.\n"]
    else:
        lines = ["It was trained on plain text, with no chat template.\n"]
    if chat["system_prompt"]:
        lines += ["Give it this system prompt:\n", _as_block(chat["system_prompt"])]
    if chat["template_kwargs"]:
        lines.append(f"Pass {_as_json(chat['template_kwargs'])} to the template.\n")
    if options.get("prompt_template"):
        lines += ["Each prompt had this form:\n", _as_block(options["prompt_template"])]
    return lines


def _as_block(text: str) -> str:
    """Show a text as a block of Markdown code, whose fence nothing in the text can close."""
    fence = "```" + _longest_backticks(text)
    return f"{fence}text\n{printable(text)}\n{fence}\n"


def _as_json(value: Any) -> str:
    """Show a value as JSON, in Markdown code."""
    escaped = json.dumps(value).replace("`", "\\u0060")
    return f"`{escaped}`"


def _longest_backticks(text: str) -> str:
    return max(re.findall(r"`+", text), key=len, default="")
