"""Tiny models built from configs, and tokenizers to go with them."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from reroll.models.devices import Placement
from reroll.models.language_model import LanguageModel
from reroll.models.loading.source import open_source
from tests.families import FAMILIES, SHAPE

CPU = Placement(torch.device("cpu"))
EOS = 2
_SETTINGS = {name: family.settings for name, family in FAMILIES.items()}
FAST = ["gpt2", "gpt_neox", *(name for name, family in FAMILIES.items() if family.is_fast)]
HYBRIDS = ["lfm2", "qwen3_5_text", "qwen3_next"]  # on the fast path
GENERAL = [name for name in FAMILIES if name not in FAST]
_SETTINGS["gpt2"] = {"n_embd": 32, "n_layer": 2, "n_head": 4}
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking is false %}!{% endif %}{% endif %}"
)


def tokenizer(add_bos=False, chat_template=None, words=(), letters=None):
    """One token a byte, behind <pad>, <bos>, <eos> and <end>."""
    tokens = [
        "<pad>",
        "<bos>",
        "<eos>",
        "<end>",
        *(letters or sorted(pre_tokenizers.ByteLevel.alphabet())),
        *words,
    ]
    backend = Tokenizer(
        models.BPE({token: i for i, token in enumerate(tokens)}, [tuple(word) for word in words])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    if add_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", 1)]
        )
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<eos>",
        extra_special_tokens=["<end>"],
    )
    made.chat_template = chat_template
    return made


def model(family="llama", vocabulary=260, seed=0, kind=transformers.AutoModelForCausalLM, **overrides):
    settings = {
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "eos_token_id": EOS,
        "bos_token_id": 1,
    }
    settings |= copy.deepcopy(_SETTINGS.get(family, SHAPE)) | {"pad_token_id": None} | overrides
    torch.manual_seed(seed)
    module = kind.from_config(transformers.AutoConfig.for_model(family, vocab_size=vocabulary, **settings))
    remember_for_long(module)
    return module.eval()


def remember_for_long(module):
    """A new delta rule forgets within a token or two, which would hide a wrong state. Trained ones remember."""
    for layer in module.modules():
        if type(layer).__name__.endswith("GatedDeltaNet"):
            layer.A_log.data = torch.linspace(-6, -1, len(layer.A_log))
            layer.conv1d.weight.data *= 5


def policy(module, words=None, placement=CPU, **options):
    return LanguageModel(
        open_source(module, words or tokenizer()), placement, **{"trainable": True, "longest": 200} | options
    )


def save(folder, module=None, words=None):
    (model() if module is None else module).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return str(folder)


def with_fixed_logits(logits, family="llama", **overrides):
    """A model whose logits are these at every position."""
    module = model(family, vocabulary=len(logits), **overrides)
    module.lm_head = torch.nn.Linear(32, len(logits))
    with torch.no_grad():
        module.lm_head.weight.zero_()
        module.lm_head.bias.copy_(torch.tensor(logits))
    return module


def two_letters():
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0, "b": 1}, [])))
