"""A model's files, or its packed weights, change while it is loaded. No wrong result may follow."""

import os
import shutil
import stat
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import checkpoints, gemma_checkpoints, ggufs, media
from support.servers import eventually

from tokenmill import LLM, CheckpointError, SamplingParams, models
from tokenmill.backends import cache_map
from tokenmill.checkpoint.source import Source
from tokenmill.checkpoint.tasks import task_of
from tokenmill.kv import layout
from tokenmill.pipelines.adapters.diffusion import DiffusionAdapter
from tokenmill.pipelines.adapters.vision import VisionAdapter
from tokenmill.pipelines.messages import PipelineConfig, TextInput
from tokenmill.pipelines.pooled import PooledPipeline
from tokenmill.pipelines.setup import PipelineSetup
from tokenmill.settings import ServeSettings
from tokenmill.worker.identity import identity
from tokenmill.worker.model_config import ModelConfig

WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokenmill" / "packed"


def reply(llm):
    [result] = llm.generate("hello", SamplingParams(max_tokens=8, seed=1, logprobs=2))
    return result.choices


def overwrite(path):
    """In place, as root can. The footer of a packed file stays."""
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size // 2))


def cut(path):
    path.chmod(0o644)
    os.truncate(path, 0)


def test_a_packed_file_is_read_only_even_if_it_was_packed_writable(tiny, cache):
    expected = reply(LLM(tiny))
    [path] = cache.glob("*.packed")
    assert not path.stat().st_mode & WRITABLE
    path.chmod(0o664)
    inode = path.stat().st_ino
    assert reply(LLM(tiny)) == expected
    assert (path.stat().st_ino, path.stat().st_mode & WRITABLE) == (inode, 0)


@pytest.mark.parametrize("damage", [overwrite, cut])
def test_a_packed_file_that_is_changed_while_mapped_gives_an_error_and_is_rebuilt(tiny, cache, damage):
    # On several NUMA nodes, an engine would otherwise copy the file.
    packer, mapper = (LLM(tiny, cpu_threads_bind="nobind") for _ in range(2))
    expected = reply(packer)
    [path] = cache.glob("*.packed")
    damage(path)
    for llm in (packer, mapper):
        with pytest.raises(CheckpointError, match="was changed while in use"):
            reply(llm)
    assert reply(LLM(tiny)) == expected


def test_a_packed_file_may_be_touched_replaced_or_removed_while_mapped(tiny, cache):
    llm = LLM(tiny)
    expected = reply(llm)
    [path] = cache.glob("*.packed")
    os.utime(path, (0, 0))
    assert reply(llm) == expected
    (cache / "other").write_bytes(b"other")
    (cache / "other").replace(path)
    assert reply(llm) == expected
    shutil.rmtree(cache)
    assert reply(llm) == expected


def test_a_server_fails_the_request_and_then_recovers(serve, cache):
    server = serve("--cpu-threads-bind", "nobind")

    def ask():
        return server.complete("hello", max_tokens=8, temperature=0, logprobs=1)

    expected = ask().json["choices"]
    overwrite(*cache.glob("*.packed"))
    assert ask().status >= 500
    eventually(lambda: ask().status == 200, 120)
    assert ask().json["choices"] == expected
    assert "was changed while in use" in server.stderr


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_language_model_never_reads_its_checkpoint_again(tmp_path, kind, backend):
    folder = checkpoints.save(tmp_path / "model", "gpt_oss", dtype=torch.float32, **checkpoints.FAMILIES["gpt_oss"])
    model, file = folder, folder / "model.safetensors"
    if kind == "gguf":
        model = file = tmp_path / "model.gguf"
        ggufs.write(folder, file)
    llm = LLM(model, backend=backend, quantization="none", enable_prefix_caching=False)
    expected = reply(llm)
    file.write_bytes(bytes(file.stat().st_size))
    assert reply(llm) == expected


@pytest.mark.parametrize("damage", [overwrite, cut, Path.unlink])
def test_per_layer_embeddings_are_never_read_from_a_checkpoint_that_has_changed(tmp_path, damage):
    folder = checkpoints.save(tmp_path / "model", "gemma4", **gemma_checkpoints.FAMILIES["gemma4"])
    file = folder / "model.safetensors"
    # So that a write moves the time, however coarse the clock is.
    os.utime(file, (0, 0))
    llm = LLM(folder, backend="cpu")
    assert reply(llm)
    damage(file)
    with pytest.raises(CheckpointError, match="was changed while in use"):
        reply(llm)


@pytest.mark.parametrize("weight_cache", [True, False])
def test_an_encoder_never_reads_its_checkpoint_again(tmp_path, weight_cache):
    folder = media.save_pooled(tmp_path / "model")
    settings = ServeSettings.parse({"model": folder, "threads": 1, "weight_cache": weight_cache})
    source = Source(settings.model, None)
    spec = PipelineSetup(settings, source, task_of(source.checkpoint)).config
    # With the cache, the second maps what the first packed.
    pipelines = [PooledPipeline(spec, lambda _: None) for _ in range(2)]
    texts = [TextInput([0, 50, 399, 1], 4)]
    expected = pipelines[0].run(texts, lambda _: None)
    overwrite(folder / "model.safetensors")
    assert [pipeline.run(texts, lambda _: None) for pipeline in pipelines] == [expected] * 2


@pytest.mark.filterwarnings("ignore:`torch_dtype` is deprecated")
@pytest.mark.parametrize(
    ("save", "task", "pipeline_class"),
    [(media.save_seer, "generate", VisionAdapter), (media.save_diffusion, "image", DiffusionAdapter)],
)
def test_a_pytorch_pipeline_keeps_no_file_mapped(tmp_path, save, task, pipeline_class):
    save(tmp_path / "model")
    spec = PipelineConfig(task, ModelConfig("model", None, str(tmp_path / "model"), "none"), 1, device="cpu")
    # A pipeline turns gradients off for its whole process.
    with torch.no_grad():
        pipeline = pipeline_class(spec)
    mapped = [each.path for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path))]
    assert pipeline.ready
    assert mapped == []


@pytest.mark.filterwarnings("ignore:`torch_dtype` is deprecated")
@pytest.mark.parametrize("component", ["text_encoder", "unet"])
def test_a_diffusion_model_that_lost_a_tensor_is_refused(tmp_path, component):
    [path] = (media.save_diffusion(tmp_path / "model") / component).glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    lost = max(tensors)
    del tensors[lost]
    save_file(tensors, path, metadata={"format": "pt"})
    spec = PipelineConfig("image", ModelConfig("model", None, str(tmp_path / "model"), "none"), 1, device="cpu")
    with torch.no_grad(), pytest.raises(CheckpointError, match=f"{lost} is missing.*{component}"):
        DiffusionAdapter(spec)


def test_kv_on_disk_is_not_reused_once_the_models_code_has_changed(tiny, tmp_path, monkeypatch):
    spec = LLM(tiny)._model.engine_config
    before = identity(spec)
    code = shutil.copytree(models.__path__[0], tmp_path / "models")
    monkeypatch.setattr(models, "__file__", str(code / "__init__.py"))
    assert identity(spec) == before
    with (code / "families" / "phi3.py").open("a") as file:
        file.write("# A fix.\n")
    assert identity(spec) != before


@pytest.mark.parametrize("module", [layout, cache_map])
def test_kv_on_disk_is_not_reused_once_layers_may_lie_elsewhere_in_a_block(tiny, tmp_path, monkeypatch, module):
    config = LLM(tiny)._model.engine_config
    before = identity(config)
    monkeypatch.setattr(module, "__file__", shutil.copy(module.__file__, tmp_path))
    assert identity(config) == before
    with Path(module.__file__).open("a") as file:
        file.write("# A fix.\n")
    assert identity(config) != before
