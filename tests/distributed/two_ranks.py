"""Work that tests run alone and on two ranks: python -m tests.distributed.two_ranks FOLDER RANK KIND"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import reroll
from reroll.distributed import ranks
from reroll.distributed.fsdp import local, own_rows
from reroll.models.devices import Placement
from reroll.options.training import TrainOptions
from reroll.training.session import session
from tests import oracle, own_hooks, tiny
from tests.updates import Updates

DATA = [{"prompt": "p" * n + str(n), "chosen": f"a{n}" * n, "rejected": "b"} for n in range(1, 8)]
GROUPS, REWARDS = oracle.ragged_groups(), [1.0, 0.1, 0.0, 0.1, 0.1, 1.0]
# The model's family, its LoRA rank, the options, and the rollouts.
GRADIENTS = {
    "tied, uneven micro-batches": (
        "qwen2",
        0,
        {"aggregate": "token-mean", "micro_batch_tokens": 14},
        2,
        REWARDS,
    ),
    "whitened": ("gpt_neox", 0, {"advantage": "reinforce++", "correction": "ppo"}, 2, REWARDS),
    "lora": ("llama", 2, {"advantage": "gprs-weighted", "activation_checkpointing": True}, 2, REWARDS),
    "hybrid": ("qwen3_5_text", 0, {}, 2, REWARDS),
    "general path": ("falcon_h1", 0, {"entropy_coef": 0.1}, 1, REWARDS[:3]),
    "a rank with no group": ("llama", 0, {}, 1, REWARDS[:3]),
    "a rank with no signal": ("llama", 0, {"kl_coef": 0}, 2, [1.0, 0.1, 0.0, 0.5, 0.5, 0.5]),
}
RL = {
    "prompts_per_round": 3,
    "group_size": 4,
    "max_new_tokens": 12,
    "stop": list("aeiouAEIOU012345"),
    "kl_coef": 0.1,
}
COMMON = {"model": "model", "data": DATA, "eval_data": DATA[:3], "updates": 8, "quiet": True, "lr": 1e-4}


def checksum(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def flat_if_long(prompts, completion_ids):
    return [sum(ids) % 7 * (len(prompt) < 5) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def two_contexts(client, prompt):
    """An agent whose second request starts afresh from the reply to its first."""
    text = prompt
    for _ in range(2):
        reply = client.chat.completions.create(model="policy", messages=[{"role": "user", "content": text}])
        text = reply.choices[0].message.content
    return sum(text.encode()) % 7


PLAIN_CHAT = "{% for message in messages %}{{ message.content }};{% endfor %}"


class Game:
    def init(self, prompt):
        return [{"role": "user", "content": "Go"}], {}

    def step(self, text):
        return {"observations": [], "reward": len(text) % 3, "done": True}


HOOKS = {"advantage": own_hooks.rloo, "loss": own_hooks.truncated_is, "teacher": "model"}
TASKS = {"plain": {"weight": 2}, "game": {"environment": Game}, "watched": {"eval_data": DATA[:1]}}
RUNS = {
    "auto": (reroll.train, RL | {"reward": checksum, "reuse": "auto:0.003"}),
    "frugal": (
        reroll.train,
        RL
        | {
            "reward": checksum,
            "algorithm": "frugal",
            "optimizer": "adamw",
            "max_reuse": 2,
            "lr": 1e-5,
            "updates": 7,
        },
    ),
    "ess": (reroll.train, RL | {"reward": "model:judge", "reuse": "ess:0.99", "lora_rank": 2, "lr": 1e-3}),
    "hooks": (
        reroll.train,
        RL | HOOKS | {"reward": checksum, "reuse": 1, "mini_batches": 2, "reference_every": 2},
    ),
    "curriculum": (reroll.train, RL | {"reward": flat_if_long, "curriculum": True, "reuse": 2}),
    "agent": (reroll.train, RL | {"agent": two_contexts, "chat_template": PLAIN_CHAT, "reuse": 2}),
    "tasks": (reroll.train, RL | {"reward": checksum, "tasks": TASKS, "reuse": 2, "updates": 4}),
    "sft": (reroll.sft, {"batch_size": 3, "micro_batch_tokens": 16}),
    "prefer": (reroll.prefer, {"batch_size": 3, "reward": checksum, "max_new_tokens": 4}),
    "reward-model": (reroll.train_reward_model, {"batch_size": 3}),
}


def gradient(name, shard=False):
    family, rank, settings, groups, rewards = GRADIENTS[name]
    options = TrainOptions(model="", data="", reward="countdown", **{"kl_coef": 0.3} | settings)
    policy = tiny.policy(
        tiny.model(family),
        placement=Placement(torch.device("cpu"), shard=shard),
        lora_rank=rank,
        activation_checkpointing=options.activation_checkpointing,
    )

    def drift(seed):
        generator = torch.Generator().manual_seed(seed)
        for weight in policy.parameters().values():
            local(weight).add_(0.01 * torch.randn(weight.shape, generator=generator)[own_rows(weight)])

    updates = Updates(policy, options)
    drift(1)
    batch = updates.begin(GROUPS[:groups], rewards)
    updates.backward(batch)
    drift(2)
    metrics = updates.backward(batch)
    grads = [weight.grad.full_tensor() if shard else weight.grad for weight in policy.parameters().values()]
    return torch.cat([grad.flatten() for grad in grads]), metrics


def run(name, out, **more):
    command, settings = RUNS[name]
    return command(out=out, **COMMON | settings | more)


def evaluate(out):
    return reroll.evaluate(
        model="model", data=DATA, reward=checksum, samples=3, max_new_tokens=9, out=out, quiet=True
    )


def troubled(out, trouble, shard):
    """Rank 1 meets `trouble` as the third round is scored."""

    def checksum(completion_ids, trainer_state):
        if ranks.rank() == 1 and trainer_state.global_step == 6:
            trouble()
        return [sum(ids) % 7 for ids in completion_ids]

    try:
        run("auto", out, reward=checksum, reuse=3, save_every=4, shard=shard)
    except (reroll.RerollError, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"


def main(folder, rank, kind):
    os.chdir(folder)
    dist.init_process_group("gloo", f"file://{folder}/{kind}.meeting", rank=rank, world_size=2)
    session.write_report = lambda *_: None
    shard = kind == "sharded"
    found = {name: gradient(name, shard) for name in GRADIENTS}
    for name in RUNS:
        run(name, f"{kind}-{name}", shard=shard)
    evaluate(f"{kind}-eval")
    run("auto", f"{kind}-bf16", shard=shard, precision="bf16")
    run("auto", f"{kind}-from-one", shard=shard, resume=True)
    found["raised"] = troubled(f"{kind}-raised", lambda: 1 / 0, shard)
    found["signal"] = troubled(f"{kind}-signal", lambda: signal.raise_signal(signal.SIGTERM), shard)
    torch.save(found, f"{kind}-{rank}.pt")
    sys.exit(troubled(f"{kind}-killed", lambda: signal.raise_signal(signal.SIGKILL), shard))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
