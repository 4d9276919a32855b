"""The data and the starting model of each task. Each function fills the folder that it is given."""

import json
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

import reroll
from recipes.studies.prepare import prepare_tiny
from reroll.models.tiny import write_tiny_model

Row = dict[str, Any]
HELD_OUT = 512


def _write(folder: Path, **parts: Iterable[Row]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def rising(folder: Path) -> None:
    vocabulary = {token: index for index, token in enumerate(["<e>", *"0123456789"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<e>").save_pretrained(
        folder / "model"
    )
    config = transformers.LlamaConfig(
        vocab_size=11, eos_token_id=0, bos_token_id=None, initializer_range=0.1,
        hidden_size=48, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    rows = [{"prompt": str(n * 37)} for n in range(264)]
    _write(folder, train=rows[:200], test=rows[200:])


def countdown(folder: Path, answers: str = "short") -> None:
    prepare_tiny(answers, folder, seed=0)
    (folder / "sft/model").rename(folder / "model")


def _digits(folder: Path, answer: Callable[[str], str]) -> list[Row]:
    """A new model, and questions about four digits. Returns the rows that neither RL nor the test has."""
    write_tiny_model(folder / "model", "0123456789=", [], width=48, layers=2, seed=0)
    numbers = (f"{number:04}" for number in random.Random(0).sample(range(10**4), 10**4))
    rows = [{"prompt": f"{number}=", "answer": answer(number)} for number in numbers]
    _write(folder, test=rows[:HELD_OUT], train=rows[HELD_OUT:4000])
    return rows[4000:]


def largest(folder: Path) -> None:
    _digits(folder, max)


def reward_model(folder: Path) -> None:
    """The answer is the smallest digit. A quarter of the reward model's labels are wrong."""
    draw, pairs = random.Random(0), []
    for row in _digits(folder, min):
        texts = [row["answer"], draw.choice(row["prompt"] + "0123456789=")]
        if texts[0] != texts[1]:
            chosen, rejected = texts if draw.random() > 0.25 else texts[::-1]
            pairs.append({"prompt": row["prompt"], "chosen": chosen, "rejected": rejected})
    schedule = {"updates": 600, "lr": 3e-3, "warmup_updates": 30, "save_every": 600}
    reroll.train_reward_model(
        model=folder / "model", data=pairs, out=folder / "judge", quiet=True, **schedule
    )


def guessing(folder: Path) -> None:
    write_tiny_model(folder / "model", "1234567+-?", [], width=48, layers=2, seed=0)
    rows = [{"prompt": "?", "secret": digit} for digit in "1234567"]
    _write(folder, train=rows, test=rows * 8)


def sums(folder: Path) -> None:
    """A model that has had too little SFT on adding two numbers of two digits."""
    terms = (divmod(number, 100) for number in random.Random(0).sample(range(10**4), 10**4))
    rows = [{"prompt": f"{a:02}+{b:02}=", "answer": f"{a + b:03}"} for a, b in terms]
    _write(folder, test=rows[:HELD_OUT], train=rows[HELD_OUT:4000])
    write_tiny_model(folder / "new", "0123456789+=", [], width=48, layers=2, seed=0)
    _teach(folder, rows[4000:], updates=800, warmup_updates=30)


def reversal(folder: Path) -> None:
    """A model that has had too little SFT on writing four digits backwards."""
    rows = _digits(folder, lambda digits: digits[::-1])
    (folder / "model").rename(folder / "new")
    _teach(folder, rows, updates=80)


def _teach(folder: Path, rows: list[Row], **schedule: int) -> None:
    shown = [{"prompt": row["prompt"], "completion": row["answer"]} for row in rows]
    options = {"lr": 5e-3, "save_every": 800, "holdout": 0, "quiet": True, **schedule}
    reroll.sft(model=folder / "new", data=shown, out=folder / "sft", **options).model.rename(folder / "model")


def lengths(folder: Path) -> None:
    write_tiny_model(folder / "model", "123456789abcdef", [], width=32, layers=3, seed=0)
    rows = [{"prompt": f"{a}{b}{n}", "wanted": n} for n in range(1, 10) for a in "abcdef" for b in "abcdef"]
    random.Random(0).shuffle(rows)
    _write(folder, train=rows[64:], test=rows[:64])
