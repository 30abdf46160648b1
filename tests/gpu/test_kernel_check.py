"""The start-up check passes sound kernels, notices broken ones, and leaves an engine that is right either way."""

import logging
import sys

import pytest
import torch
from support import checkpoints, gemma_checkpoints, skips
from support.broken_kernels import break_kernel
from support.devices import DEVICE, NARROW, ON_GPU, QUIET, backend, few_splits, needs_fp8  # noqa: F401
from support.programs import random_tokens

from tokenmill import LLM, SamplingParams, SettingsError
from tokenmill.checkpoint import open_checkpoint, read_model_spec
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.decoder import Decoder
from tokenmill.sizing.limits import Limits
from tokenmill.worker.probes import trial_steps

pytest.importorskip("triton")
pytestmark = [QUIET, pytest.mark.usefixtures("few_splits")]

# The interpreter's rounding to FP8 is wrong just below a power of two, which the check notices.
FP8_KV = "fp8" if ON_GPU else "float16"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def saved(family):
        folder = tmp_path_factory.getbasetemp() / f"checked-{family}"
        config = (checkpoints.FAMILIES | gemma_checkpoints.FAMILIES)[family]
        return folder if folder.exists() else checkpoints.save(folder, family, **config)

    return saved


def built(folder, on, step_tokens=40):
    checkpoint = open_checkpoint(folder)
    architecture = read_model_spec(checkpoint)
    context = 1024 if ON_GPU else 64
    limits = Limits(
        max_model_len=context,
        max_seqs=64 if ON_GPU else 3,
        max_step_tokens=1024 if ON_GPU else step_tokens,
        max_logit_rows=64,
        blocks=16,
        cache=CacheConfig.of(architecture.cache_specs, context),
    )
    return Decoder(architecture, checkpoint.weights(), on), limits


def faults(folder, on):
    return [fault for fault in on.check_kernels(*built(folder, on)) if fault]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("family", checkpoints.FAMILIES if ON_GPU else ["gemma3_text", "gpt_oss", "gemma4"])
def test_sound_kernels_pass(saved, family, dtype):
    assert faults(saved(family), backend(True, dtype, kv=dtype)) == []


@pytest.mark.parametrize(
    ("dtype", "precision", "kv"),
    [("float32", "none", "float16"), (NARROW[0], "int4", "float16"), (NARROW[0], "fp8", FP8_KV)],
)
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"] if ON_GPU else ["qwen2"])
def test_sound_kernels_pass_in_every_format(saved, family, dtype, precision, kv):
    if precision == "fp8":
        needs_fp8()
    assert faults(saved(family), backend(True, dtype, precision, kv)) == []


@pytest.mark.parametrize(
    ("fault", "family", "named"),
    [
        ("residual", "llama", "RMS norm of width 64"),
        ("ragged end", "llama", "matmul with int4"),
        ("scale", "llama", "activation of width 112: its relative error is 0.05"),
        ("routing", "mixtral", "top-2 experts with int4"),
        ("padding", "llama", "RoPE of 16 dimensions and KV store"),
        ("window", "qwen2", "attention with a window of 24"),
        ("sinks", "gpt_oss", ", with sinks"),
        ("expert scales", "gemma4", ", each with a scale"),
        ("layer scalar", "gemma4", ", with the sum scaled"),
        ("value norm", "gemma4", ", with a value norm"),
        ("images", "gemma4", ", with bidirectional images"),
        ("top-p", "llama", "sampling: it drew other tokens"),
        ("nan", "llama", "full attention: it gave numbers that are not finite"),
        ("compiler", "llama", "activation of width 112: it did not run: RuntimeError: Failed to find C compiler"),
    ],
)
def test_a_broken_kernel_is_named(saved, monkeypatch, fault, family, named):
    break_kernel(fault, monkeypatch.setattr)
    found = faults(saved(family), backend(True, NARROW[0], "int4"))
    assert found
    assert all(named in each for each in found), found


def test_a_triton_that_cannot_be_imported_is_a_fault(saved, monkeypatch):
    on = backend(True)
    monkeypatch.setitem(sys.modules, "tokenmill.backends.torch.fused", None)
    [fault] = faults(saved("llama"), on)
    assert fault.startswith("Triton could not be imported")


@pytest.mark.parametrize(("family", "precision"), [("gemma3_text", "int4"), ("gpt_oss", "fp8"), ("gemma4", "none")])
def test_the_check_launches_every_variant_that_serving_does(saved, monkeypatch, family, precision):
    """Triton compiles a kernel for each set of constants and types. Nothing is run here."""
    if precision == "fp8":
        needs_fp8()
    from tokenmill.backends.torch.check import cases
    from tokenmill.backends.torch.fused import attention, matmul, rows, sampling

    launched = set()

    class Recorder:
        def __init__(self, name, kernel):
            self.name = name
            self.parameters = kernel.fn.__code__.co_varnames

        def __getitem__(self, grid):
            return self.launch

        def launch(self, *arguments, **options):
            pairs = zip(self.parameters, arguments, strict=False)
            variant = [value if name.isupper() else getattr(value, "dtype", value is None) for name, value in pairs]
            launched.add((self.name, *variant, *options.items()))
            if self.name == "_draw":
                arguments[4].zero_()

    kernels = {
        attention: ("_attend", "_merge"),
        matmul: ("_multiply", "_route"),
        rows: ("_add_norm", "_activate", "_to_fp8", "_rope_and_store"),
        sampling: ("_draw",),
    }
    for module, names in kernels.items():
        for name in names:
            monkeypatch.setattr(module, name, Recorder(name, getattr(module, name)))
    # As on a GPU, and few enough that these small matrices reach the variant with no split.
    monkeypatch.setattr(attention, "_ENOUGH_PROGRAMS", 256)
    monkeypatch.setattr(attention, "_FEWEST_SPLITS", 4)
    monkeypatch.setattr(matmul, "_ENOUGH_PROGRAMS", 8)
    monkeypatch.setattr(cases, "compare", lambda *arguments, **options: None)
    on = backend(True, NARROW[0], precision)
    forward, limits = built(saved(family), on)
    limits = Limits(512, max_seqs=64, max_step_tokens=512, max_logit_rows=64, blocks=16, cache=limits.cache)
    list(on.check_kernels(forward, limits))
    checked = set(launched)
    launched.clear()
    program = on.compile(forward, limits)
    for step in trial_steps(limits):
        program.run(step)
    assert len(launched) >= 10
    assert launched - checked == set()


@pytest.mark.skipif(ON_GPU, reason=skips.expected("a GPU multiplies bfloat16 rightly"))
def test_the_interpreters_own_wrong_bfloat16_products_are_noticed(saved):
    assert any("attention" in fault for fault in faults(saved("llama"), backend(True, "bfloat16", kv="bfloat16")))


def engine(folder, **settings):
    sizes = {"threads": 1, "max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 48}
    return LLM(
        folder, backend="torch", device=DEVICE, dtype="float32", kv_cache_memory_bytes="1MiB", **sizes | settings
    )


def reply(llm):
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
    [choice] = llm.generate(random_tokens(20), params, progress=False)[0].choices
    return [each.logprob for each in choice.logprobs]


@pytest.fixture
def triton_by_default(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(
        "tokenmill.worker.platforms.torch._uses_triton", lambda settings, gpu: settings.kernels != "plain"
    )


@pytest.mark.usefixtures("triton_by_default")
def test_an_engine_with_a_broken_kernel_is_right_and_loud(saved, monkeypatch, caplog):
    expected = reply(engine(saved("llama"), kernels="plain"))
    break_kernel("scale", monkeypatch.setattr)
    captured = []
    monkeypatch.setattr("tokenmill.backends.torch.program.TorchProgram.capture", captured.append)
    assert reply(engine(saved("llama"))) == pytest.approx(expected, abs=1e-4)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "FAILED 1 OF 5 START-UP CHECKS" in warnings[0]
    assert "activation of width 112" in warnings[1]
    assert "SERVING ON PLAIN PYTORCH" in warnings[2]
    assert not captured
    with pytest.raises(SettingsError, match=r"activation of width 112.* so leave out --kernels triton"):
        engine(saved("llama"), kernels="triton")


def test_an_engine_with_sound_kernels_serves_on_them(saved, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    expected = reply(engine(saved("llama"), kernels="plain"))
    random_state = torch.random.get_rng_state()
    llm = engine(saved("llama"), kernels="triton")
    assert "Triton matches plain PyTorch in 5 checks" in caplog.text
    assert torch.equal(torch.random.get_rng_state(), random_state)
    monkeypatch.delattr("tokenmill.backends.torch.plain.attend")
    assert reply(llm) == pytest.approx(expected, abs=5e-3)
