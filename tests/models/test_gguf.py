"""GGUF files, against the gguf package and against the checkpoints that they were made from."""

import random

import gguf
import numpy as np
import pytest
from support import checkpoints, devices, ggufs
from support.ggufs import TYPES
from support.programs import assert_logits, model_logits, random_tokens
from support.servers import HELLO

from tokenmill import LLM, CheckpointError, SamplingParams, TokenmillError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.ops import Linear
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.checkpoint import open_checkpoint
from tokenmill.checkpoint.gguf.blocks import BLOCKS
from tokenmill.stored import Stored

TOKENS = random_tokens(100)
GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=2)
TEXTS = ["The quick brown fox, 12345!", "  if x :\n\treturn  y ", "żółć 你好 🙂", "a</s>a <|turn|> x", " "]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for K-quants."""
    return checkpoints.save(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=256, head_dim=64)


@pytest.fixture
def file(tiny, tmp_path):
    ggufs.write(tiny, path := tmp_path / "tiny.gguf")
    return path


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *BLOCKS])
def test_each_type_reads_as_the_package_does_and_is_not_rounded_again(wide, tmp_path, name):
    expected = ggufs.write(wide, path := tmp_path / "model.gguf", TYPES[name])
    stored = open_checkpoint(path).weights().matrix(module := "model.layers.1.mlp.down_proj", 256, 256)
    assert np.array_equal(stored.floats(), expected[f"{module}.weight"])

    backend = CpuBackend("none", 2, instruction_sets()[0])
    actual, exact = model_logits(backend, path, TOKENS[:8]), model_logits(ReferenceBackend(), path, TOKENS[:8])
    assert np.linalg.norm(actual - exact) < 0.1 * np.linalg.norm(exact)
    assert not backend.precisions.notices()
    on_torch = model_logits(devices.backend(fused=False), path, TOKENS[:8])
    assert np.linalg.norm(on_torch - exact) < 0.01 * np.linalg.norm(exact)


# A file has no way to say which of Qwen2's layers have a window.
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_every_family_matches_transformers(tmp_path, family):
    folder = checkpoints.save(tmp_path, family, **({} if family == "qwen2" else checkpoints.FAMILIES[family]))
    ggufs.write(folder, path := tmp_path / "model.gguf")
    actual = model_logits(CpuBackend("none", 2, instruction_sets()[0]), path, TOKENS)
    assert_logits(actual, checkpoints.expected_logits(folder, TOKENS), path)


def test_queries_and_keys_are_put_back_in_order_in_a_fused_tensor(tiny, tmp_path):
    def fuse(out):
        for layer in range(2):
            parts = [out.tensors[0].pop(f"blk.{layer}.attn_{x}.weight").tensor for x in "qkv"]
            out.add_tensor(f"blk.{layer}.attn_qkv.weight", np.concatenate(parts))

    ggufs.write(tiny, path := tmp_path / "model.gguf", edit=fuse)
    assert_logits(model_logits(ReferenceBackend(), path, TOKENS), checkpoints.expected_logits(tiny, TOKENS), path)


def test_an_end_token_of_the_wrong_type_and_a_size_for_each_layer_are_understood(tiny, tmp_path):
    def edit(out):
        out.kv_data[0]["tokenizer.ggml.tokens"].value[-1] = "<|end|>"
        out.add_head_count_kv([2, 2])

    ggufs.write(tiny, path := tmp_path / "model.gguf", edit=edit)
    assert LLM(path)._model.defaults.end_tokens == {1, 399}


def test_rotary_factors_in_a_tensor_are_used(tmp_path):
    folder = checkpoints.save(tmp_path, rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4})
    ggufs.write(
        folder,
        path := tmp_path / "model.gguf",
        edit=lambda out: out.add_tensor("rope_freqs.weight", np.full(8, 4, "f")),
    )
    assert_logits(model_logits(ReferenceBackend(), path, TOKENS), checkpoints.expected_logits(folder, TOKENS), path)


@pytest.mark.parametrize("model", ["tiny", "tiny_sentencepiece"])
def test_the_embedded_tokenizer_and_template_give_the_same_reply(request, tmp_path, model):
    ggufs.write(folder := request.getfixturevalue(model), path := tmp_path / "model.gguf", TYPES.BF16)
    ours, original = LLM(path), LLM(folder, quantization="none")
    assert [ours.tokenize(text) for text in TEXTS] == [original.tokenize(text) for text in TEXTS]
    [a], [b] = ours.chat(HELLO, GREEDY), original.chat(HELLO, GREEDY)
    assert (a.prompt_token_ids, a.choices[0].logprobs[0].logprob) == (
        b.prompt_token_ids,
        b.choices[0].logprobs[0].logprob,
    )
    assert a.choices[0].token_ids == b.choices[0].token_ids


def test_split_files_load_from_any_part_and_a_missing_one_is_named(tiny, file, tmp_path):
    ggufs.write(tiny, tmp_path / "split.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("split-*.gguf"))
    expected = LLM(file).chat(HELLO, GREEDY)[0].choices
    assert [LLM(part).chat(HELLO, GREEDY)[0].choices for part in (first, third)] == [expected] * 2
    second.write_bytes(third.read_bytes())
    with pytest.raises(CheckpointError, match="does not belong"):
        LLM(first)
    second.unlink()
    with pytest.raises(CheckpointError, match=second.name):
        LLM(first)
    with pytest.raises(CheckpointError, match="00001-of-00003"):
        LLM(first.rename(tmp_path / "renamed.gguf"))


def test_a_mix_is_served_as_it_is_and_start_up_says_what_a_flag_rounds_again(wide, tmp_path, serve):
    kinds = {"attn_k": TYPES.F16, "attn_v": TYPES.Q3_K, "ffn_up": TYPES.Q5_K, "token_embd": TYPES.IQ3_S}
    ggufs.write(wide, path := tmp_path / "model.gguf", lambda name: kinds.get(name.split(".")[-2], TYPES.Q4_K))
    # The second start maps the weights that the first packed.
    assert LLM(path).chat(HELLO, GREEDY)[0].choices == LLM(path).chat(HELLO, GREEDY)[0].choices
    assert "Rounded again" not in "".join(LLM(path)._model.describe())
    server = serve("--layer-quantization", "*.mlp.*=int4", model=path)
    assert server.complete("hello", max_tokens=4).status == 200
    assert "GGUF Q4_K + " in server.stderr
    assert [line.split(",")[0] for line in server.stderr.splitlines() if "Rounded again" in line] == [
        f"Rounded again: 2 matrices from {kind} to int4" for kind in ("Q4_K", "Q5_K")
    ]


@pytest.mark.parametrize("name", BLOCKS)
def test_each_type_takes_little_more_memory_than_in_its_file(name):
    blocks = ggufs.blocks_of(np.ones((32, 2048), np.float32), TYPES[name])
    stored = Stored("", 32, 2048, BLOCKS[name].scheme, lambda rows: BLOCKS[name].decode(blocks[rows]), name)
    matrix = CpuBackend("none", 1, instruction_sets()[0]).matrix(Linear([stored]))
    assert matrix.first.bytes <= 1.08 * blocks.nbytes


@pytest.mark.parametrize("name", BLOCKS)
def test_a_tensor_parallel_shard_of_each_type_has_the_same_weights(name):
    blocks = ggufs.blocks_of(np.random.default_rng(0).random((3, 512), np.float32), TYPES[name])
    whole = BLOCKS[name].decode(blocks)
    for columns in (range(256, 512), range(96, 288), range(16, 48)):
        assert np.array_equal(whole.cut(columns).floats(), gguf.dequantize(blocks, TYPES[name])[:, columns])


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda out: out.add_string("general.architecture", "mamba"), "'mamba'; supported: .*llama.*tokenmill gateway"),
        (
            lambda out: out.add_tensor("blk.0.x", np.zeros((1, 54), "B"), raw_dtype=TYPES.TQ1_0),
            "is TQ1_0; supported.*Q4_K",
        ),
        (lambda out: out.add_uint32("prism.hadamard.version", 1), "hadamard.version is set.*tokenmill gateway"),
        (lambda out: out.add_expert_shared_feed_forward_length(64), "shared_feed_forward_length is set"),
        (lambda out: out.add_head_count_kv([2, 1]), "differs between layers"),
        (lambda out: out.add_rope_freq_base(1.0), "should be above 1"),
        (lambda out: out.add_tokenizer_pre("new"), "tokenizer.ggml.pre is 'new'"),
        (lambda out: out.add_tokenizer_model("t5"), "tokenizer.ggml.model is 't5'"),
        (lambda out: out.add_block_count(3), "blk.2.attn_norm.weight is missing"),
        (lambda out: out.add_block_count(1), "blk.1.attn_k.weight has no place"),
        (lambda out: out.add_feed_forward_length(128), r"blk.0.ffn_gate.weight is \(112, 64\)"),
        (lambda out: out.add_eos_token_id(400), "eos_token_id is 400"),
        (lambda out: out.add_token_types([1, 1]), "token_type"),
    ],
)
def test_what_is_unsupported_or_inconsistent_is_named(tiny, tmp_path, edit, named):
    ggufs.write(tiny, path := tmp_path / "model.gguf", edit=edit)
    with pytest.raises(CheckpointError, match=named):
        LLM(path)


@pytest.mark.parametrize("kept", [0, 3, 30, 3000, -40])
def test_a_truncated_file_is_named(file, kept):
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"tiny\.gguf is truncated"):
        LLM(file)


def test_damage_anywhere_in_the_header_is_an_error_or_harmless(file):
    whole, rng, refused = file.read_bytes(), random.Random(0), 0
    end = gguf.GGUFReader(file).data_offset
    for attempt in range(150):
        data = bytearray(whole)
        # The vocabulary takes up the middle.
        data[rng.randrange(*[(0, 500), (end - 1800, end), (0, end)][attempt % 3])] = rng.choice([0, 1, 127, 255])
        (path := file.with_name(f"{attempt}.gguf")).write_bytes(data)
        try:
            LLM(path, weight_cache=False, kv_cache_memory_bytes="1MiB").generate([5, 6], GREEDY)
        except TokenmillError:
            refused += 1
    assert 60 < refused < 150


def test_a_folder_of_gguf_files_asks_for_one(file):
    with pytest.raises(CheckpointError, match=f"as in {file}"):
        LLM(file.parent)
