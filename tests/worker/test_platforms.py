"""Which backend runs, what is refused, and how a GPU's memory is divided. The GPUs are made up."""

import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from support import checkpoints
from support.servers import refusal

import tokenmill
from tokenmill import SettingsError
from tokenmill.frontend.prepare import prepare_model
from tokenmill.ipc.framing import FrameReader, frame
from tokenmill.settings import ServeSettings
from tokenmill.sizing.gpu import Gpu
from tokenmill.telemetry.metrics import Metrics
from tokenmill.worker import platforms
from tokenmill.worker.config import EngineConfig
from tokenmill.worker.identity import identity
from tokenmill.worker.platforms import torch as torch_platform
from tokenmill.worker.platforms.cpu import CpuPlatform
from tokenmill.worker.platforms.torch_loading import TorchModels

GIB = 1 << 30
H100, A100, T4 = Gpu("H100", (9, 0), 80 * GIB), Gpu("A100", (8, 0), 40 * GIB), Gpu("T4", (7, 5), 16 * GIB)
NONE = "there is no NVIDIA driver"


@pytest.fixture
def setup(tiny, monkeypatch):
    def setup(gpu, **settings):
        monkeypatch.setattr(torch_platform, "_usable_gpu", lambda: gpu)
        return prepare_model(ServeSettings.parse({"model": tiny, **settings}))

    return setup


@pytest.mark.parametrize(
    ("gpu", "settings", "line"),
    [
        (NONE, {}, "cpu, as there is no NVIDIA driver"),
        (H100, {}, "torch on H100, in bfloat16 with Triton kernels and CUDA graphs, as a GPU is usable"),
        (A100, {"enforce_eager": True, "dtype": "float16"}, "torch on A100, in float16 with Triton kernels, as"),
        (T4, {"device": "cuda"}, "torch on T4, in float16 with plain PyTorch kernels, as --device cuda asks"),
        (H100, {"device": "cpu"}, "cpu, as --device cpu asks for it"),
        (H100, {"quantization": "int8"}, "cpu, as --quantization int8 asks for it"),
        (H100, {"backend": "torch", "device": "cpu"}, "torch on the CPU, in bfloat16 with plain PyTorch kernels"),
        (NONE, {"backend": "torch"}, "torch on the CPU.*there is no NVIDIA driver"),
    ],
)
def test_start_up_says_what_was_chosen_and_why(setup, gpu, settings, line):
    assert any(re.match(f"Backend: {line}", each) for each in setup(gpu, **settings).describe())


@pytest.mark.parametrize(
    ("gpu", "settings", "message"),
    [
        (NONE, {"device": "cuda"}, "--device cuda needs a GPU, but there is no NVIDIA driver"),
        (NONE, {"gpu_memory_utilization": 0.5}, "--gpu-memory-utilization needs a GPU"),
        (NONE, {"quantization": "fp8"}, "--quantization fp8 needs a GPU or --backend torch"),
        (A100, {"kv_cache_dtype": "fp8"}, "compute capability 8.9 or more, but the A100 has 8.0"),
        (A100, {"layer_quantization": "*=fp8"}, "compute capability 8.9"),
        (T4, {"dtype": "bfloat16"}, "compute capability 8.0 or more, but the T4 has 7.5"),
        (H100, {"device": "cuda", "backend": "cpu"}, "--backend cpu needs the cpu backend, but --device cuda"),
        (H100, {"device": "cuda", "profile": True}, "--profile needs the cpu backend"),
        (Gpu("small", (9, 0), GIB), {}, "The weights need .*90% of the small"),
        (H100, {"kv_cache_memory_bytes": "80GiB"}, "KV 80.0 GiB"),
        (H100, {"kv_host_bytes": "100000GiB"}, "--kv-host-bytes is"),
    ],
)
def test_what_cannot_be_done_is_refused_in_one_sentence(setup, gpu, settings, message):
    with pytest.raises(SettingsError, match=message) as refused:
        setup(gpu, **settings)
    assert ". " not in str(refused.value)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_a_family_that_overflows_never_runs_in_float16(setup, tmp_path, family):
    model = checkpoints.save(tmp_path, family, **checkpoints.FAMILIES[family])
    on_t4 = setup(T4, model=model)
    on_h100 = setup(H100, model=model)
    assert (on_t4.engine_config.platform.dtype, on_h100.engine_config.platform.dtype) == ("float32", "bfloat16")
    assert on_t4.plan.weights > 1.9 * on_h100.plan.weights
    assert any("in float32" in line and "overflows in float16" in line for line in on_t4.describe())
    assert setup(T4, speculate=str(model)).engine_config.platform.dtype == "float32"
    for gpu in (T4, H100):
        with pytest.raises(SettingsError, match="overflows in float16, so leave out --dtype"):
            setup(gpu, model=model, dtype="float16")


def test_the_version_in_the_source_is_the_packages():
    assert tokenmill.__version__ == version("tokenmill")


def test_the_command_never_falls_back(tiny):
    assert refusal(tiny, "--device", "cuda").startswith("Error: --device cuda needs a GPU, but ")


def test_a_gpu_gets_larger_steps_unless_they_are_set(setup):
    limits = [setup(H100, **given).plan.limits for given in ({}, {"max_num_seqs": 64})]
    assert [(each.max_seqs, each.max_step_tokens) for each in limits] == [(256, 8192), (64, 8192)]


@pytest.mark.parametrize(("free", "kv"), [(60, 0.9 * 80 - 20 - 1), (5, 5 - 0.5), (0.5, None)])
def test_kv_gets_the_share_less_what_was_measured_and_never_more_than_is_free(setup, monkeypatch, free, kv):
    runner = object.__new__(TorchModels)
    runner._tp_group = None
    runner.drafter = None
    runner._config = setup(H100).engine_config
    runner._free_bytes_at_start = int((free + 20) * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (int(free * GIB), 80 * GIB))
    steps = []
    program = type("Program", (), {"run": steps.append, "cache": type("Cache", (), {"block_bytes": 1 << 20})})
    if kv is None:
        with pytest.raises(SettingsError, match="holds 0 of 1,024 tokens"):
            runner._profile_memory(lambda _: [program], 0.9)
    else:
        assert runner._profile_memory(lambda _: [program], 0.9).blocks == kv * 1024
    assert max(sum(chunk.end - chunk.start for chunk in step) for step in steps) == 8192
    assert max(sum(chunk.logit_rows for chunk in step) for step in steps) == 256


def test_gpu_metrics_appear_only_with_a_gpu():
    metrics = Metrics("m", 100, 10, {"num_gpu_blocks": "10"})
    assert b"tokenmill:gpu" not in metrics.render(0, 0, 0)
    metrics.sized(40)
    for _ in range(2):
        metrics.used_gpu(3, 8, 0.25)
    lines = {line.partition("{")[0]: line for line in metrics.render(0, 0, 10).decode().splitlines()}
    names = "tokenmill:gpu_memory_used_bytes", "tokenmill:gpu_busy_seconds_total", "vllm:kv_cache_usage_perc"
    assert [float(lines[name].split()[-1]) for name in names] == [3, 0.5, 0.25]
    assert 'num_gpu_blocks="40"' in lines["vllm:cache_config_info"]


def test_the_cpu_backend_never_imports_torch(tiny):
    script = f"import sys, tokenmill; tokenmill.LLM({str(tiny)!r}).generate('a'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_server_plans_for_the_torch_backend_without_importing_torch(tiny):
    script = f"""
import sys
import tokenmill.server.routes, tokenmill.server.run
from tokenmill.frontend.prepare import prepare_model
from tokenmill.settings import ServeSettings

model = prepare_model(ServeSettings.parse({{"model": {str(tiny)!r}, "backend": "torch"}}))
assert model.engine_config.platform.name == "torch" and model.describe()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("gpu", "settings"), [(NONE, {}), (H100, {}), (NONE, {"simulate": True})])
def test_the_engine_gets_the_platform_that_the_server_selected(setup, gpu, settings):
    config = setup(gpu, **settings).engine_config
    [received] = FrameReader(EngineConfig).feed(frame(config))
    assert received.platform == config.platform


def test_a_new_platform_needs_only_to_be_registered(tiny, monkeypatch):
    class Accelerator(CpuPlatform, frozen=True):
        def fingerprint(self):
            return ["accelerator"]

        def describe(self, threads):
            return ["Backend: an accelerator"]

        def identity(self):
            return b"accelerator"

    params = tokenmill.SamplingParams(max_tokens=3, ignore_eos=True)
    on_cpu = prepare_model(ServeSettings.parse({"model": tiny, "device": "cpu"})).engine_config
    monkeypatch.setattr(platforms, "PLATFORMS", (Accelerator, *platforms.PLATFORMS))
    llm = tokenmill.LLM(tiny)
    assert llm.generate("a", params, progress=False)[0].usage.completion_tokens == 3
    assert "Backend: an accelerator" in llm._model.describe()
    assert llm._model.engine_config.fingerprint.endswith("-accelerator")
    assert identity(llm._model.engine_config) != identity(on_cpu)
