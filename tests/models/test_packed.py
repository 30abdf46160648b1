"""The cache of packed weights."""

import os
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import checkpoints
from support.servers import eventually

from tokenmill import LLM, CheckpointError, SamplingParams
from tokenmill.backends.cpu.packing import Packer


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokenmill" / "packed"


@pytest.fixture
def start(tiny, cache, monkeypatch):
    """Gives a reply, and whether anything was packed for it."""
    fills, fill = [], Packer.fill
    monkeypatch.setattr(Packer, "fill", lambda *args, **options: (fills.append(1), fill(*args, **options)))

    def start(model=tiny, **settings):
        fills.clear()
        [result] = LLM(model, **settings).generate("hello", SamplingParams(max_tokens=8, seed=1, logprobs=2))
        return result.choices, bool(fills)

    return start


@pytest.mark.parametrize("quantization", ["int4", "int8", "none"])
def test_a_second_start_maps_what_the_first_packed(start, cache, quantization):
    reply, _ = start(quantization=quantization, weight_cache=False)
    assert not cache.exists()
    assert [start(quantization=quantization) for _ in range(2)] == [(reply, True), (reply, False)]
    assert start(quantization=quantization, layer_quantization=["lm_head=int4"])[1]
    assert start(quantization=quantization) == (reply, False)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[:-100],
        lambda data: data[64:],
        lambda data: data[:-8] + b"\2\0\0\0TMPW",
        lambda data: b"",
    ],
)
def test_a_damaged_file_is_rebuilt(start, cache, damage, caplog):
    reply, _ = start()
    [path] = cache.glob("*.packed")
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(damage(data))
    assert [start(), start()] == [(reply, True), (reply, False)]
    assert caplog.text.count("is damaged") == 1
    assert path.read_bytes() == data


def test_changed_weights_replace_the_file_even_with_their_old_time(start, cache, tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    (reply, _), before = start(folder), (folder / "model.safetensors").stat()
    checkpoints.edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].neg_())
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(folder)[0] == start(folder, weight_cache=False)[0] != reply
    assert len(list(cache.glob("*.packed"))) == 1


def test_a_failed_load_leaves_nothing(start, cache, tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].fill_(torch.nan))
    with pytest.raises(CheckpointError):
        start(folder)
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


@pytest.mark.parametrize("fault", ["full", "not a folder"])
def test_a_cache_that_cannot_be_written_is_only_a_warning(start, cache, monkeypatch, caplog, fault):
    if fault == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    else:
        cache.parents[1].touch()
    assert start() == start(weight_cache=False)
    assert "Packed weights cannot be kept" in caplog.text


def test_replicas_that_start_together_map_one_file(serve, cache):
    servers = [serve("--cpu-threads-bind", "nobind", wait=False) for _ in range(2)]
    eventually(lambda: all("Ready on" in server.stderr for server in servers), 120)
    [path] = cache.glob("*.packed")
    for server in servers:
        assert any(
            str(path) == each.path
            for child in psutil.Process(server.process.pid).children()
            for each in child.memory_maps()
        )
