"""GGUF files as Ollama's converter spells them give the same model as llama.cpp's spelling."""

import functools
import json

import numpy as np
import pytest
from support import checkpoints, gemma_checkpoints, ggufs, qwen_checkpoints
from support.programs import assert_logits, model_logits, random_tokens

from tokenmill import CheckpointError
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.checkpoint import open_checkpoint, read_model_spec

pytestmark = pytest.mark.slow

TOKENS = random_tokens(30, seed=4)
CONFIGS = qwen_checkpoints.FAMILIES | {"gemma4": gemma_checkpoints.SIZES["26B-A4B"]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        tokenizer = checkpoints.sentencepiece if family == "gemma4" else checkpoints.byte_level
        return checkpoints.save(tmp_path_factory.mktemp(family), family, tokenizer=tokenizer, **CONFIGS[family])

    return save


def rename(out, usual, theirs):
    out.tensors[0] = {name.replace(usual, theirs): info for name, info in out.tensors[0].items()}


def take(out, key):
    field = out.kv_data[0].pop(f"{out.arch}.{key}", None)
    return field and field.value


def as_ollama(out):
    rename(out, "ssm_dt.bias", "ssm_dt")
    rename(out, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    for name in ("v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.input_projection.weight", "mtp.fc.weight"):
        out.add_tensor(name, np.ones(4, np.float32))
    for key in ("vision.block_count", "audio.block_count", "image_token_id", "vision_start_token_id"):
        out.add_uint32(f"{out.arch}.{key}", 7)

    if sections := take(out, "rope.dimension_sections"):
        out.add_array(f"{out.arch}.mrope_sections", sections[:3])
        out.add_array(f"{out.arch}.rope.mrope_section", sections[:3])
        out.add_bool(f"{out.arch}.rope.mrope_interleaved", True)
    if num_deepstack_layers := take(out, "n_deepstack_layers"):
        out.add_array(f"{out.arch}.vision.deepstack_visual_indexes", list(range(num_deepstack_layers)))
    if take(out, "full_attention_interval"):
        num_kv_heads = take(out, "attention.head_count_kv")
        out.add_head_count_kv([0 if f"blk.{block}.ssm_a" in out.tensors[0] else num_kv_heads for block in range(4)])
    if out.arch.startswith("qwen35"):
        out.add_bool(f"{out.arch}.ssm.v_head_reordered", True)
    if out.arch.endswith(("moe", "next")):
        out.add_bool(f"{out.arch}.norm_top_k_prob", True)


@pytest.mark.parametrize("family", CONFIGS)
def test_the_logits_match_transformers(saved, tmp_path, family):
    folder = saved(family)
    path = tmp_path / "blob"
    ggufs.write(folder, path, edit=as_ollama)
    assert_logits(model_logits(ReferenceBackend(), path, TOKENS), checkpoints.expected_logits(folder, TOKENS), path)
    # Text cannot show these.
    own, original = (read_model_spec(open_checkpoint(each)) for each in (path, folder))
    assert own.attentions[0].rope.axes == original.attentions[0].rope.axes
    assert own.num_deepstack_layers == original.num_deepstack_layers


def test_gemmas_tokenizer_takes_the_listed_merges_and_adds_no_space(saved, tmp_path):
    folder = saved("gemma4")
    merges = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"][::2]

    def edit(out):
        out.add_tokenizer_pre("gemma4")
        out.add_token_merges([" ".join(pair) for pair in merges])

    ggufs.write(folder, tmp_path / "blob", edit=edit)
    tokenizer = json.loads(open_checkpoint(tmp_path / "blob").tokenizer()[0])
    assert tokenizer["model"]["merges"] == merges
    assert [step["type"] for step in tokenizer["normalizer"]["normalizers"]] == ["Replace"]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda out: out.add_bool("qwen35moe.ssm.v_head_reordered", False), "v_head_reordered is not true"),
        (lambda out: out.add_bool("qwen35moe.rope.mrope_interleaved", False), "mrope_interleaved is not true"),
        (lambda out: out.add_bool("qwen35moe.norm_top_k_prob", False), "norm_top_k_prob is not true"),
        (lambda out: out.add_array("qwen35moe.mrope_sections", [9, 9, 9]), "mrope_sections differs from"),
        (lambda out: out.add_head_count_kv([0, 1, 2, 0]), "head_count_kv differs between layers"),
    ],
)
def test_a_key_that_asks_for_other_arithmetic_is_refused(saved, tmp_path, edit, named):
    ggufs.write(saved("qwen3_5_moe"), tmp_path / "blob", edit=edit)
    with pytest.raises(CheckpointError, match=named):
        read_model_spec(open_checkpoint(tmp_path / "blob"))
