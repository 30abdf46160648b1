"""Gemma 4 in each of its sizes, from safetensors and from GGUF, against transformers."""

import contextlib
import functools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import checkpoints, devices, gemma_checkpoints, ggufs
from support.ggufs import TYPES
from support.programs import TOLERANCE, assert_logits, logits_of_prompts, model_logits, random_tokens
from support.specs import model_spec

from tokenmill import LLM, CheckpointError, SamplingParams, SettingsError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.reference.program import ReferenceProgram
from tokenmill.backends.step import Chunk, Sampling
from tokenmill.checkpoint import open_checkpoint, read_model_spec
from tokenmill.checkpoint.weights import Weights
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.decoder import Decoder, Headless
from tokenmill.settings import EngineSettings
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.model_bytes import weight_bytes
from tokenmill.sizing.parallel import Split, split_model
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms.cpu_loading import measure

pytestmark = [pytest.mark.slow, devices.QUIET]

TOKENS = random_tokens(70)
AUDIO_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 16}
SIZES = {
    "E2B": ("gemma4", gemma_checkpoints.SIZES["E2B"] | {"audio_config": AUDIO_TOWER}),
    "12B": ("gemma4_unified", gemma_checkpoints.FAMILIES["gemma4_unified"] | {"audio_config": {"audio_embed_dim": 8}}),
    "26B-A4B": ("gemma4", gemma_checkpoints.SIZES["26B-A4B"]),
    "31B": ("gemma4", gemma_checkpoints.SIZES["31B"]),
    "everything": ("gemma4_text", gemma_checkpoints.FAMILIES["gemma4"]),
}
LAYERS = "model.language_model.layers"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Gives a size's checkpoint and its logits in transformers."""

    @functools.cache
    def save(size):
        model_type, config = SIZES[size]
        folder = checkpoints.save(tmp_path_factory.mktemp(size), model_type, **config)
        return folder, checkpoints.expected_logits(folder, TOKENS)

    return save


def kernels(precision="none"):
    return CpuBackend(precision, 1, instruction_sets()[0])


def load(path, backend=None):
    checkpoint = open_checkpoint(path)
    return Decoder(read_model_spec(checkpoint), checkpoint.weights(), backend or ReferenceBackend())


def program_of(backend, folder):
    """With room for two requests of all the tokens."""
    cache = CacheConfig.of(read_model_spec(open_checkpoint(folder)).cache_specs, len(TOKENS), use_windows=False)
    num_blocks = cache.max_blocks(len(TOKENS))
    limits = Limits(len(TOKENS), 2, 2 * len(TOKENS), 8, 2 * num_blocks, cache=cache)

    def chunk(request, start, end, logit_rows):
        blocks = list(range(request * num_blocks, (request + 1) * num_blocks))
        return Chunk(request, TOKENS, len(TOKENS), start, end, logit_rows, blocks, Sampling())

    return backend.compile(load(folder, backend), limits), chunk


@pytest.mark.parametrize("size", SIZES)
def test_a_release_matches_transformers_on_every_backend(released, size):
    folder, expected = released(size)
    for backend in (ReferenceBackend(), kernels(), devices.backend(fused=False)):
        assert_logits(model_logits(backend, folder, TOKENS, chunk_size=29), expected, folder)


@pytest.mark.parametrize("size", SIZES)
def test_a_gguf_file_matches_transformers(released, tmp_path, size):
    folder, expected = released(size)
    ggufs.write(folder, path := tmp_path / "model.gguf")
    assert_logits(model_logits(kernels(), path, TOKENS), expected, path)


def test_no_quantized_tensor_is_rounded_again(tmp_path):
    config = gemma_checkpoints.FAMILIES["gemma4"] | {"intermediate_size": 96}
    folder = checkpoints.save(tmp_path, "gemma4_text", **config)

    def kind(name):
        # As in real mixes, the types differ within one stack.
        return TYPES.Q8_0 if re.search("attn_k|token_embd", name) else TYPES.Q5_0

    ggufs.write(folder, path := tmp_path / "model.gguf", kind)
    backend = kernels()
    actual = logits_of_prompts(backend, path, len(TOKENS))
    exact = logits_of_prompts(ReferenceBackend(), path, len(TOKENS))
    assert not backend.precisions.notices()
    assert np.median(np.linalg.norm(actual - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.1


@pytest.mark.parametrize("backend", [ReferenceBackend, kernels, lambda: devices.backend(fused=False)])
def test_prefill_gives_the_same_logits_for_the_rows_that_it_keeps(released, backend):
    folder, expected = released("E2B")
    program, chunk = program_of(backend(), folder)
    assert program.run([chunk(0, 0, 30, logit_rows=0)]) == []
    program.run([chunk(1, 0, 45, logit_rows=3), chunk(0, 30, 50, logit_rows=1)])
    assert np.abs(program.logits() - expected[[42, 43, 44, 49]]).max() < TOLERANCE
    program.run([chunk(0, 50, 60, logit_rows=0), chunk(1, 45, 46, logit_rows=1)])
    assert np.abs(program.logits() - expected[[45]]).max() < TOLERANCE


def test_layers_that_share_kv_run_only_for_logit_rows(released, monkeypatch):
    rows_by_layer = []
    attend = ReferenceProgram.attend

    def counting(self, queries, layer):
        rows_by_layer.append(len(queries))
        return attend(self, queries, layer)

    monkeypatch.setattr(ReferenceProgram, "attend", counting)
    program, chunk = program_of(ReferenceBackend(), released("E2B")[0])
    program.run([chunk(0, 0, 45, logit_rows=2)])
    assert rows_by_layer == [45, 45, 45, 45, 2, 2]


def test_only_a_steps_own_rows_of_the_per_layer_table_are_read(released, monkeypatch):
    read = []
    stored = Weights._stored

    def noting(self, name, *shape):
        found = stored(self, name, *shape)
        if "embed_tokens_per_layer" not in name:
            return found
        return replace(found, read=lambda rows: (read.extend(rows), found.read(rows))[1])

    monkeypatch.setattr(Weights, "_stored", noting)
    program, chunk = program_of(kernels("int8"), released("E2B")[0])
    program.run([chunk(0, 0, 10, logit_rows=1)])
    assert set(read) == set(TOKENS[:10])


@pytest.mark.parametrize("quantization", ["int4", "int8", "none"])
@pytest.mark.parametrize("size", ["E2B", "everything"])
def test_planned_weights_equal_the_packed_ones(released, size, quantization):
    checkpoint = open_checkpoint(released(size)[0])
    model = read_model_spec(checkpoint)
    packed = measure(ModelConfig("", None, "", quantization), checkpoint, model, instruction_sets()[0])
    assert weight_bytes(model, quantization) == packed.num_bytes


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_experts_may_each_have_their_own_tensors(released, tmp_path, module):
    """As quantized releases have them."""
    folder, expected = released("26B-A4B")
    folder = checkpoints.copy(folder, tmp_path)

    def unstack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            layer, _, role = name.partition(".experts.")
            roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
            for expert, matrix in enumerate(tensors.pop(name)):
                for own_role, part in zip(roles, matrix.chunk(len(roles)), strict=True):
                    tensors[f"{layer}.{module}.{expert}.{own_role}.weight"] = part.clone()

    checkpoints.edit_tensors(folder, unstack)
    assert_logits(model_logits(kernels(), folder, TOKENS), expected, folder)


def test_the_test_checkpoints_hold_what_a_text_model_never_reads(released):
    names = [*load_file(released("E2B")[0] / "model.safetensors"), *load_file(released("12B")[0] / "model.safetensors")]
    towers = {name.split(".")[1] for name in names} - {"language_model"}
    assert towers == {"vision_tower", "embed_vision", "vision_embedder", "audio_tower", "embed_audio"}
    assert f"{LAYERS}.5.self_attn.v_proj.weight" in names


@pytest.mark.parametrize(
    ("size", "name"),
    [
        ("E2B", "model.video_tower.proj.weight"),
        ("E2B", f"{LAYERS}.5.self_attn.k_gate.weight"),
        ("E2B", f"{LAYERS}.0.router.scale"),
        ("E2B", f"{LAYERS}.6.self_attn.k_proj.weight"),
        # In a layer whose values are its keys.
        ("31B", f"{LAYERS}.1.self_attn.v_proj.weight"),
        ("31B", "model.language_model.embed_tokens_per_layer.weight"),
    ],
)
def test_an_unknown_tensor_is_refused_by_name(released, tmp_path, size, name):
    folder = checkpoints.copy(released(size)[0], tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(4)}))
    with pytest.raises(CheckpointError, match=f"tensor {name} has no place"):
        load(folder)


@pytest.mark.parametrize("file_format", ["safetensors", "gguf"])
@pytest.mark.parametrize(("layer", "stages"), [(None, set()), (0, {0}), (1, {0}), (2, {1}), (5, {2}), (6, {0, 1, 2})])
def test_a_pipeline_refuses_an_unknown_tensor_in_the_stage_of_its_layer(released, tmp_path, file_format, layer, stages):
    path = checkpoints.copy(released("26B-A4B")[0], tmp_path)
    extra = [] if layer is None else [f"{layer}.mystery.weight"]
    if file_format == "gguf":
        folder, path = path, tmp_path / "model.gguf"
        ggufs.write(folder, path, edit=lambda out: [out.add_tensor(f"blk.{name}", np.ones(4, "f")) for name in extra])
    else:
        added = {f"{LAYERS}.{name}": torch.ones(4) for name in extra}
        checkpoints.edit_tensors(path, lambda tensors: tensors.update(added))

    checkpoint = open_checkpoint(path)
    for stage, part in enumerate(Split(stages=(2, 2, 2)).parts):
        refusal = pytest.raises(CheckpointError, match=f"{layer}.mystery.weight has no place")
        with refusal if stage in stages else contextlib.nullcontext():
            Decoder(read_model_spec(checkpoint), checkpoint.weights(), ReferenceBackend(), part)


@pytest.mark.parametrize("name", ["layer_scalar", "router.scale", "router.per_expert_scale", "self_attn.v_proj.weight"])
def test_a_missing_tensor_is_refused_by_name(released, tmp_path, name):
    folder = checkpoints.copy(released("26B-A4B")[0], tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors.pop(f"{LAYERS}.2.{name}"))
    with pytest.raises(CheckpointError, match=f"layers.2.{name} is missing"):
        load(folder)


def test_it_cannot_embed(released):
    checkpoint = open_checkpoint(released("31B")[0])
    with pytest.raises(CheckpointError, match="gemma4 has heads or embeddings that differ by layer"):
        Headless(read_model_spec(checkpoint), checkpoint.weights(), ReferenceBackend())


def stages_of_e4b(**settings):
    model = model_spec(42, 2560, 10_240, 8, 2, 256, 262_144, "gemma4_text", num_kv_shared_layers=18)
    return split_model(model, EngineSettings.parse({"model": "m", **settings}), is_grouped=True).stages


@pytest.mark.parametrize(
    ("pp_size", "expected"), [(2, (22, 20)), (3, (11, 11, 20)), (5, (5, 6, 5, 6, 20)), (23, (*[1] * 22, 20))]
)
def test_a_pipeline_keeps_shared_kv_in_its_last_stage(pp_size, expected):
    assert stages_of_e4b(pipeline_parallel_size=pp_size) == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"pipeline_parallel_size": 24}, "layers 22 to 41 share KV, so they must be in one stage. Any size up to 23"),
        ({"pipeline_parallel_size": 2, "pipeline_layers": "23,19"}, "Layer 24 reads the KV of layer 22, .* least 20"),
        ({"tensor_parallel_size": 3}, "Sizes that work: 2, 4, 8. Any --pipeline-parallel-size up to 23 works"),
    ],
)
def test_a_split_that_cannot_work_says_what_would(settings, reason):
    with pytest.raises(SettingsError, match=reason):
        stages_of_e4b(**settings)


@pytest.mark.parametrize("file_format", ["safetensors", "gguf"])
def test_suppressed_tokens_are_not_generated(tiny, tmp_path, file_format):
    """The 12B names its marks for the end of an image and of audio."""

    def first_token(suppressed, **params):
        if file_format == "gguf":
            key = "tokenizer.ggml.suppress_tokens"
            ggufs.write(tiny, path := tmp_path / f"{suppressed}.gguf", edit=lambda out: out.add_array(key, suppressed))
        else:
            path = checkpoints.save(tmp_path / str(suppressed))
            checkpoints.edit_json(path / "generation_config.json", suppress_tokens=suppressed)
        with contextlib.closing(LLM(path, quantization="none", threads=1)) as llm:
            [result] = llm.generate(TOKENS, SamplingParams(max_tokens=1, temperature=0, **params))
        return result.choices[0].token_ids[0]

    best, second = np.argsort(-checkpoints.expected_logits(tiny, TOKENS)[-1])[:2].tolist()
    assert first_token([best]) == second
    assert first_token([best, second], logit_bias={best: 0}) == best
    with pytest.raises(CheckpointError, match="suppress_tokens holds 400, which is not one of 400 tokens"):
        first_token([400])
