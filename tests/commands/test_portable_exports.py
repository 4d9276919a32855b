"""An export opens where people run models, and says how it was prompted and sampled."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import reroll
from reroll.commands.export_folder import listed_files
from reroll.models import compat
from reroll.models.loading.source import open_source
from tests import tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for message in messages %}{{ message.content }}:{% endfor %}"
OLD_TRANSFORMERS = Path(sys.prefix, "transformers-4")


def length(completions):
    return [len(text) for text in completions]


def train(model="start", **options):
    small = {"updates": 1, "prompts_per_round": 2, "group_size": 2, "max_new_tokens": 3, "quiet": True}
    return reroll.train(model=model, data=["a", "b"], reward=length, **{"out": "run"} | small | options)


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def published():
    """A model whose files are in the form that transformers 4 wrote, as most published ones are."""
    tiny.save("start")
    config = read("start/config.json")
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 123456, "torch_dtype": "bfloat16", "transformers_version": "4.42.3"}
    Path("start/config.json").write_text(json.dumps(config))
    words = read("start/tokenizer_config.json")
    words |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    Path("start/tokenizer_config.json").write_text(json.dumps(words))
    Path("start/special_tokens_map.json").write_text(json.dumps({"eos_token": words["eos_token"]}))
    return config


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"lora_rank": 2, "merge_adapter": False}])
def test_an_export_keeps_the_files_that_training_did_not_change(published, options):
    reroll.export(train(**options), out="export", precision="fp16")
    assert read("export/config.json") == published | {"torch_dtype": "float16"}
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        assert Path("export", name).read_bytes() == Path("start", name).read_bytes()


def test_the_files_last_through_several_stages_and_a_policy(published):
    first = reroll.sft(model="start", data=[{"prompt": "a", "completion": "b"}], out="sft", quiet=True)
    reroll.Policy.load(train(first).model).save("saved")
    assert read("saved/config.json") == published | {"torch_dtype": "float32"}


def test_what_training_changed_is_in_the_files(published):
    other_template = TEMPLATE.replace(":", "=")
    run = train(chat_template=other_template)
    assert read(run.model / "tokenizer_config.json")["chat_template"] == other_template

    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    judge = reroll.train_reward_model(model="start", data=pairs, out="judge", quiet=True)
    config = transformers.AutoConfig.from_pretrained(judge.model)
    assert (config.num_labels, config.architectures) == (1, ["LlamaForSequenceClassification"])
    assert read(judge.model / "config.json")["rope_theta"] == 123456


def test_a_tokenizer_from_python_is_saved_as_it_is(published):
    words = transformers.AutoTokenizer.from_pretrained("start")
    words.add_tokens(["<new>"])
    tiny.model(vocabulary=300).save_pretrained("start")
    run = train(tokenizer=words)
    assert "<new>" in transformers.AutoTokenizer.from_pretrained(run.model).get_vocab()


def test_the_card_gives_the_system_prompt_as_text_and_the_sampling(published):
    system_prompt = 'Use ```json.\n<!-- files: ["notes.txt"] -->'
    reroll.export(train(system_prompt=system_prompt, temperature=0.6, stop="`x"), out="export")
    card = Path("export/README.md").read_text()
    assert f"``````text\n{system_prompt}\n``````" in card
    assert '`temperature` `0.6`, `max_new_tokens` `3`, `stop` `["\\u0060x"]`' in card
    assert sorted(listed_files(Path("export"))) == sorted(os.listdir("export"))


def test_a_chat_with_an_export_samples_as_the_run_did(published):
    run = train(chat=True, temperature=0.01, max_new_tokens=5)
    reroll.export(run, out="export")

    def reply(model, **options):
        return reroll.chat(model, message="a", **options)["exchanges"][0]["model"]

    assert reply("export") == reply(run.path) == reply("export", temperature=0.01, max_new_tokens=5)
    assert reply("export") != reply("export", temperature=1.0)


def test_a_model_on_the_hub_keeps_its_chat_settings(published, monkeypatch):
    reroll.export(train(system_prompt="Be brief."), out="export")
    from_pretrained = {
        kind: kind.from_pretrained for kind in (transformers.AutoConfig, transformers.AutoTokenizer)
    }
    for kind, load in from_pretrained.items():
        monkeypatch.setattr(kind, "from_pretrained", lambda name, load=load, **options: load("export"))
    cached_file = transformers.utils.cached_file
    monkeypatch.setattr(
        transformers.utils,
        "cached_file",
        lambda name, file, **options: cached_file("export", file, **options),
    )
    assert compat.optional_file("owner/name", "config.json", None) == "export/config.json"

    settings = open_source("owner/name").chat_settings
    assert (settings.system_prompt, settings.sampling["max_new_tokens"]) == ("Be brief.", 3)


@pytest.fixture(scope="module")
def smollm_export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    run = train(SMOLLM, out=folder / "run", lora_rank=4, lr=1e-3, system_prompt="Answer briefly.")
    reroll.export(run, out=folder / "export")
    yield folder / "export"
    shutil.rmtree(folder)


CHAT = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": "What is a kite for?"}]
LOGITS = """
import json, sys, torch, transformers
folder, chat, out = sys.argv[1:]
words = transformers.AutoTokenizer.from_pretrained(folder)
text = words.apply_chat_template(json.loads(chat), tokenize=False)
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
torch.save((transformers.__version__, model(words(text, return_tensors="pt").input_ids).logits.detach()), out)
"""


def with_old_transformers():
    if not OLD_TRANSFORMERS.exists():
        pytest.skip("`make test-slow` installs transformers 4.57")
    return os.environ | {"PYTHONPATH": str(OLD_TRANSFORMERS)}


@pytest.mark.slow
def test_transformers_4_gives_the_same_logits(smollm_export):
    command = [sys.executable, "-c", LOGITS, smollm_export, json.dumps(CHAT), "logits.pt"]
    subprocess.run(command, env=with_old_transformers(), check=True)
    version, old_logits = torch.load("logits.pt")

    words = transformers.AutoTokenizer.from_pretrained(smollm_export)
    ids = words.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    logits = transformers.AutoModelForCausalLM.from_pretrained(smollm_export)(ids).logits
    assert version.startswith("4.57")
    torch.testing.assert_close(old_logits, logits, atol=1e-4, rtol=0)
    original = hf_hub_download(SMOLLM, "tokenizer_config.json")
    assert (smollm_export / "tokenizer_config.json").read_bytes() == Path(original).read_bytes()


@pytest.mark.slow
def test_llama_cpp_gives_the_same_greedy_reply(smollm_export):
    checkout = os.environ.get("REROLL_LLAMA_CPP")
    if not checkout or not shutil.which("llama-server"):
        pytest.skip("needs REROLL_LLAMA_CPP and llama-server")
    converter = [sys.executable, Path(checkout, "convert_hf_to_gguf.py"), smollm_export]
    subprocess.run(
        [*converter, "--outfile", "model.gguf", "--outtype", "f32"], env=with_old_transformers(), check=True
    )

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    server = subprocess.Popen(
        ["llama-server", "--model", "model.gguf", "--port", str(port), "--threads", "1"]
    )
    try:
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        wait_until_ready(client)
        request = {"messages": CHAT, "temperature": 0, "max_tokens": 24}
        reply = client.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]["content"]
    finally:
        server.terminate()
        server.wait()

    ours = reroll.chat(smollm_export, message=CHAT[1]["content"], temperature=0, max_new_tokens=24)
    assert len(reply) > 20
    assert reply == ours["exchanges"][0]["model"]


def wait_until_ready(client):
    for _ in range(120):
        try:
            if client.get("/health").is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.5)
    pytest.fail("llama-server did not start")
