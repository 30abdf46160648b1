"""Tiny vision models with their real chat templates, transformers' answers for them, and an engine that sees."""

import asyncio
import functools
import importlib.util
import json
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from support import checkpoints, gemma_checkpoints, media, qwen_checkpoints
from tokenmill import LLM, SamplingParams
from tokenmill.frontend.input_processor import process_request
from tokenmill.frontend.local_engine import LocalEngine
from tokenmill.frontend.prepare import prepare_model
from tokenmill.params import Conversation
from tokenmill.pipelines.adapters.vision import VisionAdapter
from tokenmill.server.multimodal import MultimodalProcessor, encoder_config
from tokenmill.settings import ServeSettings
from tokenmill.text.messages import check_messages

FAMILIES = ["gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"]
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
GREEDY = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=20, temperature=0)

_HALF = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
_QWEN = SimpleNamespace(
    id_keys=list(qwen_checkpoints.IMAGE_TOKENS),
    tokens=["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|im_start|>", "<|im_end|>"],
    names={},
    settings=_HALF | {"patch_size": 16, "size": {"shortest_edge": 4 * 32**2, "longest_edge": 60 * 32**2}},
)
_GEMMA3 = SimpleNamespace(
    id_keys=["boi_token_index", "eoi_token_index", "image_token_index"],
    tokens=["<start_of_image>", "<end_of_image>", "<image_soft_token>", "<start_of_turn>", "<end_of_turn>", "<pad>"],
    names={"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    settings=_HALF | {"size": {"height": 96, "width": 96}, "image_seq_length": 36},
)
_GEMMA4 = SimpleNamespace(
    id_keys=list(gemma_checkpoints.MEDIA_TOKENS),
    tokens=[
        "<|image>",
        "<image|>",
        "<|image|>",
        "<|video|>",
        "<|audio>",
        "<audio|>",
        "<|audio|>",
        "<|turn>",
        "<turn|>",
    ],
    names={"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
    settings={"max_soft_tokens": 70, "image_mean": [0, 0, 0], "image_std": [1, 1, 1]},
)
_TEMPLATE_NAMES = {
    "gemma4_unified": "gemma4",
    "qwen3_5": "qwen3_6",
    "qwen3_5_moe": "qwen3_8",
    "qwen3_vl_moe": "qwen3_vl",
}
SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 96,
    "patch_size": 8,
    "vision_use_head": False,
}

WIDE, TALL, SMALL = media.noise(1, 230, 100), media.noise(2, 90, 260), media.noise(3, 20, 30)
TURNS = [
    {"role": "system", "content": "The user asks."},
    {"role": "user", "content": ["Compare ", WIDE, " with ", TALL, SMALL]},
    {"role": "assistant", "content": "The quick brown fox."},
    {"role": "user", "content": [TALL, "And this?"]},
]
# What an mmproj file implies, since it does not have the processor's limits.
MMPROJ_QWEN_SIZE = {"shortest_edge": 256 * 256, "longest_edge": 4096 * 32**2}


def _traits(family):
    return {"gemma3": _GEMMA3, "gemma4": _GEMMA4, "gemma4_unified": _GEMMA4}.get(family, _QWEN)


def family_of(folder):
    return json.loads((folder / "config.json").read_text())["model_type"]


def save(folder, family, base_tokenizer=None, **config):
    """Images are longer than the windows of Gemma's layers, and end at no block's edge."""
    traits = _traits(family)
    inner = Tokenizer.from_str((base_tokenizer or checkpoints.byte_level()).to_str())
    inner.add_special_tokens(traits.tokens)
    # llama.cpp's converter drops the embedding's rows that have no token.
    num_unused = config.get("vocab_size", checkpoints.VOCABULARY) - inner.get_vocab_size() if base_tokenizer else 0
    inner.add_tokens([f"<unused{number}>" for number in range(num_unused)])
    ids = dict(zip(traits.id_keys, map(inner.token_to_id, traits.tokens), strict=False))

    def tokenizer():
        return inner

    if family == "gemma3":
        checkpoints.save(folder, "gemma3_text", tokenizer=tokenizer, **checkpoints.FAMILIES["gemma3_text"] | config)
        _add_siglip(folder, ids)
    else:
        own = (qwen_checkpoints.FAMILIES | gemma_checkpoints.FAMILIES)[family]
        values = own | ids | config
        # With every expert chosen, rounding cannot tip a near tie, which would move all later tokens' logits.
        values |= {key: values["num_experts"] for key in ("num_experts_per_tok", "top_k_experts") if key in values}
        checkpoints.save(folder, family, tokenizer=tokenizer, **values)
    if family == "gemma4":
        _set_clips(folder)
    template = TEMPLATES / f"{_TEMPLATE_NAMES.get(family, family)}.jinja"
    checkpoints.edit_json(folder / "tokenizer_config.json", chat_template=template.read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(traits.settings))
    return folder


def _add_siglip(folder, ids):
    """Makes a gemma3_text checkpoint a gemma3 one, with the released tensor names."""
    text_config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    config = transformers.Gemma3Config(text_config=text_config, vision_config=SIGLIP, mm_tokens_per_image=36, **ids)
    config.architectures = ["Gemma3ForConditionalGeneration"]
    model = transformers.Gemma3Model(config)
    torch.manual_seed(0)

    def edit(tensors):
        tensors.pop("lm_head.weight", None)
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        for name, parameter in model.named_parameters():
            if not name.startswith("language_model."):
                is_norm = "norm" in name and name.startswith("vision_tower") and name.endswith("weight")
                values = torch.randn_like(parameter) * 0.15 + is_norm
                tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = values.bfloat16()

    checkpoints.edit_tensors(folder, edit)
    config.save_pretrained(folder)


def _set_clips(folder):
    """A tower with use_clipped_linears starts with infinite bounds, which would hide their loss."""

    def edit(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("put_min", "put_max")):
                tensor.fill_(-1.25 if name.endswith("min") else 1.5)

    checkpoints.edit_tensors(folder, edit)


def image_processor(family, **settings):
    """transformers' own, on Pillow. The unified model's has only a torchvision form, and resizes as Gemma 4's does."""
    name = {"gemma3": "Gemma3", "gemma4": "Gemma4", "gemma4_unified": "Gemma4"}.get(family, "Qwen2VL")
    return getattr(transformers, f"{name}ImageProcessorPil")(**_traits(family).settings | settings)


def their_pixels(family, inputs):
    """Finishes the unified model's inputs with its own function, which needs no torchvision."""
    if family == "gemma4_unified":
        patches, positions = [], []
        for own, places in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
            count = int((places[:, 0] >= 0).sum())
            merged, at = _unified_module().patches_merge(own[None, :count], places[None, :count], count // 9)
            padding = (0, 0, 0, (len(own) - count) // 9)
            patches.append(torch.nn.functional.pad(merged, padding))
            positions.append(torch.nn.functional.pad(at, padding, value=-1))
        inputs["pixel_values"], inputs["image_position_ids"] = torch.cat(patches), torch.cat(positions)
    return inputs


@functools.cache
def _unified_module():
    importlib.import_module("transformers.image_processing_backends")
    with mock.patch.dict(sys.modules, {"torchvision.transforms.v2": mock.Mock()}):
        return importlib.import_module("transformers.models.gemma4_unified.image_processing_gemma4_unified")


def their_inputs(folder, messages, **settings):
    """From transformers' processor for the family, less its parts for video and audio, which need torchvision."""
    family = family_of(folder)
    traits = _traits(family)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=traits.names)
    parts = {"image_processor": image_processor(family, **settings), "tokenizer": tokenizer}
    if family == "gemma3":
        kind, parts = transformers.Gemma3Processor, parts | {"image_seq_length": 36}
    elif family.startswith("gemma4"):
        kind = transformers.Gemma4Processor if family == "gemma4" else transformers.Gemma4UnifiedProcessor
        parts |= {"feature_extractor": None, "video_processor": None}
    else:
        kind, parts = transformers.Qwen3VLProcessor, parts | {"video_processor": None}
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        processor = kind(**parts)

    spelled = _with_parts(messages, lambda image: {"type": "image"})
    prompt = tokenizer.apply_chat_template(spelled, add_generation_prompt=True, tokenize=False)
    images = [part for each in messages for part in each["content"] if isinstance(part, Image.Image)]
    inputs = processor(text=[prompt], images=[images], add_special_tokens=False, padding=False, return_tensors="pt")
    inputs.pop("num_soft_tokens_per_image", None)
    return their_pixels(family, inputs)


def engine_token_ids(folder, inputs):
    """Inside Gemma 4, transformers too puts padding in place of an image's tokens."""
    token_ids = inputs["input_ids"][0]
    if family_of(folder).startswith("gemma4"):
        token_ids = token_ids.where(inputs["mm_token_type_ids"][0] == 0, 0)
    return token_ids.tolist()


def their_logprobs(folder, inputs, reply):
    """A row for each of the reply's tokens, as `generate` has it when it is made to take them."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    num_prompt_tokens = inputs["input_ids"].shape[1]
    # In Gemma 4, only window layers see ahead in an image, as llama.cpp has it too. The unified model in transformers
    # builds that mask only for a static cache, and otherwise lets every layer see ahead.
    is_unified = family_of(folder) == "gemma4_unified"
    output = model.generate(
        **inputs,
        **{"cache_implementation": "static", "disable_compile": True} if is_unified else {},
        max_new_tokens=len(reply),
        eos_token_id=model.config.text_config.vocab_size,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        prefix_allowed_tokens_fn=lambda _, tokens: [reply[len(tokens) - num_prompt_tokens]],
    )
    return torch.cat(output.logits).log_softmax(1).numpy()


def worst_errors(choice, expected):
    """For each token of a reply, over its likeliest alternatives."""
    rows = zip(choice.logprobs, expected, strict=True)
    return np.array([max(abs(logprob - row[token]) for token, logprob in each.top) for each, row in rows])


def image_part(image, **extra):
    return {"type": "image_url", "image_url": {"url": media.data_url(media.image_file(image)), **extra}}


def as_sent(messages):
    """From messages whose content is text, or a list of texts and images."""
    return _with_parts(messages, image_part)


def _with_parts(messages, spell_image):
    def spell(part):
        return spell_image(part) if isinstance(part, Image.Image) else {"type": "text", "text": part}

    return [
        each if isinstance(each["content"], str) else each | {"content": list(map(spell, each["content"]))}
        for each in messages
    ]


def prepare(model, **settings):
    defaults = {"model": str(model), "threads": 1, "speculate": "off", "quantization": "none"}
    return prepare_model(ServeSettings.parse(defaults | settings))


class SeeingLLM(LLM):
    """The server's path from an image's bytes to the engine, all in this process."""

    def __init__(self, model, **settings):
        self._model = prepare(model, **settings)
        self._engine = LocalEngine(self._model)
        self._lock = threading.RLock()
        adapter = VisionAdapter(encoder_config(self._model))

        async def compute(size, work):
            return work()

        async def run(tiles, *_):
            return adapter.run(tiles, lambda share: None)

        service = SimpleNamespace(settings=self._model.settings, context=self._model.max_model_len, compute=compute)
        self._multimodal = MultimodalProcessor(
            service, self._model, SimpleNamespace(run=run, ready=adapter.ready, metrics=mock.Mock())
        )

    def ask(self, *conversations, params=GREEDY):
        return self.chat([as_sent(messages) for messages in conversations], params, progress=False)

    def _process(self, prompts, params):
        return [asyncio.run(self._process_one(prompt, params)) for prompt in prompts]

    async def _process_one(self, conversation: Conversation, params):
        pictures = []
        check_messages(conversation.messages, pictures)
        claim = mock.Mock(bytes=0)
        inputs = await self._multimodal.load(conversation, pictures, b"", claim)
        prompt = process_request(self._model, inputs.conversation, params)
        await self._multimodal.encode(inputs, prompt, claim)
        return prompt
