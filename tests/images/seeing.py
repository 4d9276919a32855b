"""Tiny vision-language models with their processors' files, and an oracle made of transformers alone."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers

from tests import tiny

TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4, "merge_size": 2, "temporal_patch_size": 2,
    "size": {"shortest_edge": 64, "longest_edge": 2048},
}  # fmt: skip
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
FAST = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"]
ALL = [*FAST, "llava"]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def picture(seed, size=(40, 24)):
    """A picture of coloured blocks, which is another for each seed."""
    blocks = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(blocks).resize(size, PIL.Image.Resampling.NEAREST)


def _tokenizer(tokens, image_text, **named):
    tokenizer = tiny.tokenizer(chat_template=TEMPLATE.replace("IMAGE", image_text))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>",
        extra_special_tokens=["<end>", *tokens], chat_template=tokenizer.chat_template, **named,
    )  # fmt: skip


def _parts(family, width):
    """Return a family's tokenizer, its text model's family and settings, its other settings and its files."""
    if family == "idefics3":
        tokens = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *TILES]
        pixels = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        pixels |= {"max_image_size": {"longest_edge": 16}}
        settings = {"vision_config": SIGLIP, "scale_factor": 2}
        return _tokenizer(tokens, "<image>"), "llama", {}, settings, pixels, {"image_seq_len": 4}
    if family == "gemma3":
        named = {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        }
        tokenizer = _tokenizer(list(named.values()), "<start_of_image>", **named)
        pixels = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
        settings = {"vision_config": SIGLIP, "mm_tokens_per_image": 16}
        return tokenizer, "gemma3_text", {}, settings, pixels, {"image_seq_length": 16}
    if family == "llava":
        pixels = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}}
        pixels |= {"crop_size": {"height": 16, "width": 16}}
        settings = {"vision_config": SIGLIP | {"model_type": "clip_vision_model"}, "vision_feature_layer": -1}
        processor = {
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        }
        return _tokenizer(["<image>"], "<image>"), "llama", {}, settings, pixels, processor

    tokenizer = _tokenizer(QWEN_TOKENS, QWEN_IMAGE)
    ids = tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    settings = dict(
        zip(["video_token_id", "vision_start_token_id", "vision_end_token_id"], ids[1:], strict=True)
    )
    tower = QWEN_TOWER | {"out_hidden_size": width}
    rope = AXES | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    text = {"head_dim": 16, "num_key_value_heads": 2, "rope_parameters": rope}
    if family == "qwen3_vl":
        settings["vision_config"] = tower | {"deepstack_visual_indexes": [0, 1]}
        return tokenizer, "qwen3_vl_text", text, settings, QWEN_PIXELS, {}
    return tokenizer, "qwen3_5_text", text, settings | {"vision_config": tower}, QWEN_PIXELS, {}


def save(folder, family, **text_settings):
    """Write a random model of a family, with its tokenizer and its processor's files."""
    width = text_settings.get("hidden_size", 32)
    tokenizer, text_family, text, settings, pixels, processor = _parts(family, width)
    text |= {"pad_token_id": 0} | text_settings
    text_config = tiny.model(text_family, len(tokenizer), kind=transformers.AutoModel, **text).config
    placeholder = "<image_soft_token>" if family == "gemma3" else tokenizer.extra_special_tokens[1]
    config = transformers.AutoConfig.for_model(family, text_config=text_config, **settings)
    config.image_token_id = tokenizer.convert_tokens_to_ids(placeholder)

    torch.manual_seed(0)
    module = transformers.AutoModelForImageTextToText.from_config(config)
    tiny.remember_for_long(module)
    # A new tower's features are too small to matter, and Gemma's projector is all zeros.
    for weight in module.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.15)
    tiny.save(folder, module, tokenizer)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(pixels))
    if processor:
        Path(folder, "processor_config.json").write_text(json.dumps(processor))
    return str(folder)


class Oracle:
    """The model's own processor and its own forward pass, on one row at a time."""

    def __init__(self, folder):
        self.module = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        ).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.placeholder = self.module.config.image_token_id
        self.is_qwen = self.module.config.model_type.startswith("qwen")
        # Qwen's whole processor needs torchvision, for its videos.
        kind = transformers.AutoImageProcessor if self.is_qwen else transformers.AutoProcessor
        self.processor = kind.from_pretrained(folder)

    def prompt_ids(self, chat, pictures):
        """The tokens of a chat whose images are parts."""
        text = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        if pictures and not self.is_qwen:
            return self.processor(text=[text], images=[pictures], add_special_tokens=False)["input_ids"][0]
        for grid in self._pixels(pictures).get("image_grid_thw", []):
            text = text.replace("<|image_pad|>", "\0" * (int(grid.prod()) // 4), 1)
        return self.tokenizer.encode(text.replace("\0", "<|image_pad|>"), add_special_tokens=False)

    def log_softmax(self, ids, pictures):
        """The distribution after each token, in which the placeholder is banned."""
        ids = torch.tensor([[int(token) for token in ids]])
        inputs = self._pixels(pictures)
        if pictures and self.module.config.model_type != "idefics3":
            types = {"gemma3": "token_type_ids", "llava": None}.get(
                self.module.config.model_type, "mm_token_type_ids"
            )
            inputs |= {types: (ids == self.placeholder).long()} if types else {}
        self.module.model.rope_deltas = None
        logits = self.module(input_ids=ids, use_cache=False, **inputs).logits[0]
        return logits.index_fill(1, torch.tensor(self.placeholder), -torch.inf).log_softmax(-1)

    def log_probs(self, sequence, pictures):
        """The log-probs of a sequence's trained tokens."""
        after_prompt = self.log_softmax(sequence.tokens, pictures)[len(sequence.prompt_ids) - 1 : -1]
        targets = torch.tensor([int(token) for token in sequence.completion_ids])
        return after_prompt.gather(1, targets[:, None])[:, 0][torch.tensor(sequence.loss_mask)]

    def _pixels(self, pictures):
        if not pictures:
            return {}
        image_processor = getattr(self.processor, "image_processor", self.processor)
        inputs = image_processor(images=[pictures], return_tensors="pt")
        return {name: inputs[name] for name in inputs if name.startswith(("pixel_", "image_grid"))}
