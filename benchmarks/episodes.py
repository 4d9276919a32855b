"""Episodes of several turns: python -m benchmarks.episodes [waiting] [trl] [agent]

- `waiting` measures what slow tools add to an update.
- `trl` measures an update against TRL's.
- `agent` measures the same episodes through `agent=` and through `tools=`.

The model is made to write fixed turns, so that both sides of a comparison do the same work. The turns differ between
episodes, so that none is run once for two.
"""

import argparse
import json
import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from itertools import count
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import transformers

import reroll
from benchmarks.measuring import Laps, hardware, in_new_process, print_table
from benchmarks.workloads import KL_COEF, LR, PYTHIA, varied_reward
from reroll.rollouts.runner import EpisodeRunner
from reroll.rollouts.task import Task
from reroll.sampling.engine import model_runner
from reroll.sampling.rows import DecodeRow
from reroll.sampling.stopping import StopCriteria
from reroll.training.update.optimizer import Optimizer

CALLS = 3  # in an episode, which then takes one more turn to answer
GROUP_SIZE = 8
UPDATES = 3  # The first is the warm-up.
MAX_NEW_TOKENS = 512
_SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def _tool(seconds: float) -> Callable[[int], str]:
    """Return a tool that takes this long to reply."""

    def look_up(number: int) -> str:
        """Look a number up.

        Args:
            number: Any.
        """
        time.sleep(seconds)
        return f"{number} is found on page {number * 7}."

    return look_up


def _agent(tool: Callable[[int], str]) -> Callable[..., Any]:
    """Return a plain agent on the OpenAI client, which calls `tool` for as long as the model asks for it."""
    schemas = [transformers.utils.get_json_schema(tool)]

    async def solve(client: Any, prompt: list[dict[str, Any]]) -> float:
        messages = list(prompt)
        while True:
            reply = await client.chat.completions.create(model="policy", messages=messages, tools=schemas)
            message = reply.choices[0].message
            if not message.tool_calls:
                return 0.0
            messages.append(message)
            for call in message.tool_calls:
                result = tool(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return solve


def _write_model(folder: str, **shape: int) -> str:
    """Save a random model of Pythia-70M's shape, but for `shape`, with Qwen3's chat template. Returns the folder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(PYTHIA)
    tokenizer.chat_template = (resources.files("trl") / "chat_templates/qwen3.jinja").read_text()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    config = transformers.AutoConfig.from_pretrained(PYTHIA, eos_token_id=tokenizer.eos_token_id, **shape)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _turn(tokenizer: Any, episode: int, turn: int) -> list[int]:
    """Return the tokens of an episode's turn: a few words, and in all but the last turn a call with its number."""
    rng = random.Random(episode * 10 + turn)
    text = " ".join(rng.choices(["so", "let", "me", "look", "at", "it", "now"], k=rng.randint(3, 12)))
    if turn < CALLS:
        text += f'\n<tool_call>\n{{"name": "look_up", "arguments": {{"number": {episode}}}}}\n</tool_call>'
    return tokenizer.encode(text + "<|im_end|>")


def _rows(prompts: int) -> list[dict[str, Any]]:
    return [{"prompt": [{"role": "user", "content": f"Where is number {n}?"}]} for n in range(prompts)]


class _Script:
    """Puts an episode's fixed turns in place of what our sampler draws. It tells the episode from a row's text."""

    def __init__(self, model: str) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self._started: Counter[int] = Counter()  # the number of episodes of each prompt so far
        self._turns: dict[DecodeRow, list[int]] = {}  # what each row is writing

    def in_place_of_draws(self) -> Any:
        """Return a context within which every row writes its script, at the full cost of drawing."""
        append = StopCriteria.append

        def append_scripted(criteria: StopCriteria, row: DecodeRow, _: list[int], logp: list[float]) -> bool:
            position = len(row.ids) - row.turn_start
            if position == 0:
                self._turns[row] = self._next_turn(row)
            return append(criteria, row, [self._turns[row][position]], logp[:1])

        return patch.object(StopCriteria, "append", append_scripted)

    def _next_turn(self, row: DecodeRow) -> list[int]:
        """Return the turn that follows a row's tokens. Each earlier call in them has the episode's number."""
        text = self._tokenizer.decode(row.prompt.ids + row.ids)
        earlier_calls = re.findall(r'"number": (\d+)', text)
        if earlier_calls:
            return _turn(self._tokenizer, int(earlier_calls[0]), turn=len(earlier_calls))

        prompt = int(re.findall(r"Where is number (\d+)", text)[0])
        place_in_group = self._started[prompt] % GROUP_SIZE
        self._started[prompt] += 1
        return _turn(self._tokenizer, prompt * GROUP_SIZE + place_in_group, turn=0)


def run_ours(model: str, prompts: int, seconds: float) -> dict[str, float]:
    """Train with a tool that takes `seconds`, and return an update's median time and an episode's mean length."""
    laps = Laps()
    laps.watch(Optimizer, "step", "step", ends_lap=True)
    with tempfile.TemporaryDirectory() as out, _Script(model).in_place_of_draws():
        run = reroll.train(
            model=model,
            data=_rows(prompts),
            reward=varied_reward,
            tools=[_tool(seconds)],
            out=out,
            device="cpu",
            prompts_per_round=prompts,
            group_size=GROUP_SIZE,
            max_new_tokens=MAX_NEW_TOKENS,
            updates=UPDATES,
            reuse=1,
            lr=LR,
            kl_coef=KL_COEF,
            quiet=True,
        )
        metrics = run.metrics[1:]
    assert all(line["tool_calls"] == CALLS and not line["tool_errors"] for line in metrics)
    return {"seconds": _median_seconds(laps), "tokens": metrics[0]["completion_length"]}


def run_theirs(model: str, prompts: int) -> dict[str, float]:
    """Train with TRL on the same turns, and return an update's median time and an episode's mean length."""
    import trl
    from datasets import Dataset

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    _script_generate(tokenizer)
    laps = Laps()
    laps.watch(torch.optim.AdamW, "step", "step", ends_lap=True)
    with tempfile.TemporaryDirectory() as out:
        arguments = trl.GRPOConfig(
            output_dir=out,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=prompts * GROUP_SIZE // 2,
            max_steps=UPDATES,
            learning_rate=LR,
            beta=KL_COEF,
            num_generations=GROUP_SIZE,
            max_completion_length=MAX_NEW_TOKENS,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            logging_steps=1,
        )
        data = Dataset.from_list(_rows(prompts))
        trainer = trl.GRPOTrainer(
            model, varied_reward, arguments, data, processing_class=tokenizer, tools=[_tool(0)]
        )
        trainer.train()
    mean_length = trainer.state.log_history[0]["completions/mean_length"]
    return {"seconds": _median_seconds(laps), "tokens": mean_length}


def _script_generate(tokenizer: Any) -> None:
    """Make each call of transformers' `generate` write the episodes' next turns."""
    calls = count()
    generate = transformers.GenerationMixin.generate

    def generate_scripted(module: Any, *, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        turn = next(calls) % (CALLS + 1)
        scripts = [_turn(tokenizer, episode, turn) for episode in range(len(input_ids))]

        def force(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            position = ids.shape[1] - input_ids.shape[1]
            wanted = [script[min(position, len(script) - 1)] for script in scripts]
            return logits.scatter_(1, torch.tensor(wanted)[:, None], 1e9)

        return generate(module, input_ids=input_ids, logits_processor=[force], **kwargs)

    transformers.GenerationMixin.generate = generate_scripted


def _median_seconds(laps: Laps) -> float:
    """Return the median time of the updates after the warm-up."""
    return median(sum(lap.values()) for lap in laps.laps[1:])


@dataclass
class _Round:
    """What it took to run one round of episodes, without loading the model or training on them."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0  # of all the process's threads
    tokens_read: int = 0
    passes: int = 0  # of the model
    sequences: list[list[int]] | None = None  # the tokens of every episode, sorted


def _measure_round(model: str, prompts: int, **interaction: Any) -> _Round:
    """Run a group of episodes for each prompt, with the `tools` or the `agent` in `interaction`."""
    measured = _Round()
    run_episodes = EpisodeRunner.run
    run_backbone = model_runner.run_backbone

    def run_backbone_counted(module: Any, ids: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        measured.tokens_read += len(ids)
        measured.passes += 1
        return run_backbone(module, ids, *arguments, **options)

    def run_episodes_timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        cpu_began = time.process_time()
        with patch.object(model_runner, "run_backbone", run_backbone_counted):
            groups = run_episodes(*arguments)
        measured.seconds = time.perf_counter() - began
        measured.cpu_seconds = time.process_time() - cpu_began

        episodes = [episode for group in groups for episode in group.episodes]
        assert all(len(episode.turns) == CALLS + 1 and len(episode.sequences) == 1 for episode in episodes)
        measured.sequences = sorted(episode.sequences[0].tokens for episode in episodes)
        return groups

    with (
        tempfile.TemporaryDirectory() as out,
        _Script(model).in_place_of_draws(),
        patch.object(EpisodeRunner, "run", run_episodes_timed),
        patch.object(Task, "greedy_rollouts", return_value=[]),  # It would be a second round.
    ):
        reroll.evaluate(
            model=model,
            data=_rows(prompts),
            reward=varied_reward,
            samples=GROUP_SIZE,
            max_new_tokens=MAX_NEW_TOKENS,
            out=out,
            device="cpu",
            quiet=True,
            **interaction,
        )
    return measured


def agent_against_tools(repeats: int = 3, prompts: int = 8) -> None:
    """Print what the same episodes take through `tools=` and through `agent=`, which take turns in one process."""
    tool = _tool(0)
    interactions = {"tools": {"tools": [tool]}, "agent": {"agent": _agent(tool)}}
    rounds: dict[str, list[_Round]] = {name: [] for name in interactions}
    with tempfile.TemporaryDirectory() as folder:
        model = _write_model(folder)
        _measure_round(model, prompts=1, **interactions["agent"])  # This is the warm-up.
        for _ in range(repeats):
            for name, interaction in interactions.items():
                rounds[name].append(_measure_round(model, prompts, **interaction))

    pairs = list(zip(rounds["tools"], rounds["agent"], strict=True))
    assert all(tools.sequences == agent.sequences for tools, agent in pairs), "the episodes differ"
    table = []
    for figure in ("seconds", "cpu_seconds", "tokens_read", "passes"):
        by_tools = [getattr(one, figure) for one in rounds["tools"]]
        by_agent = [getattr(one, figure) for one in rounds["agent"]]
        ratios = [agent / tools for tools, agent in zip(by_tools, by_agent, strict=True)]
        ratio = f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        table.append([figure, round(median(by_tools), 2), round(median(by_agent), 2), ratio])
    print(hardware())
    print_table([f"{prompts * GROUP_SIZE} episodes", "tools", "agent", "ratio"], table)


def waiting() -> None:
    """Print an update's time with tools that reply at once, and with tools that take half a second."""
    with tempfile.TemporaryDirectory() as folder:
        model = _write_model(folder, **_SMALL)
        fast = in_new_process(run_ours, model=model, prompts=8, seconds=0)["seconds"]
        slow = in_new_process(run_ours, model=model, prompts=8, seconds=0.5)["seconds"]
    header = ["64 episodes, instant tools, s", "half a second a call, s", "more, s"]
    print_table(header, [[f"{seconds:.2f}" for seconds in (fast, slow, slow - fast)]])


def against_trl() -> None:
    """Print the time of an update on one group of episodes, in reroll and in TRL."""
    with tempfile.TemporaryDirectory() as folder:
        model = _write_model(folder)
        ours = in_new_process(run_ours, model=model, prompts=1, seconds=0)
        theirs = in_new_process(run_theirs, model=model, prompts=1)
    figures = {
        "reroll, s": ours["seconds"],
        "TRL, s": theirs["seconds"],
        "times faster": theirs["seconds"] / ours["seconds"],
        "our tokens": ours["tokens"],
        "TRL's": theirs["tokens"],
    }
    print_table(list(figures), [[f"{figure:.1f}" for figure in figures.values()]])


def main() -> None:
    parts = {"waiting": waiting, "trl": against_trl, "agent": agent_against_tools}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
