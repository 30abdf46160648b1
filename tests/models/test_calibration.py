"""Calibrated int4, from a checkpoint to the packed file. tests/backends/test_rounding.py has single matrices."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import checkpoints, gemma_checkpoints
from support.programs import random_tokens, run_forward

from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu import CpuBackend, calibration, instruction_sets, load_kernels
from tokenmill.backends.cpu.rounding import Rounder
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.reference.program import ReferenceProgram
from tokenmill.checkpoint import open_checkpoint, packed, read_model_spec
from tokenmill.errors import CheckpointError, SettingsError
from tokenmill.frontend import calibration as calibration_text
from tokenmill.frontend import resolve
from tokenmill.frontend.prepare import prepare_model
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.decoder import Decoder
from tokenmill.settings import EngineSettings
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.model_bytes import calibration_bytes
from tokenmill.sizing.parallel import Split
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms import cpu_loading
from tokenmill.worker.platforms.cpu_calibration import WholeRowsDecoder, calibrate

pytestmark = pytest.mark.slow

ISA = instruction_sets()[0]
FAMILIES = checkpoints.FAMILIES | gemma_checkpoints.FAMILIES
SEQUENCES = (tuple(random_tokens(1000, seed=1, vocabulary=250)), tuple(random_tokens(60, seed=2, vocabulary=250)))


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def pack(folder, threads=1, part=None):
    checkpoint = open_checkpoint(folder)
    backend = CpuBackend("int4", threads, ISA)
    backend.packer.calibrates = True
    decoder = Decoder(read_model_spec(checkpoint), checkpoint.weights(), backend, part)
    deferred = dict(backend.packer.deferred)
    calibrate(backend, checkpoint, SEQUENCES, lambda _: None)
    contents = {name: each.weights.memory.tobytes() + each.column_scales.tobytes() for name, each in deferred.items()}
    return backend, decoder, contents


def relative_error(actual, expected):
    """Of the median row, since rounding may send a few tokens to other experts."""
    return np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_matrix_is_calibrated_on_its_true_inputs(tmp_path, monkeypatch, family):
    folder = checkpoints.save(tmp_path, family, **FAMILIES[family])
    checkpoint = open_checkpoint(folder)
    model_spec = read_model_spec(checkpoint)
    tokens = list(SEQUENCES[1])
    cache = CacheConfig.of(model_spec.cache_specs, len(tokens), use_windows=False)

    true_inputs = []

    def watched(op):
        return lambda self, x, *rest: (true_inputs.append(x.copy()), op(self, x, *rest))[1]

    for name in ("linear", "experts"):
        monkeypatch.setattr(ReferenceProgram, name, watched(getattr(ReferenceProgram, name)))
    reference = ReferenceBackend()
    exact = run_forward(reference, WholeRowsDecoder(model_spec, checkpoint.weights(), reference), tokens, cache=cache)

    errors = []
    round_matrix = Rounder.round

    def compared(self, deferred, inputs, num_rows, tokens_per_copy):
        rows = np.empty((num_rows, len(deferred.column_scales)), np.float32)
        load_kernels(ISA).read_rows(inputs, rows)
        rows = rows[-len(tokens) :, : deferred.weights.matrix.columns]
        errors.append(min(relative_error(rows, each) for each in true_inputs if each.shape == rows.shape))
        round_matrix(self, deferred, inputs, num_rows, tokens_per_copy)

    held_bytes = []
    run_call = calibration.Calibration._run_call

    def weighed(self, call, buffers, *rest):
        held_bytes.append(sum(4 * tensor.rows * tensor.width for tensor in buffers))
        run_call(self, call, buffers, *rest)

    monkeypatch.setattr(Rounder, "round", compared)
    monkeypatch.setattr(calibration.Calibration, "_run_call", weighed)
    # A deep random model amplifies int8's errors, which would leave room for a wrong input to hide in.
    monkeypatch.setattr(calibration, "_STAND_IN_PRECISION", "none")
    backend, decoder, _ = pack(folder)
    assert len(errors) >= 3 * model_spec.num_layers
    assert max(errors) < 0.01
    assert max(held_bytes) <= calibration_bytes(model_spec, sum(map(len, SEQUENCES))) < 3 * max(held_bytes)

    plain = CpuBackend("int4", 1, ISA)
    nearest = run_forward(plain, Decoder(model_spec, checkpoint.weights(), plain), tokens, cache=cache)
    # Random weights have no structure to gain from, and 60 tokens are a noisy measure.
    assert relative_error(run_forward(backend, decoder, tokens, cache=cache), exact) < 1.25 * relative_error(
        nearest, exact
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_threads_and_pipeline_stages_do_not_change_a_byte(tmp_path, family):
    folder = checkpoints.save(tmp_path, family, **FAMILIES[family])
    whole = pack(folder)[2]
    assert pack(folder, threads=3)[2] == whole
    num_layers = read_model_spec(open_checkpoint(folder)).num_layers
    first, last = (pack(folder, part=part)[2] for part in Split(stages=(1, num_layers - 1)).parts)
    assert first
    assert first | last == whole


def test_numpys_choice_of_instructions_does_not_change_a_byte(tiny, tmp_path, monkeypatch):
    """Engines on different processors share a fingerprint, and so KV, if they run one build of the kernels."""
    LLM(tiny, quantization="int4", threads=1)
    [here] = packed.packed_files().values()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    features = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    program = "import sys, tokenmill; tokenmill.LLM(sys.argv[1], quantization='int4', threads=1)"
    environment = os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(features)}
    subprocess.run([sys.executable, "-c", program, tiny], env=environment, check=True)
    assert list(packed.packed_files().values()) == [here]


def test_calibration_that_does_not_fit_is_refused_with_remedies_that_do(tiny, monkeypatch):
    def start(**settings):
        given = {"model": str(tiny), "quantization": "int4", "max_memory_bytes": "600MiB", "threads": 1}
        return prepare_model(EngineSettings.parse(given | settings))

    assert sum(map(len, start().engine_config.model.calibration)) == resolve.MAX_CALIBRATION_TOKENS
    one_token = calibration_bytes(start().model_spec, 2) - calibration_bytes(start().model_spec, 1)
    monkeypatch.setattr(resolve, "MAX_CALIBRATION_TOKENS", (200 << 20) // one_token)
    start()
    start(pipeline_parallel_size=2, calibrate=False)
    with pytest.raises(SettingsError, match=r"calibrating them needs .* would fit: --no-calibrate;"):
        start(pipeline_parallel_size=2)

    with pytest.raises(SettingsError, match="calibrating them needs") as caught:
        start(max_memory_bytes="400MiB")
    start(max_memory_bytes=re.search(r"(\d+) MiB of memory", str(caught.value))[1] + "MiB")


def test_only_one_ops_stand_ins_are_in_memory(tiny, monkeypatch):
    held = []
    fill = calibration._LazyPacker.fill

    def counted(self, *arguments):
        fill(self, *arguments)
        held.append(sum(memory.any() for _, memory, _ in self.attached))

    monkeypatch.setattr(calibration._LazyPacker, "fill", counted)
    pack(tiny)
    assert held == [1] * 9


def test_the_result_is_kept_and_named(tiny, monkeypatch):
    runs = []
    run = calibration.Calibration.run
    monkeypatch.setattr(calibration.Calibration, "run", lambda *arguments: (runs.append(1), run(*arguments)))

    def start(**settings):
        runs.clear()
        llm = LLM(tiny, quantization="int4", threads=1, **settings)
        [result] = llm.generate("hello", SamplingParams(max_tokens=4, seed=1, logprobs=2))
        return result.choices, llm._model.engine_config.fingerprint, bool(runs)

    reply, fingerprint, did_calibrate = start()
    assert did_calibrate
    plain_reply, plain_fingerprint, did_calibrate = start(calibrate=False)
    assert (did_calibrate, plain_reply == reply, plain_fingerprint == fingerprint) == (False, False, False)
    assert start(max_model_len=64) == (reply, fingerprint, False)
    assert len(packed.packed_files()) == 2

    monkeypatch.setattr(calibration_text, "_MAX_SEQUENCE_TOKENS", 50)
    _, other_fingerprint, did_calibrate = start()
    assert did_calibrate
    assert other_fingerprint not in (fingerprint, plain_fingerprint)
    assert len(packed.packed_files()) == 2


def test_a_file_from_before_calibration_is_replaced(tiny):
    """It has the same name and size as the calibrated one, but its weights are in another basis."""
    limits = Limits(16, 1, 16, 1, 1)
    old = ModelConfig("tiny", None, str(tiny), "int4", cached=True)
    checkpoint = open_checkpoint(tiny)
    model_spec = read_model_spec(checkpoint)
    size = cpu_loading.measure(old, checkpoint, model_spec, ISA).num_bytes
    with cpu_loading.region_for(old, checkpoint, size, 1, ISA, lambda _: None, "") as region:
        Decoder(model_spec, checkpoint.weights(), CpuBackend("int4", 1, ISA, memory=region))
    [(path, old_label)] = packed.packed_files().items()

    shares = []
    new = ModelConfig("tiny", None, str(tiny), "int4", cached=True, calibration=SEQUENCES)
    cpu_loading.load(new, limits, 1, ISA, "float16", shares.append)
    assert list(packed.packed_files()) == [path]
    assert packed.packed_files()[path].checksum != old_label.checksum
    assert shares == sorted(shares)
    assert shares[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"quantization": "int4"}, "at the first start"),
        ({"layer_quantization": ["*.down_proj=int4"]}, "at the first start"),
        ({"quantization": "int4", "calibrate": False}, "none, as --no-calibrate is set"),
        ({"quantization": "int4", "load_format": "dummy"}, "none, as the weights are random"),
        ({"quantization": "int4", "backend": "torch", "device": "cpu"}, "none, as only the cpu backend"),
        ({"quantization": "int8"}, None),
    ],
)
def test_the_start_says_whether_it_calibrates(tiny, settings, said):
    model = prepare_model(EngineSettings.parse({"model": str(tiny), **settings}))
    lines = [line for line in model.describe() if line.startswith("Calibration")]
    assert [said in line for line in lines] == ([True] if said else [])
    assert bool(model.engine_config.model.calibration) == (said == "at the first start")


def test_a_damaged_tensor_is_named_and_nothing_is_kept(tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].fill_(torch.nan))
    with pytest.raises(CheckpointError, match=r"model\.layers\.1\.mlp\.down_proj is damaged"):
        LLM(folder, quantization="int4")
    assert not packed.packed_files()
