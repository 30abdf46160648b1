"""Qwen3.5, Qwen3-Next and Qwen3-VL, from each layout of their files, against transformers."""

import functools
import json
import re

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support import checkpoints, devices, ggufs, qwen_checkpoints
from support.ggufs import TYPES
from support.plans import DATA, needs_data
from support.programs import assert_logits, model_logits, random_tokens

from tokenmill import CheckpointError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.checkpoint import open_checkpoint, read_model_spec
from tokenmill.json_config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import read_spec
from tokenmill.models.layers import check_runnable
from tokenmill.models.spec import DeltaRuleSpec

pytestmark = [pytest.mark.slow, devices.QUIET]

# With these, no router is so near a tie that float16 KV would break it the other way.
TOKENS = random_tokens(70, seed=4)
FAMILIES = qwen_checkpoints.FAMILIES


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Gives a family's checkpoint and its logits in transformers."""

    @functools.cache
    def save(family, **changes):
        folder = checkpoints.save(tmp_path_factory.mktemp(family), family, **FAMILIES[family] | changes)
        return folder, checkpoints.expected_logits(folder, TOKENS)

    return save


def kernels(precision="none"):
    return CpuBackend(precision, 1, instruction_sets()[0])


def load(path):
    checkpoint = open_checkpoint(path)
    return Decoder(read_model_spec(checkpoint), checkpoint.weights(), ReferenceBackend())


def relative_error(actual, expected):
    return np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_release_matches_transformers_on_every_backend(released, family):
    folder, expected = released(family)
    for backend in (ReferenceBackend(), kernels(), devices.backend(fused=False)):
        assert_logits(model_logits(backend, folder, TOKENS, chunk_size=29), expected, folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {"tie_word_embeddings": True, "attention_bias": True, "rms_norm_eps": 0.05}),
        ("qwen3_5_moe_text", {"stacked_experts": False}),
        ("qwen3_5", {"tie_word_embeddings": True, "linear_num_value_heads": 12, "linear_key_head_dim": 16}),
        ("qwen3_next", {"stacked_experts": True, "linear_value_head_dim": 48, "linear_conv_kernel_dim": 2}),
        ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_num_value_heads": 4}),
        ("qwen3_vl_moe", {"mlp_only_layers": [0], "tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_a_variant_matches_transformers(tmp_path, family, changes):
    folder = checkpoints.save(tmp_path, family, **FAMILIES[family.removesuffix("_text")] | changes)
    assert_logits(model_logits(kernels(), folder, TOKENS, 29), checkpoints.expected_logits(folder, TOKENS), folder)


@pytest.mark.parametrize("width", [32, 64])
def test_transposed_experts_are_noticed_although_one_of_their_matrices_is_square(tmp_path, width):
    config = FAMILIES["qwen3_vl_moe"] | {"moe_intermediate_size": width}
    transposed = checkpoints.save(tmp_path / "transposed", "qwen3_vl_moe", **config)
    unstacked = checkpoints.save(tmp_path / "unstacked", "qwen3_vl_moe", **config, stacked_experts=False)
    assert np.array_equal(model_logits(kernels(), transposed, TOKENS), model_logits(kernels(), unstacked, TOKENS))


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.05), ("int4", 0.4)])
def test_weights_rounded_at_load_stay_close(released, precision, tolerance):
    folder, expected = released("qwen3_5_moe", output_scale=0.1)
    assert relative_error(model_logits(kernels(precision), folder, TOKENS), expected) < tolerance


# Real configs and names


@needs_data
@pytest.mark.parametrize(
    ("name", "num_delta_rule_layers", "num_attention_layers", "num_rotated_pairs"),
    [
        ("Qwen--Qwen3.5-27B", 48, 16, 32),
        ("nvidia--Qwen3.6-27B-NVFP4", 48, 16, 32),
        ("Qwen--Qwen3.5-35B-A3B", 30, 10, 32),
        ("TokenRhythm--NeoHorse-1-9B", 24, 8, 32),
        ("Qwen--Qwen3-Next-80B-A3B", 36, 12, 32),
        ("Qwen--Qwen3-VL-8B-Instruct", 0, 36, 64),
    ],
)
def test_a_real_config_is_accepted(name, num_delta_rule_layers, num_attention_layers, num_rotated_pairs):
    model = read_spec(Config.read(DATA / "configs" / f"{name}.json"))
    check_runnable(model)
    assert sum(isinstance(mixer, DeltaRuleSpec) for mixer in model.mixers) == num_delta_rule_layers
    assert len(model.attentions) == num_attention_layers
    rope = model.attentions[0].rope
    assert len(rope.frequencies) == num_rotated_pairs
    assert bool(rope.axes) == ("Next" not in name)
    assert model.num_deepstack_layers == (3 if "VL" in name else 0)
    assert not model.tie_word_embeddings


def listed_names(path):
    names = set()
    for line in path.read_text().splitlines():
        if line.startswith("#"):
            continue
        start, choices, end = re.fullmatch(r"([^{]*)(?:\{(.*)\})?(.*)", line.split()[0]).groups("")
        names |= {f"{start}{choice}{end}" for choice in choices.split(",")}
    return names


@needs_data
@pytest.mark.parametrize(("family", "name"), [("qwen3_5", "Qwen3.6-27B"), ("qwen3_5_moe", "Qwen3.6-35B-A3B")])
def test_the_tiny_checkpoints_have_the_released_names(released, family, name):
    folder, _ = released(family)
    with safe_open(folder / "model.safetensors", "numpy") as file:
        names = [each for each in file.keys() if not each.startswith(("model.visual.", "mtp.layers."))]  # noqa: SIM118
    names = {re.sub(r"model\.language_model\.layers\.\d+", "L", each) for each in names}
    assert names == listed_names(DATA / "tensors" / f"Qwen--{name}.txt")


# Refusals


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attn_output_gate": False}, "attn_output_gate is false"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads is 3, which does not divide 8 value heads"),
        ({"linear_key_head_dim": 24}, "linear_key_head_dim is 24; it must be a multiple of 16"),
        ({"linear_value_head_dim": 512}, "linear_value_head_dim is 512; it must be a multiple of 16, up to 256"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types names 'sliding_attention'"),
        ({"model_type": "qwen3_5_moe_text"}, "model_type is 'qwen3_5_moe_text'; supported: qwen3_5_text"),
    ],
)
def test_a_config_is_refused_by_its_key(released, changes, named):
    values = json.loads((released("qwen3_5")[0] / "config.json").read_text())
    values["text_config"] |= changes
    with pytest.raises(CheckpointError, match=f"text_config.{named}"):
        read_spec(Config(values, "config.json: "))


@pytest.mark.parametrize(
    "name",
    [
        "model.language_model.layers.0.linear_attn.conv1d.bias",
        # Qwen3-Next's, whose rows are in another order.
        "model.language_model.layers.0.linear_attn.in_proj_qkvz.weight",
        "model.language_model.layers.4.input_layernorm.weight",
        "mtp.hyper_connection_mixer.weight",
        "mtp.layers.0.indexer.weight",
    ],
)
def test_an_unknown_tensor_is_refused_by_name(released, tmp_path, name):
    folder = checkpoints.copy(released("qwen3_5")[0], tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(4)}))
    with pytest.raises(CheckpointError, match=f"tensor {name} has no place"):
        load(folder)


def test_a_fine_tune_whose_names_transformers_nested_is_the_same_model(released, tmp_path):
    folder, expected = released("qwen3_5")
    folder = checkpoints.copy(folder, tmp_path)
    released_names = set(open_checkpoint(folder).weights().names)

    def nest(tensors):
        for name in list(tensors):
            nested = name.replace("language_model.", "language_model." * 3).replace("visual.", "language_model.visual.")
            tensors[nested] = tensors.pop(name)
        assert any(name.startswith("model.language_model.visual.") for name in tensors)

    checkpoints.edit_tensors(folder, nest)
    assert_logits(model_logits(kernels(), folder, TOKENS), expected, folder)
    assert set(open_checkpoint(folder).weights().names) == released_names


def test_a_rate_of_decay_beyond_float32_is_refused(released, tmp_path):
    folder = checkpoints.copy(released("qwen3_next")[0], tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.1.linear_attn.A_log"].fill_(100))
    with pytest.raises(CheckpointError, match=r"layers\.1\.linear_attn\.A_log is damaged"):
        load(folder)


# GGUF


def fused(**parts_by_name):
    def edit(out):
        tensors = out.tensors[0]
        for block in range(4):
            for name, parts in parts_by_name.items():
                names = [f"blk.{block}.{part}.weight" for part in parts]
                if all(each in tensors for each in names):
                    whole = np.concatenate([tensors.pop(each).tensor for each in names], axis=-2)
                    out.add_tensor(f"blk.{block}.{name}.weight", whole)

    return edit


def with_mtp_block(out, extra="nextn.enorm"):
    """As the converter writes it: a last block with attention, which counts as a layer."""
    for name, info in list(out.tensors[0].items()):
        if name.startswith("blk.2."):
            out.add_tensor(name.replace("blk.2.", "blk.4."), -info.tensor)
    for name in ("nextn.eh_proj", "nextn.hnorm", "nextn.shared_head_norm", extra):
        out.add_tensor(f"blk.4.{name}.weight", np.ones(64, np.float32))
    out.add_block_count(5)
    out.add_nextn_predict_layers(1)
    # The list decides, whatever the interval is.
    out.add_full_attention_interval(4)
    out.add_array(f"{out.arch}.attention.recurrent_layers", [True, True, False, True, False])


def with_one_matrix_by_key_head(out):
    """Early files of Qwen3-Next kept the checkpoint's one matrix."""
    for block in (0, 1, 3):
        qkv, z = (out.tensors[0].pop(f"blk.{block}.{name}.weight").tensor for name in ("attn_qkv", "attn_gate"))
        parts = [part.reshape(4, -1, 64) for part in (*np.split(qkv, [128, 256]), z)]
        out.add_tensor(f"blk.{block}.ssm_in.weight", np.concatenate(parts, axis=1).reshape(-1, 64))


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        *((family, fused()) for family in FAMILIES),
        ("qwen3_5", fused(attn_qkv_gate=["attn_qkv", "attn_gate"], ssm_beta_alpha=["ssm_beta", "ssm_alpha"])),
        ("qwen3_5_moe", fused(ffn_gate_up_exps=["ffn_gate_exps", "ffn_up_exps"])),
        ("qwen3_5_moe", fused(attn_qkv=["attn_q", "attn_k", "attn_v"])),
        ("qwen3_5_moe", with_mtp_block),
        ("qwen3_next", with_one_matrix_by_key_head),
    ],
)
def test_a_gguf_file_in_any_spelling_matches_transformers(released, tmp_path, family, edit):
    folder, expected = released(family)
    path = tmp_path / "model.gguf"
    ggufs.write(folder, path, edit=edit)
    assert_logits(model_logits(kernels(), path, TOKENS, 29), expected, path)
    # Text cannot show these.
    own, original = (read_model_spec(open_checkpoint(each)) for each in (path, folder))
    assert own.attentions[0].rope.axes == original.attentions[0].rope.axes
    assert own.num_deepstack_layers == original.num_deepstack_layers


def test_a_type_for_each_tensor_is_not_rounded_again(released, tmp_path):
    kinds = {"attn_qkv": TYPES.Q5_1, "attn_gate": TYPES.Q4_0, "ssm_beta": TYPES.F32, "ssm_alpha": TYPES.F32}
    path = tmp_path / "model.gguf"
    ggufs.write(
        released("qwen3_5_moe", output_scale=0.1)[0], path, lambda name: kinds.get(name.split(".")[-2], TYPES.Q8_0)
    )
    backend = kernels()
    assert relative_error(model_logits(backend, path, TOKENS), model_logits(ReferenceBackend(), path, TOKENS)) < 0.05
    assert not backend.precisions.notices()


def only_the_mtp_block(out):
    with_mtp_block(out)
    for name in list(out.tensors[0]):
        if name.startswith("blk.") and not name.startswith("blk.4."):
            del out.tensors[0][name]


def growing_state(out):
    out.tensors[0]["blk.1.ssm_a"].tensor[3] = 0.5


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (functools.partial(with_mtp_block, extra="nextn.hc_head_up"), "tensor blk.4.nextn.hc_head_up.weight has no"),
        (lambda out: out.add_tensor("blk.4.attn_norm.weight", np.ones(64, "f")), "blk.4.attn_norm.weight has no place"),
        (lambda out: out.add_tensor("rope_bias.weight", np.ones(8, "f")), "rope_bias.weight has no place"),
        (only_the_mtp_block, "has only an MTP head"),
        (growing_state, "tensor blk.1.ssm_a is damaged"),
        (lambda out: out.add_ssm_inner_size(250), "ssm.inner_size is 250, which 8 heads do not divide"),
        (lambda out: out.add_array("qwen35.attention.recurrent_layers", [True]), "has 1 entries for 4 blocks"),
        (lambda out: out.add_rope_dimension_sections([2, 2, 2, 2]), "rope.dimension_sections has a fourth"),
        (lambda out: out.add_ssm_dt_b_c_rms(True), "ssm.dt_b_c_rms is set"),
    ],
)
def test_a_gguf_file_is_refused_by_name(released, tmp_path, edit, named):
    path = tmp_path / "model.gguf"
    ggufs.write(released("qwen3_5")[0], path, edit=edit)
    with pytest.raises(CheckpointError, match=named):
        load(path)
