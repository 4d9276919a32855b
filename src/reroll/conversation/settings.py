"""How chats are written out for a model. The settings travel with the model that was trained on them."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reroll.data.readers.decoding import read_text
from reroll.errors import InputError, excerpt

SETTINGS_FILE = "reroll_chat.json"
# This writes a chat as `User: ...` and `Assistant: ...`, for a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{{ 'Tools: ' ~ tools | tojson ~ '\\n\\n' if tools else '' }}"
    "{% for message in messages %}{{ '' if loop.first else '\\n\\n' }}{{ message.role | capitalize }}: "
    "{{ '<think>' ~ message.reasoning_content ~ '</think>' if message.reasoning_content else '' }}"
    "{{ message.content | trim }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '' }}{% endfor %}"
    "{{ '\\n\\nAssistant:' if add_generation_prompt else '' }}"
)


@dataclass(frozen=True)
class ChatConfig:
    """What the user asked for. None leaves a saved setting as it is."""

    chat: bool | None
    system_prompt: str | None
    chat_template: str | None
    chat_template_kwargs: dict[str, Any] | None


@dataclass(frozen=True)
class ChatSettings:
    """The chat settings that are in force, which are saved beside a trained model."""

    wrap_plain_prompts: bool = False
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(
        default_factory=dict
    )  # An export has those of its run, such as `temperature`.

    @classmethod
    def read(cls, path: Path) -> "ChatSettings":
        """Read the settings from a model's file of them."""
        try:
            saved = json.loads(path.read_bytes())
            return cls(
                saved["wrap_plain_prompts"],
                saved["system_prompt"],
                saved["template_kwargs"],
                dict(saved.get("sampling", {})),
            )
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{path} is damaged. Delete it, and pass the chat options again.") from None

    def overridden_by(self, config: ChatConfig) -> "ChatSettings":
        """Return these settings with the user's options put in their place, wherever the user gave one."""
        if config.chat is not None:
            wrap_plain_prompts = config.chat
        else:
            # An option that only a chat can use implies that prompts are chats.
            has_chat_option = bool(
                config.system_prompt or config.chat_template or config.chat_template_kwargs
            )
            wrap_plain_prompts = self.wrap_plain_prompts or has_chat_option
        return replace(
            self,
            wrap_plain_prompts=wrap_plain_prompts,
            system_prompt=self.system_prompt if config.system_prompt is None else config.system_prompt,
            template_kwargs=self.template_kwargs | (config.chat_template_kwargs or {}),
            sampling={},  # A model that is trained further has been sampled otherwise.
        )

    def save(self, folder: Path) -> None:
        """Write the settings in a model's folder."""
        saved = {
            "wrap_plain_prompts": self.wrap_plain_prompts,
            "system_prompt": self.system_prompt,
            "template_kwargs": self.template_kwargs,
        }
        if self.sampling:
            saved["sampling"] = self.sampling
        (folder / SETTINGS_FILE).write_text(json.dumps(saved, indent=2), encoding="utf-8")


def read_template(value: str) -> str:
    """Return the Jinja template that the option `chat_template` gives: `plain`, a file, or the template itself."""
    if value == "plain":
        return PLAIN_TEMPLATE
    template = read_text(value) if os.path.isfile(value) else value
    if "messages" not in template or "{" not in template:
        raise InputError(
            f"chat_template: {excerpt(value)} is no Jinja template over `messages`, and no file that holds one. "
            "Check the path, or pass `plain`."
        )
    return template
