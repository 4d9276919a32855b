"""Images through the commands, from the rows to the export."""

import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file

import reroll
from reroll.errors import InputError
from tests.images.seeing import Oracle, picture

CHAT = [{"role": "user", "content": "What?"}]
IN_PARTS = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
RUN = {"prompts_per_round": 2, "group_size": 2, "max_new_tokens": 4, "updates": 2, "lr": 1e-2, "out": "run"}


def rows(count=4, **columns):
    return [{"prompt": CHAT, "image": picture(seed), "number": seed} | columns for seed in range(count)]


def by_tokens(completion_ids):
    return [float(sum(ids) % 7) for ids in completion_ids]


class CtrlC:
    def on_update(self, run, metrics):
        if metrics["update"] == 1:
            raise KeyboardInterrupt


def test_rewards_get_each_rows_images_by_name(vlm):
    seen = []

    def reward(completions, image, images, number):
        for one, listed, seed in zip(image, images, number, strict=True):
            assert isinstance(one, PIL.Image.Image)
            seen.append(np.array_equal(one, picture(seed)) and np.array_equal(listed[0], one))
        return range(len(completions))

    reroll.train(model=vlm(), data=rows(), reward=reward, max_pixels=100, **RUN | {"reuse": 1})
    assert seen == [True] * 8


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_run_that_stops_inside_a_round_resumes_exactly(vlm, family):
    options = RUN | {"model": vlm(family), "data": rows(), "reward": by_tokens, "updates": 4, "reuse": 3}
    options |= {"kl_coef": 0.1, "holdout": 1}
    whole = reroll.train(**options | {"out": "whole"})
    with pytest.raises(KeyboardInterrupt):
        reroll.train(**options, callbacks=[CtrlC()])
    with pytest.raises(InputError, match="data"):
        reroll.train(**options | {"data": rows(image=picture(9))[:1] + rows()[1:]}, resume=True)
    resumed = reroll.train(**options, resume=True)
    assert resumed.info["resumed_from"] == 1
    weights = [load_file(run.model / "model.safetensors") for run in (whole, resumed)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("weights", [{}, {"lora_rank": 2}])
def test_the_export_opens_with_its_processor_and_its_tower_is_unchanged(vlm, weights):
    run = reroll.train(model=vlm(), data=rows(), reward=by_tokens, **RUN, **weights)
    reroll.export(run, out="export")
    before, after = Oracle(vlm()), Oracle("export")
    assert after.prompt_ids(IN_PARTS, [picture(0)]) == before.prompt_ids(IN_PARTS, [picture(0)])
    start = before.module.state_dict()
    changed = {
        name for name, weight in after.module.state_dict().items() if not torch.equal(weight, start[name])
    }
    assert changed
    assert all("text_model" in name or "lm_head" in name for name in changed)


def test_the_report_shows_pictures_and_the_run_is_evaluated_without_its_data(vlm, jsonl):
    Path("set").mkdir()
    for seed in range(4):
        picture(seed).save(f"set/{seed}.png")
    data = jsonl([{"prompt": "What?", "image": f"{seed}.png"} for seed in range(4)], "set/rows.jsonl")
    run = reroll.train(model=vlm(), data=data, reward=by_tokens, chat=True, holdout=2, **RUN)
    page = (run.path / "report.html").read_text()
    thumbnails = [url for sample in run.samples for url in sample["thumbnails"].values()]
    assert len(set(thumbnails)) == 2
    assert all(f'src="{url}"' in page for url in thumbnails)
    assert page.count('<img class="sample"') == len(thumbnails) + 2

    shutil.rmtree("set")
    assert reroll.evaluate(run, reward=by_tokens)["greedy"] == run.evaluations[-1]["greedy"]


def test_tasks_keep_their_held_out_pictures(vlm):
    tasks = {"seen": {"data": rows(), "holdout": 2}, "read": {"data": ["a", "b"]}}
    run = reroll.train(model=vlm("qwen3_vl"), tasks=tasks, reward=by_tokens, curriculum=True, **RUN)
    assert reroll.evaluate(run, reward=by_tokens)["greedy"] == run.evaluations[-1]["seen/greedy"]


def log_prob(oracle, reply, seed):
    prompt = oracle.prompt_ids(IN_PARTS, [picture(seed)])
    ids = oracle.tokenizer.encode(reply + "<end>", add_special_tokens=False)
    after_prompt = oracle.log_softmax(prompt + ids, [picture(seed)])[len(prompt) - 1 : -1]
    return after_prompt.gather(1, torch.tensor(ids)[:, None]).detach()


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_sft_has_the_models_own_loss(vlm, family):
    run = reroll.sft(model=vlm(family), data=rows(2, completion="Blocks."), updates=1, batch_size=2)
    expected = -torch.cat([log_prob(Oracle(vlm(family)), "Blocks.", seed) for seed in range(2)]).mean()
    assert run.metrics[0]["loss"] == pytest.approx(float(expected), abs=1e-4)


def test_preferences_that_differ_only_by_the_picture_are_learnt(vlm):
    pairs = rows(2, chosen="a", rejected="b")
    pairs[1] |= {"chosen": "b", "rejected": "a"}
    run = reroll.prefer(model=vlm(), data=pairs, updates=12, batch_size=2, lr=3e-3, loss="dpo")

    def margins(oracle):
        return [float((log_prob(oracle, "a", seed) - log_prob(oracle, "b", seed)).sum()) for seed in range(2)]

    before, after = margins(Oracle(vlm())), margins(Oracle(run.model))
    assert after[0] > before[0]
    assert after[1] < before[1]


def greedy_text(oracle, image, tokens=4):
    ids = oracle.prompt_ids(IN_PARTS, [image])
    for _ in range(tokens):
        ids.append(int(oracle.log_softmax(ids, [image])[-1].argmax()))
    return oracle.tokenizer.decode(ids[-tokens:])


def test_chat_and_compare_see_the_picture(vlm, cli):
    expected = [greedy_text(Oracle(vlm()), picture(seed)) for seed in (0, 1)]
    assert expected[0] != expected[1]
    greedy = {"temperature": 0, "max_new_tokens": 4}
    for seed in (0, 1):
        picture(seed).save("shown.png")
        exchanges = reroll.chat(vlm(), image="shown.png", message=["What?", "And?"], **greedy)["exchanges"]
        assert exchanges[0]["model"] == expected[seed]

        data = [{"prompt": CHAT, "image": "shown.png"}]
        reroll.compare(model=vlm(), baseline=vlm(), data=data, judge=by_tokens, out="compared", **greedy)
        (line,) = Path("compared/comparisons.jsonl").read_text().splitlines()
        assert json.loads(line)["model"] == expected[seed]
    assert "gone.png is missing" in cli("chat", vlm(), image="gone.png").err


def test_max_pixels_scales_down_as_the_processor_then_sees_it(vlm):
    policy = reroll.Policy.load(vlm("qwen3_vl"), max_pixels=16 * 32)
    (group,) = policy.sample(
        [{"prompt": CHAT, "image": picture(0, (64, 32))}], group_size=1, max_new_tokens=1
    )
    assert group.prompt.ids == Oracle(vlm("qwen3_vl")).prompt_ids(IN_PARTS, [picture(0, (32, 16))])

    one_tile = reroll.Policy.load(vlm(), max_pixels=16 * 16)
    (group,) = one_tile.sample(rows(1), group_size=1, max_new_tokens=1)
    assert group.prompt.ids.count(one_tile.setup.source.placeholder_id) == 4


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_sizes_that_share_a_tiling_take_the_tokens_that_the_processor_gives_each(vlm, family):
    oracle, encoder = Oracle(vlm(family)), reroll.Policy.load(vlm(family)).setup.encoder.images
    for size in np.random.default_rng(0).integers(3, 90, size=(60, 2)).tolist():
        image = reroll.images.values.as_image(picture(0, size))
        text = encoder.expanded(oracle.tokenizer.apply_chat_template(IN_PARTS, tokenize=False), [image])
        assert (
            oracle.tokenizer.decode(oracle.prompt_ids(IN_PARTS, [picture(0, size)])) == text + "<assistant>"
        )


def test_a_prompt_is_never_cut_inside_an_image(vlm, caplog):
    data = [{"prompt": text, "image": picture(0)} for text in ("<image>" + "a" * 60, "a" * 60 + "<image>b")]
    run = reroll.train(
        model=vlm("gemma3"), data=data, reward=by_tokens, max_prompt_tokens=40, overlong="truncate", **RUN
    )
    assert "dropped 1 of 2 rows: cutting the prompt to 40 tokens would cut an image" in caplog.text
    assert {sample["prompt"] for sample in run.samples} == {data[1]["prompt"]}


def test_a_model_without_a_tower_is_told_of_a_column_and_refuses_a_message(tiny_model, vlm, caplog):
    run = reroll.train(model=tiny_model, data=rows(), reward=by_tokens, **RUN)
    assert "will not see the images in image" in caplog.text
    assert "thumbnails" not in run.samples[0]
    with pytest.raises(InputError, match="row 1: a message has an image"):
        reroll.train(model=tiny_model, data=rows(prompt=IN_PARTS), reward=by_tokens)
    blind = shutil.copytree(vlm(), "blind", ignore=shutil.ignore_patterns("*processor*"))
    with pytest.raises(InputError, match=r"teacher: the data has images, and .* cannot see them"):
        reroll.train(model=vlm(), data=rows(), teacher=blind, max_new_tokens=4)


def test_a_placeholder_without_an_image_is_refused(vlm):
    with pytest.raises(InputError, match=r"row 1: .*placeholder for an image, and no image"):
        reroll.train(model=vlm(), data=["<image>What?"], reward=by_tokens)


def test_a_teacher_sees_the_pictures_too(vlm):
    run = reroll.train(model=vlm("qwen3_vl"), data=rows(), teacher=vlm("qwen3_vl"), **RUN | {"updates": 1})
    assert abs(run.metrics[0]["kl_teacher"]) < 1e-5


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.role }}: {{ m.content + '<end>' }}{% endfor %}",
        "{% for m in messages %}{{ m.role }}: {% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}<end>{% endfor %}",
    ],
    ids=["takes only text", "takes only parts"],
)
def test_any_template_writes_the_text_and_the_image(vlm, template):
    policy = reroll.Policy.load(vlm("llava"), chat_template=template, system_prompt="Look.")
    (group,) = policy.sample(rows(1), group_size=1, max_new_tokens=1)
    expected = "system: Look.<end>user: " + "<image>" * 16 + "What?<end>"
    assert policy.setup.source.tokenizer.decode(group.prompt.ids) == expected


def test_a_processor_may_stand_for_the_tokenizer(vlm):
    processor = transformers.AutoProcessor.from_pretrained(vlm(), do_image_splitting=False)
    policy = reroll.Policy.load(vlm(), tokenizer=processor)
    (group,) = policy.sample(rows(1), group_size=1, max_new_tokens=1)
    assert group.prompt.ids.count(policy.setup.source.placeholder_id) == 4
    assert not transformers.AutoProcessor.from_pretrained(
        policy.save("saved")
    ).image_processor.do_image_splitting


@pytest.mark.slow
def test_the_real_smolvlm_reads_a_split_picture_as_in_transformers():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": 1024})
    policy = reroll.Policy.load(name, tokenizer=processor, lora_rank=2)
    image = picture(0, (300, 100))
    (group,) = policy.sample([{"prompt": CHAT, "image": image}], group_size=1, max_new_tokens=6, seed=0)
    (sequence,) = group.episodes[0].sequences

    oracle = Oracle(name)
    oracle.processor = processor
    assert policy.network.is_fast
    assert sequence.prompt_ids == oracle.prompt_ids(IN_PARTS, [image])
    with torch.no_grad():
        expected = oracle.log_probs(sequence, [image])
    torch.testing.assert_close(torch.tensor(sequence.sampler_logp), expected, atol=1e-3, rtol=0)
