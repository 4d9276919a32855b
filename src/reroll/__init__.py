"""Make a language model better at your task by reinforcement learning, on one GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reroll.api import (
    chat,
    compare,
    countdown,
    doctor,
    evaluate,
    export,
    inspect,
    prefer,
    report,
    resume,
    score,
    serve_command,
    sft,
    split,
    train,
    train_reward_model,
)
from reroll.errors import InputError, RerollError, RewardError, StorageError
from reroll.records import Episode, Group
from reroll.runs.folder import Run
from reroll.studies.api import demo, quickstart, study

if TYPE_CHECKING:
    from reroll.algorithms.objective import LossInputs
    from reroll.training.policy import Policy

__version__ = "0.1.0"
__all__ = [
    "Episode",
    "Group",
    "InputError",
    "LossInputs",
    "Policy",
    "RerollError",
    "RewardError",
    "Run",
    "StorageError",
    "chat",
    "compare",
    "countdown",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "inspect",
    "prefer",
    "quickstart",
    "report",
    "resume",
    "score",
    "serve_command",
    "sft",
    "split",
    "study",
    "train",
    "train_reward_model",
]

# These import torch, which `reroll --help` must not, so each is imported when it is first asked for.
_MODULE_OF = {"LossInputs": "reroll.algorithms.objective", "Policy": "reroll.training.policy"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'reroll' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
