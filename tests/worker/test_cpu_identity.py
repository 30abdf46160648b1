"""Instruction sets share a fingerprint and KV blocks only if they give the same bits."""

from tokenmill.worker.platforms import cpu_loading
from tokenmill.worker.platforms.cpu import CpuPlatform


def test_only_the_extension_that_changes_bits_has_its_own_identity(monkeypatch):
    # One file holds all three, and this processor may not be able to load it.
    kernel_file = cpu_loading.kernel_file("portable")
    monkeypatch.setattr(cpu_loading, "kernel_file", lambda _: kernel_file)
    plain, amx, bf16 = (CpuPlatform(instruction_set=name) for name in ("avx512", "amx", "amx-bf16"))
    assert plain.fingerprint() == amx.fingerprint() != bf16.fingerprint()
    assert plain.identity() == amx.identity() != bf16.identity()
    assert CpuPlatform(instruction_set="i8mm").fingerprint() == ["neon"]
