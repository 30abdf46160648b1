"""Tiny random checkpoints, written by transformers as real ones are."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from support import gemma_checkpoints, qwen_checkpoints

transformers.logging.disable_progress_bar()

VOCABULARY = 400
BOS, EOS, TURN = 0, 1, 2
SPECIAL = ["<s>", "</s>", "<|turn|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the user asks the assistant a question.",
    "if x :\n    return y  # one two three four five, hello world",
]


_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.3, "logits_scaling": 2.0}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "truncate": False}
# Each with whatever sets it apart from Llama switched on, and any window shorter than the tests' prompts.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "mixtral": _EXPERTS | {"sliding_window": 33},
    "qwen3_moe": {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gpt_oss": _EXPERTS | {"sliding_window": 20, "rope_parameters": _YARN | {"rope_theta": 150_000.0}},
    "gemma3_text": {"num_hidden_layers": 7, "sliding_window": 32, "query_pre_attn_scalar": 16},
    "phi3": {"sliding_window": 47, "pad_token_id": 0},
    "smollm3": {"num_hidden_layers": 4, "pad_token_id": 0},
    "lfm2": {
        "num_hidden_layers": 4,
        "full_attn_idxs": [2],
        # Each of four ranks needs a group of the convolution's channels.
        "hidden_size": 128,
        "intermediate_size": 160,
        "block_multiple_of": 16,
    },
    # Between them, these have every block of the Qwen hybrids. tests/models/test_qwen.py has the other families.
    "qwen3_5": qwen_checkpoints.FAMILIES["qwen3_5"],
    "qwen3_next": qwen_checkpoints.FAMILIES["qwen3_next"],
}


def _with_bos(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return _with_bos(tokenizer)


def sentencepiece():
    """Laid out as Llama 2's and Mistral's are: a space marker, byte fallback, and a first space to strip."""
    merges = [("▁", "a"), ("▁", "▁"), ("i", "f"), ("▁", "if"), ("▁", "x"), ("▁", ":"), ("▁", ".")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz:."]
    pieces += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _with_bos(tokenizer)


def save(folder, family="llama", *, tokenizer=byte_level, dtype=torch.bfloat16, shard_size="1GB", **config):
    defaults = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    if family in qwen_checkpoints.MODEL_TYPES:
        qwen_checkpoints.write(folder, family, defaults | config, dtype)
    elif family in gemma_checkpoints.MODEL_TYPES:
        gemma_checkpoints.write(folder, family, defaults | config, dtype)
    else:
        _write(folder, family, defaults | config, dtype, shard_size)
    tokenizer().save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**names, "chat_template": TEMPLATE}))
    return folder


def _write(folder, family, values, dtype, shard_size):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **values))
    # Large enough that attention is sharp, and that a lost bias or norm weight shows.
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name and "gemma" not in family), std=0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)


def copy(folder, to):
    return shutil.copytree(folder, to / "model")


def edit_json(path, *removed, **values):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(kept | values))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def load(folder, **options):
    """The model in transformers."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    if model_type in qwen_checkpoints.MODEL_TYPES:
        return qwen_checkpoints.load(folder, **options)
    if model_type in gemma_checkpoints.MODEL_TYPES:
        return gemma_checkpoints.load(folder, **options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def expected_logits(folder, tokens):
    model = load(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()
