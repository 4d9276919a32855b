"""Stop, look, change, go on and ship, by the command line."""

import base64
import io
import json
import os
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import peft
import pytest
import torch
import transformers

import reroll
from reroll.runs.advice import about_best
from tests import tiny

IDS = torch.tensor([[4, 5, 6]])
FLAGS = {
    "model": "model", "data": "rows.txt", "reward": "r.py:letters", "out": "run", "max_new_tokens": 6, "reuse": 1,
    "prompts_per_round": 4, "holdout": 6, "lr": 1e-2,
}  # fmt: skip


@pytest.fixture(autouse=True)
def _job():
    tiny.save("model", tiny.model(vocabulary=7, initializer_range=0.02), tiny.tokenizer(letters="abc"))
    Path("rows.txt").write_text("".join(f"{'b' * n}{'c' * m}\n" for n in range(1, 6) for m in range(4)))
    Path("r.py").write_text("def letters(completions): return [text.count('a') / 6 for text in completions]")


def logits(model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str) else model
    return loaded(IDS).logits.detach().float()


def test_train_stop_chat_resume_evaluate_export_and_report(cli, monkeypatch):
    stopped = cli(
        "train", updates=60, stop_on="mostly_truncated", mute="entropy_collapse", eval_every=2, **FLAGS
    )
    at = reroll.Run.open("run").info["updates"]
    assert (stopped.code, reroll.Run.open("run").status) == (1, "interrupted")
    assert "lr 0.01, 4 prompts × 8 a round" in stopped.err
    assert f"The run was stopped at update {at}" in Path("run/report.html").read_text()

    monkeypatch.setattr(sys, "stdin", io.StringIO("b\nbc\n"))
    replies = cli("chat", "run", compare=True, temperature=0).out.splitlines()
    assert replies[::2] == ["model: aaaaaa"] * 2
    assert [line.startswith("start: ") and line != "start: aaaaaa" for line in replies[1::2]] == [True, True]

    Path("r.py").write_text(Path("r.py").read_text() + "  # edited")
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    resumed = cli("resume", "../run", lr=1e-4, updates=at + 15, reuse=2)
    assert resumed.code == 0, resumed.err
    assert "The source of letters has changed" in resumed.err
    run = reroll.Run.open("../run")
    assert [line["lr"] for line in run.metrics] == [1e-2] * at + [1e-4] * 15
    assert "entropy_collapse" not in [alarm["name"] for alarm in run.info["alarms"]]
    page = (run.path / "report.html").read_text()
    assert f"Changed at update {at}:</b> lr, from 0.01 to 0.0001" in page
    assert page.index("That is a gain") < page.index("Before and after") < page.index("<figure>")

    assert f"The reward was edited at update {at}" in page
    assert "with its folder as --model" in cli("resume", "../run", max_new_tokens=9).err

    best = cli("eval", "../run/best", json=True).json
    assert Path(best["out"]).resolve() == (run.path / "eval-best").resolve()
    result = cli("eval", "../run", json=True).json
    assert (result["problems"], result["reward"]) == (6, pytest.approx(run.evaluations[-1]["reward"]))

    assert cli("export", "../run", out="shipped", precision="bf16").code == 0
    shipped = transformers.AutoModelForCausalLM.from_pretrained("shipped", dtype="auto")
    assert shipped.dtype == torch.bfloat16
    torch.testing.assert_close(logits(shipped), logits("../run/model"), atol=0.05, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained("shipped").decode([4]) == "a"
    card = Path("shipped/README.md").read_text()
    assert f"| reward | {run.evaluations[0]['reward']:.3f} | {run.evaluations[-1]['reward']:.3f} |" in card
    assert str(Path.cwd().parent) not in card
    assert "| lr | `0.01` |" in card
    assert f"At update {at}, lr became `0.0001`" in card
    assert len({file.stat().st_mode for file in Path("shipped").iterdir()}) == 1
    assert "--overwrite" in cli("export", "../run", out="shipped").err


@pytest.mark.parametrize("rank", [0, 2])
def test_any_checkpoint_is_the_model_of_its_update(cli, rank):
    short = reroll.train(updates=2, lora_rank=rank, **FLAGS | {"out": "short"})
    run = reroll.train(updates=4, save_every=2, lora_rank=rank, **FLAGS)
    reroll.export(run, out="second", checkpoint=2)
    assert torch.equal(logits("second"), logits(str(short.model)))
    again = reroll.train(
        updates=1, **FLAGS | {"model": "run/checkpoints/update-000002", "out": "next", "lr": 0}
    )
    assert torch.equal(logits(str(again.model)), logits("second"))
    assert "It keeps [2, 4]" in cli("export", "run", out="third", checkpoint=3).err
    for checkpoint, merged in (("best", "run/best"), (2, "second")) if rank else ():
        reroll.export(run, out="adapter", checkpoint=checkpoint, adapter=True, overwrite=True)
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
        torch.testing.assert_close(logits(adapted), logits(merged), atol=1e-5, rtol=0)


def test_a_failed_run_from_python_has_its_model_and_asks_for_its_objects():
    def fails(completions, trainer_state):
        return [len(text) / (2 - trainer_state.global_step) for text in completions]

    model = tiny.model(vocabulary=7)
    given = FLAGS | {
        "model": model,
        "tokenizer": tiny.tokenizer(letters="abc"),
        "reward": fails,
        "holdout": 0,
    }
    with pytest.raises(reroll.RewardError):
        reroll.train(updates=5, **given)
    reroll.export("run", out="kept")
    assert torch.equal(logits("kept"), logits(str(reroll.train(updates=2, **given | {"out": "two"}).model)))
    with pytest.raises(reroll.InputError, match="must be given again"):
        reroll.resume("run")
    assert (
        reroll.resume(
            "run", updates=2, **{name: given[name] for name in ("model", "tokenizer", "reward")}
        ).status
        == "finished"
    )


def test_resume_alone_changes_nothing(cli):
    given = FLAGS | {"algorithm": "cispo", "kl_coef": 1e-3, "reuse": "auto"}
    whole = reroll.train(updates=6, **given | {"out": "whole"})
    reroll.train(updates=3, **given)
    assert cli("resume", "run", updates=6).code == 0
    assert torch.equal(logits("run/model"), logits(str(whole.model)))
    assert "resume cannot change group_size" in cli("resume", "run", group_size=2).err


EARLIER_FILES = ("LICENSE", "config.json", "adapter_config.json")


@contextmanager
def hub():
    """The routes that create_repo, repo_info and upload_folder use, as the Hub's API documents them."""
    seen = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            files = [{"type": "file", "path": name, "size": 1, "oid": "1"} for name in EARLIER_FILES]
            self.send(files if "/tree/" in self.path else {"id": "me/model", "private": True})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            seen[self.path] = lines = list(map(json.loads, body.splitlines()))
            files = [
                {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False}
                for one in lines[0].get("files", [])
            ]
            reply = {
                "url": f"{url}/me/model",
                "files": files,
                "commitUrl": f"{url}/me/model/commit/1",
                "commitOid": "1",
            }
            self.send(reply)

        def send(self, reply):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield url, seen
        finally:
            server.shutdown()


def test_push(monkeypatch):
    run = reroll.train(updates=1, **FLAGS)
    with hub() as (url, seen):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        assert reroll.export(run, out="out", push="me/model")["url"] == f"{url}/me/model"
    (created,) = seen["/api/repos/create"]
    assert (created["organization"], created["name"]) == ("me", "model")
    assert created.get("private") or created["visibility"] == "private"
    commit = seen["/api/models/me/model/commit/main"]
    assert [line["value"]["path"] for line in commit if line["key"] == "deletedFile"] == [
        "adapter_config.json"
    ]
    sent = [line["value"] for line in commit if line["key"] == "file"]
    assert {one["path"]: base64.b64decode(one["content"]) for one in sent} == {
        path.name: path.read_bytes() for path in Path("out").iterdir()
    }


def test_the_best_model_is_not_recommended_blindly():
    hacked = [{"name": "length_and_repetition", "update": 5}]
    assert "best/" not in about_best({"best": {"update": 0}})
    edited = [{"update": 5, "option": "the source of f"}]
    early, late = (about_best({"best": {"update": at}, "alarms": hacked, "changes": edited}) for at in (4, 6))
    assert ("gaming" in early, "gaming" in late) == (False, True)
    assert ("was edited" in early, "was edited" in late) == (True, False)


def test_the_report_is_kept_fresh_and_leaves_out_empty_panels(monkeypatch):
    pages = []

    class Reader:
        def on_update(self, run, logged):
            pages.append((run.path / "report.html").exists() and (run.path / "report.html").read_text())

    monkeypatch.setattr("reroll.training.session.session._REPORT_EVERY_SECONDS", 0)
    monkeypatch.setattr("reroll.training.session.session._REPORT_SHARE", 1e9)
    reroll.train(updates=2, callbacks=Reader(), **FLAGS)
    assert "had not ended" in pages[-1]
    assert "Drift within a round" not in Path("run/report.html").read_text()


def test_epochs_and_a_reward_model_in_memory():
    kind = transformers.AutoModelForSequenceClassification
    judge = kind.from_pretrained(tiny.save("judge", tiny.model(kind=kind, num_labels=1)))
    loaded, named = (
        reroll.train(epochs=2, **FLAGS | {"reward": reward, "out": None}) for reward in (judge, "model:judge")
    )
    assert [line["reward"] for line in loaded.metrics] == [line["reward"] for line in named.metrics]
    assert len(loaded.metrics) == 7  # 2 × 14 prompts, four a round


def test_help_leads_with_what_most_runs_need_and_advice_is_near(cli):
    brief = cli("train", "--help").out
    flags = re.findall(r"^│ (--[a-z-]+)", brief, re.MULTILINE)
    assert flags[:4] == ["--json", "--model", "--data", "--reward"]
    assert len(flags) == 21
    assert "reroll train --help-all" in brief

    shown = cli("train", "--help-all").out
    assert shown.index("--lr NUMBER") < shown.index("--clip-range NUMBER")
    assert " STR" not in shown
    assert "Did you mean track?" in cli("train", report_to="wandb").err
    assert "Did you mean" not in cli("train", logging_dir="logs").err
