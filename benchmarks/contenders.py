"""The command lines with which a race starts each server."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from roofline import state_bytes
from scenarios import Layout

from tokenmill.checkpoint.gguf.header import parse
from tokenmill.models.spec import ModelSpec

OURS = "tokenmill"
BASELINE = "baseline"
PEER_SETTINGS = ["-fa on -kvu", "-fa on", "-fa off"]
# llama.cpp's default microbatch, for which it keeps room beyond a sliding window.
_PEER_UBATCH_TOKENS = 512
_HEADER_BYTES = 64 << 20


def is_peer(server: str) -> bool:
    return server not in (OURS, BASELINE)


def gguf_metadata(gguf: str) -> dict[str, object]:
    with Path(gguf).open("rb") as file:
        return parse(file.read(_HEADER_BYTES), Path(gguf)).values


def peer_cache_bytes(model: ModelSpec, layout: Layout) -> int:
    """The KV and states that llama.cpp reserves at start. Its checkpoints and its prompt cache come on top."""
    total = layout.num_slots * state_bytes(model)
    for attention in model.attentions:
        num_tokens = layout.kv_tokens
        if attention.sliding_window:
            num_tokens = min(num_tokens, layout.num_slots * attention.sliding_window + _PEER_UBATCH_TOKENS)
        if attention.cache_spec:
            total += num_tokens * attention.cache_spec.bytes_per_token("float16")
    return total


def stretched_copy(folder: Path, context_length: int, scratch: Path) -> Path:
    """Links to a checkpoint's files, with another context length. An older release has no `--hf-overrides`."""
    copy = scratch / f"{folder.name}-{context_length}"
    copy.mkdir(exist_ok=True)
    for path in folder.iterdir():
        (copy / path.name).unlink(missing_ok=True)
        if path.name == "config.json":
            config = json.loads(path.read_text()) | {"max_position_embeddings": context_length}
            (copy / path.name).write_text(json.dumps(config))
        else:
            (copy / path.name).symlink_to(path.resolve())
    return copy


@dataclass(frozen=True, kw_only=True)
class Contenders:
    model: Path
    """What Tokenmill loads: a checkpoint's folder, or the GGUF file."""
    spec: ModelSpec
    quantization: str
    gguf: str
    llama_server: str
    peer_settings: list[str]
    baseline_python: str | None
    num_threads: int
    scratch: Path

    def commands(self, layout: Layout) -> dict[str, list[str]]:
        commands = {OURS: self._tokenmill(sys.executable, layout)}
        if self.baseline_python:
            # In one cache, each would replace the other's packed weights.
            own_cache = ["env", f"XDG_CACHE_HOME={self.scratch.resolve() / 'baseline-cache'}"]
            commands[BASELINE] = [*own_cache, *self._tokenmill(self.baseline_python, layout)]
        for setting in self.peer_settings:
            commands[setting] = self._llama_server(setting, layout)
        return commands

    def _tokenmill(self, python: str, layout: Layout) -> list[str]:
        model = self.model
        kv_bytes = peer_cache_bytes(self.spec, layout)
        flags = f"--quantization {self.quantization} --kv-cache-memory-bytes {kv_bytes} --speculate off".split()
        if layout.stretched_context and model.is_dir():
            model = stretched_copy(model, layout.stretched_context, self.scratch)
        elif layout.stretched_context:
            flags += ["--hf-overrides", json.dumps({"max_position_embeddings": layout.stretched_context})]
        return [python, "-m", "tokenmill", "serve", str(model), *flags]

    def _llama_server(self, setting: str, layout: Layout) -> list[str]:
        flags = f"-t {self.num_threads} -np {layout.num_slots} -c {layout.kv_tokens} {setting}".split()
        if layout.stretched_context:
            architecture = gguf_metadata(self.gguf)["general.architecture"]
            flags += ["--override-kv", f"{architecture}.context_length=int:{layout.stretched_context}"]
        return [self.llama_server, "-m", self.gguf, *flags]
