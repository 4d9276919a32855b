"""The default in bf16 beside fp32, on long completions. Repeating the command goes on where it stopped.

python -m benchmarks.learning.pretrained.bf16

SmolLM2-135M-Instruct tells a story of up to 128 tokens, and is paid for short words. Nothing but the precision is set.
"""

import argparse
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.learning.figures import table
from benchmarks.learning.pretrained import problems, trials
from benchmarks.learning.pretrained.tasks import SMOLLM, Task
from benchmarks.learning.pretrained.trials import Result

SEED = 1
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class ProductsThroughFp32(TorchDispatchMode):
    """Multiplies bf16 matrices in fp32, and rounds the result. A card rounds alike, and many CPUs are far faster so."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if operator in _PRODUCTS and args[0].dtype == torch.bfloat16:
            result: Tensor = operator(*(matrix.float() for matrix in args), **(kwargs or {}))
            return result.bfloat16()
        return operator(*args, **(kwargs or {}))


def stories() -> list[problems.Row]:
    requests = [f"Tell a long story about the {word}." for word in problems.ANIMALS + problems.THINGS]
    return [{"prompt": [{"role": "user", "content": request}]} for request in requests]


def short_words(completions: list[list[dict[str, str]]]) -> list[float]:
    """Return each reply's count of different words of up to four letters, in hundreds."""
    replies = [reply["content"].lower() for (reply,) in completions]
    return [len(set(re.findall(r"\b[a-z]{1,4}\b", reply))) / 100 for reply in replies]


_OPTIONS = {"model": SMOLLM, "lora_rank": 16, "reward": short_words, "max_new_tokens": 128}
TASK = Task("stories", stories, _OPTIONS | {"prompts_per_round": 2}, rounds=4, rates=(), held_out=12)


def run_in(precision: str, folder: Path) -> Result:
    is_emulated = precision == "bf16" and not torch.cuda.is_available()
    with ProductsThroughFp32() if is_emulated else nullcontext():
        return trials.stored(folder, TASK, precision, {"precision": precision}, SEED, [0, TASK.rounds])


def table_row(precision: str, result: Result) -> list[object]:
    last_updates = {line["round"]: line for line in result["metrics"]}.values()
    before, after = result["points"]
    return [
        precision,
        ", ".join(f"{line['completion_length']:.0f}" for line in last_updates),
        ", ".join(str(line["inner_step"] + 1) for line in last_updates),
        ", ".join(f"{line['lr']:.1e}" for line in last_updates),
        ", ".join(f"{line['reward']:.2f}" for line in last_updates),
        f"{before['score']:.2f} to {after['score']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/pretrained"))
    folder = parser.parse_args().out
    rows = [table_row(precision, run_in(precision, folder)) for precision in ("fp32", "bf16")]
    print(table(["Precision", "Tokens, by round", "Reuse", "Rate", "Reward", "Greedy, held out"], rows))


if __name__ == "__main__":
    main()
