"""Matmul on AMX and i8mm. Where the processor lacks AMX, its instructions run on a scalar model."""

import logging
import platform
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from support import amx, skips
from support.instruction_sets import INSTRUCTION_SETS
from support.products import assert_product, coded, mix, multiply, normal
from support.programs import linear

from tokenmill.arrays import BFLOAT16
from tokenmill.backends.cpu import CpuBackend, choose_instruction_set, extensions, load_kernels
from tokenmill.backends.cpu.builds import build_of
from tokenmill.errors import SettingsError
from tokenmill.stored import SCHEMES

HAS_REAL_AMX = extensions.is_present("amx")


def skip_unless(holds, reason):
    if not holds:
        pytest.skip(skips.expected(reason))


def need_amx_kernels():
    skip_unless("avx512" in INSTRUCTION_SETS and platform.machine() == "x86_64", "needs the avx512 build on x86-64")


@pytest.fixture(autouse=True)
def _forget_verdicts():
    extensions.judge.cache_clear()
    yield
    extensions.judge.cache_clear()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    need_amx_kernels()
    skip_unless(not HAS_REAL_AMX, "this processor runs AMX itself, so the model sees no instruction")
    return amx.build_model(tmp_path_factory.mktemp("amx"))


@pytest.fixture
def model(library, monkeypatch):
    monkeypatch.setattr(extensions, "is_present", lambda extension: build_of(extension) == "avx512")
    monkeypatch.setattr(extensions, "request_permission", lambda _: None)
    with amx.modelled(library):
        yield library


@pytest.fixture(params=["amx", "i8mm"])
def extension(request):
    if request.param == "i8mm":
        skip_unless("neon" in INSTRUCTION_SETS and extensions.is_present("i8mm"), "`make emulate` runs i8mm")
    elif HAS_REAL_AMX:
        need_amx_kernels()
        skip_unless(not extensions.request_permission("amx"), "Linux refuses AMX here")
    else:
        request.getfixturevalue("model")
    return request.param


ONLY_AMX = pytest.mark.parametrize("extension", ["amx"], indirect=True)


@pytest.fixture
def always_faster(monkeypatch):
    monkeypatch.setattr(extensions, "min_faster_tokens", lambda _: 1)


def bfloats(values):
    return values.view(np.uint16)[:, 1::2].copy().view(BFLOAT16)


def product(backend, matrix, x):
    return multiply(backend, x, lambda ops, x: ops.linear(x, matrix))


@pytest.mark.usefixtures("always_faster")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_passes_the_comparison_and_gives_the_bits_of_the_vector_kernels(extension, scheme):
    """The rows are longer than a span. Some weights and inputs are as large as they can be."""
    parts = [coded(scheme, 30, 768), coded(scheme, 2, 768, code=0), coded(scheme, 2, 768, code=255)]
    weights = linear(parts, [normal(part.rows) for part in parts])
    x = normal(41, 768)
    x[-2:] = [[1], [-1]]
    plain, extended = CpuBackend("none", 1, build_of(extension)), CpuBackend("none", 1, extension)
    expected = product(plain, plain.matrix(weights), x)
    matrix = extended.matrix(weights)
    assert matrix.first.extension_min_tokens == 1
    for tokens in (3, 41):
        assert np.array_equal(product(extended, matrix, x[-tokens:]), expected[-tokens:])


@pytest.mark.usefixtures("always_faster")
@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_experts_and_gates_give_the_same_bits_on_several_threads(extension, quantization):
    x = normal(50, 72)
    expected = mix(CpuBackend(quantization, 1, build_of(extension)), x, True)
    assert np.array_equal(mix(CpuBackend(quantization, 3, extension), x, True), expected)


@pytest.mark.usefixtures("always_faster")
def test_a_gated_batch_of_several_blocks_gives_the_same_bits(extension):
    weights, x = linear(normal(2, 70, 40)), normal(383, 40)
    backends = [CpuBackend("int8", 1, name) for name in (extension, build_of(extension))]
    assert np.array_equal(*(product(backend, backend.gated_matrix(weights), x) for backend in backends))


@pytest.mark.usefixtures("always_faster")
@pytest.mark.parametrize("quantization", ["int8", "none"])
def test_an_input_that_is_not_finite_spoils_its_own_token_only(extension, quantization):
    backend = CpuBackend(quantization, 1, extension.replace("amx", "amx-bf16"))
    # The gate overflows for the one token whose first column is not zero.
    gate = np.zeros((32, 32), np.float32)
    gate[:, 0] = 1
    first = CpuBackend("none", 1, backend.instruction_set)
    x = normal(20, 32)
    x[:, 0] = np.arange(20) == 17
    overflowing = first.gated_matrix(linear([gate * 6e4, gate], [np.zeros(32), np.full(32, 3e38)]))
    matrix = backend.matrix(linear([bfloats(normal(32, 32))]))
    actual = multiply(backend, x, lambda ops, x: ops.linear(ops.linear(x, overflowing), matrix))
    assert np.array_equal(np.isfinite(actual), np.tile(x[:, :1] == 0, 32))


@ONLY_AMX
def test_bfloat16_is_as_exact_as_float32_and_gives_the_same_bits_in_any_batch(extension):
    weights, bias, x = bfloats(normal(40, 300, seed=1)), normal(40), normal(70, 300)
    backend = CpuBackend("none", 1, "amx-bf16")
    matrix = backend.matrix(linear([weights], [bias]))
    whole = product(backend, matrix, x)
    assert_product(whole, x, backend, matrix, "none", bias)
    for tokens, threads in ((1, 1), (2, 3), (6, 1), (17, 2)):
        assert np.array_equal(product(CpuBackend("none", threads, "amx-bf16"), matrix, x[-tokens:]), whole[-tokens:])

    plain = CpuBackend("none", 1, "avx512")
    assert not np.array_equal(product(plain, plain.matrix(linear([weights], [bias])), x), whole)


@ONLY_AMX
def test_bfloat16_keeps_every_bit_of_its_inputs(extension):
    identity, x = linear([bfloats(np.eye(64, dtype=np.float32))]), normal(9, 64)
    backends = [CpuBackend("none", 1, name) for name in ("amx-bf16", "avx512")]
    assert np.array_equal(*(product(backend, backend.matrix(identity), x) for backend in backends))


def test_bfloat16_is_left_alone_unless_it_is_asked_for(model):
    backend = CpuBackend("none", 1, choose_instruction_set("amx"))
    product(backend, backend.matrix(linear([bfloats(normal(32, 32))])), normal(40, 32))
    assert model.amx_products() == 0


def test_the_token_count_chooses_the_kernel_and_the_choice_is_logged(model, monkeypatch, caplog):
    monkeypatch.setattr(extensions, "min_faster_tokens", lambda _: 16)
    backend = CpuBackend("int8", 1, "amx")
    matrix = backend.matrix(linear([normal(64, 32)]))
    compared = model.amx_products()
    with caplog.at_level(logging.INFO, "tokenmill"):
        product(backend, matrix, normal(15, 32))
    assert model.amx_products() == compared
    product(backend, matrix, normal(16, 32))
    assert model.amx_products() > compared
    assert caplog.messages == ["Matmul: int8 on amx from 16 tokens"]


@pytest.mark.usefixtures("always_faster")
@pytest.mark.parametrize("defect", amx.DEFECTS)
def test_a_wrong_kernel_is_caught_at_start(model, defect, caplog):
    model.amx_set_defect(amx.DEFECTS[defect])
    weights, x = linear([normal(64, 64)]), normal(40, 64)
    backends = [CpuBackend("int8", 1, name) for name in ("amx", "avx512")]
    assert np.array_equal(*(product(backend, backend.matrix(weights), x) for backend in backends))
    assert caplog.messages == ["The amx kernel for int8 weights disagrees with avx512's, and is not used"]
    with pytest.raises(SettingsError, match="bfloat16 kernel gives wrong results"):
        CpuBackend("none", 1, "amx-bf16").matrix(linear([bfloats(normal(32, 32))]))


@pytest.mark.parametrize(
    ("wins_at", "expected"), [((), None), ((8, 16), None), ((8, 32, 64, 128), 32), (range(129), 8)]
)
def test_the_extension_is_kept_from_the_batch_on_where_it_always_wins(wins_at, expected):
    def run(tokens, use_extension):
        return 1 if use_extension == (tokens in wins_at) else 2

    assert extensions.min_faster_tokens(SimpleNamespace(run=run)) == expected


def test_the_real_trial_reaches_a_verdict(extension):
    verdict = extensions.judge(extension, "int4")
    assert verdict.agrees
    assert verdict.min_tokens in (None, 8, 16, 32, 64, 128)


def test_a_refusal_of_permission_leaves_the_vector_kernels(monkeypatch, caplog):
    """Linux really refuses here, since this processor has no tiles. Any AMX instruction would end the test run."""
    need_amx_kernels()
    skip_unless(not HAS_REAL_AMX, "Linux grants AMX on this processor")
    assert load_kernels("amx").request_extension()
    monkeypatch.setattr(extensions, "is_present", lambda _: True)
    monkeypatch.setattr("tokenmill.backends.cpu.instruction_sets", lambda: ["avx512"])
    assert choose_instruction_set("auto") == "avx512"
    assert "Not using amx: Linux refused permission" in caplog.text
    with pytest.raises(SettingsError, match="refused permission"):
        choose_instruction_set("amx")
    with pytest.raises(SettingsError, match="refused permission"):
        CpuBackend("none", 1, "amx-bf16")
    backend, x = CpuBackend("int8", 1, "amx"), normal(40, 64)
    matrix = backend.matrix(linear([normal(64, 64)]))
    assert_product(product(backend, matrix, x), x, backend, matrix, "int8")


def test_auto_takes_the_extension_and_naming_the_build_turns_it_off(extension, monkeypatch):
    build = build_of(extension)
    monkeypatch.setattr("tokenmill.backends.cpu.instruction_sets", lambda: [build, "portable"])
    assert choose_instruction_set("auto") == extension
    assert choose_instruction_set(build) == build
    assert CpuBackend("int8", 1, build).matrix(linear([normal(32, 32)])).first.extension_min_tokens is None


@pytest.mark.parametrize(
    ("shapes", "fault"),
    [
        ([(16, 64), (16, 32), (0, 0)], "not configured"),
        ([(16, 64), (16, 32), (16, 64)], "do not match"),
        ([(16, 64), (15, 32), (8, 64)], "do not match"),
        ([(17, 64), (17, 32), (8, 64)], "impossible shape"),
    ],
)
def test_the_model_faults_as_a_processor_would(library, shapes, fault):
    rows, row_bytes = zip(*shapes, strict=True)
    config = struct.pack("<B15x3H26x3B13x", 1, *row_bytes, *rows)
    with pytest.raises(amx.AmxFaultError, match=fault), amx.modelled(library):
        library.amx_multiply_once(config)
