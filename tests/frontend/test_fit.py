"""A model that does not fit says what would, and each remedy does."""

import json
import re
import shlex

import pytest

from tokenmill import SettingsError
from tokenmill.frontend import prepare
from tokenmill.settings import EngineSettings
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.memory import format_bytes

GIB = 1 << 30
# A quarter of the layers of a dense hybrid of 27B parameters, with a small vocabulary.
CONFIG = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vocab_size": 1024,
    "max_position_embeddings": 262144,
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Plans a start on a machine with so many GiB free."""
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG))
    monkeypatch.setattr(prepare.importlib.util, "find_spec", lambda name: True)

    def start(gib, **settings):
        monkeypatch.setattr(prepare, "free_memory", lambda: Allowance(int(gib * GIB), "free"))
        given = {"model": str(path), "load_format": "dummy", "threads": 4, "backend": "cpu", **settings}
        return prepare.prepare_model(EngineSettings.parse(given))

    return start


def refusal(start, gib, **settings):
    with pytest.raises(SettingsError, match="any one of these, which would fit") as caught:
        start(gib, **settings)
    return str(caught.value)


def flag_remedies(message):
    for flags in re.findall(r"[:;] (--[\w -]+)", message):
        words = shlex.split(flags)
        yield {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}


def test_weights_that_are_too_large(start):
    message = refusal(start, 5)
    assert f"The weights need {format_bytes(start(64).weight_bytes)}" in message
    quantized, split = flag_remedies(message)
    assert quantized == {"quantization": "int4"}
    assert split == {"pipeline_parallel_size": "2", "distributed_executor_backend": "ray"}
    model = start(5, **quantized)
    assert f"weights of {format_bytes(model.weight_bytes)}, with {model.max_model_len:,} tokens" in message
    assert f"on 2 such machines, with {start(5, **split).max_model_len:,} tokens" in message

    needed = float(re.search(r"([\d.]+) GiB of memory \(for 4,096 tokens", message)[1])
    assert start(needed).max_model_len >= 4096 > start(needed - 0.1).max_model_len
    largest = float(re.search(r"weights of up to ([\d.]+) GiB", message)[1])
    # The rest is the same, but for open requests' sixteenth of the memory.
    assert needed - start(needed).weight_bytes / GIB - (5 - largest) == pytest.approx((needed - 5) / 16, abs=0.2)


def test_a_context_that_is_too_long(start):
    message = refusal(start, 9, max_model_len=200_000)
    remedies = list(flag_remedies(message))
    assert [next(iter(each)) for each in remedies] == [
        "max_model_len",
        "kv_cache_dtype",
        "quantization",
        "pipeline_parallel_size",
    ]
    for remedy in remedies:
        start(9, **{"max_model_len": 200_000} | remedy)
    refusal(start, 9, max_model_len=int(remedies[0]["max_model_len"]) + 1)


@pytest.mark.parametrize(
    ("gib", "given", "num_machines"),
    [
        (5, {"pipeline_parallel_size": 2}, 2),
        (5, {"pipeline_parallel_size": 2, "pipeline_layers": "15,1", "distributed_executor_backend": "ray"}, 2),
        (5, {"tensor_parallel_size": 2, "backend": "auto", "device": "cpu"}, 4),
    ],
    ids=["stages on one machine", "uneven stages", "tensor parallel"],
)
def test_a_layout_fits_beside_the_flags_that_it_does_not_name(start, gib, given, num_machines):
    message = refusal(start, gib, **given)
    *_, layout = flag_remedies(message)
    if "with no --pipeline-layers" in message:
        layout["pipeline_layers"] = None
    model = start(gib, **given | layout)
    assert model.settings.ranks == num_machines
    assert f"on {num_machines} such machines, with {model.max_model_len:,} tokens" in message


def test_more_memory_is_no_remedy_under_a_lower_cap(start):
    assert "of memory, with --max-memory-bytes raised to that" in refusal(start, 64, max_memory_bytes=5 * GIB)
    assert "raised" not in refusal(start, 5, max_memory_bytes=64 * GIB)


def test_what_would_not_help_is_not_offered(start):
    message = refusal(start, 1)
    assert "--quantization" not in message
    assert "GGUF" not in message
    assert "GiB of memory" in message


def test_the_plan_counts_a_large_state_with_a_short_log(start):
    cache = start(64).plan.limits.cache
    # A block is 256 KiB.
    assert cache.state.num_snapshot_blocks == 150
    assert 150 < cache.state.num_state_blocks <= 150 * 1.25 + 1
    assert cache.max_draft_tokens >= 8
