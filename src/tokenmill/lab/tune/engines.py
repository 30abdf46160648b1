"""What is tuned: our engine, from a config file, or another, from a command with placeholders."""

import shlex
import sys
from pathlib import Path
from typing import Any, Protocol

import yaml

from tokenmill.checkpoint.source import Source
from tokenmill.errors import CheckpointError, SettingsError
from tokenmill.files import write_whole
from tokenmill.frontend.provenance import engine_files, model_files
from tokenmill.lab.tune.knobs import Config, Knob, Value, read_knobs
from tokenmill.lab.workload.schema import Workload
from tokenmill.settings import ServeSettings
from tokenmill.settings.files import read_config
from tokenmill.settings.lab import TuneSettings
from tokenmill.settings.managed import PLACEHOLDER
from tokenmill.settings.yaml_dialect import YamlDumper
from tokenmill.sizing.host import usable_threads

# A trial listens on loopback for us alone, and leaves the real deployment's files as they are.
_DEPLOYMENT = (
    "host",
    "port",
    "api_key",
    "allow_unauthenticated",
    "ssl_certfile",
    "ssl_keyfile",
    "access_log",
    "otlp_traces_endpoint",
)
_EXACT = (
    *("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "enable_prefix_caching"),
    *("threads", "speculate", "max_draft_tokens", "suffix_cache_bytes", "target_itl_ms"),
)
_TWO_WAY = ("speculate",)


class Tunable(Protocol):
    knobs: list[Knob]
    start: Config
    identity: object
    """All else that its results depend on."""

    def files(self) -> object:
        """What the model and the other files that `identity` only names hold now."""

    def command(self, config: Config, folder: Path, port: int) -> list[str]: ...

    def write(self, config: Config, path: Path) -> str:
        """Saves the config, and returns the command that serves it."""


def _save(values: dict[str, Any], path: Path) -> None:
    text = yaml.dump(
        {name.replace("_", "-"): value for name, value in values.items()}, Dumper=YamlDumper, sort_keys=False
    )
    # A config may hold API keys.
    write_whole(path, text.encode(), mode=0o600)


def _speculation_ladder(settings: ServeSettings) -> tuple[Value, ...]:
    """From no drafts to the costliest. The engine chooses their number by itself."""
    # Only the cpu backend speculates by default.
    is_torch = settings.backend == "torch" or settings.device == "cuda"
    if settings.speculate == "off":
        return ("off", "suffix" if is_torch else "auto")
    if settings.speculate == "ngram":
        return ("off", "ngram", "suffix")
    if settings.speculate == "suffix":
        return ("off", "suffix")
    if settings.speculate != "auto":
        return ("off", "suffix", settings.speculate)
    if is_torch:
        return ("auto", "suffix")
    return ("off", "auto")


def _ladders(settings: ServeSettings, workload: Workload) -> dict[str, tuple[Value, ...]]:
    """The values to try for each setting, in order. None is the setting's default."""
    ladders: dict[str, tuple[Value, ...]] = {
        "enable_prefix_caching": (False, True),
        "threads": (),
        "max_num_seqs": (4, 8, 16, 32, 64, 256),
        "max_num_batched_tokens": (64, 128, 512, 2048),
        "kv_cache_memory_bytes": (None,),
        "speculate": _speculation_ladder(settings),
        "target_itl_ms": (None,),
        "quantization": (settings.quantization, "int4"),
        "kv_cache_dtype": (settings.kv_cache_dtype.replace("int8", "auto"), "int8"),
    }
    if settings.threads and settings.threads != usable_threads().amount:
        ladders["threads"] = (None,)
    tpot_target_s = min(workload.targets.tpot.values(), default=None)
    if tpot_target_s:
        ladders["target_itl_ms"] = (max(1, round(1000 * tpot_target_s)), None)
    if settings.quantization == "none":
        ladders["quantization"] = ("none", "int8", "int4")
    return ladders


class TokenmillEngine:
    def __init__(self, model: str | None, settings: TuneSettings, workload: Workload) -> None:
        if settings.config:
            values, places = read_config(settings.config, ServeSettings)
        else:
            values = {}
            places = {}
        model = model or values.get("model") or workload.model
        if not model:
            raise SettingsError("Give a MODEL: a Hugging Face Hub id or a folder.")
        pinned = {}
        if workload.revision and model == workload.model:
            pinned = {"revision": workload.revision}
        self._values = {"model": model} | pinned | values | {"model": model}
        parsed = ServeSettings.parse(self._values, places)
        self._settings = parsed
        # Without defaults, so that a release with a new setting can resume it.
        self.identity: object = parsed.model_dump(mode="json", exclude=set(_DEPLOYMENT), exclude_defaults=True)

        def checked(name: str, text: str) -> Value:
            if name in (*_DEPLOYMENT, "model"):
                raise SettingsError(f"--knob {name}: that does not change speed.")
            changed = ServeSettings.parse(self._values | {name: text}, places | {name: f"--knob {name}"})
            value = changed.model_dump(mode="json")[name]
            if not isinstance(value, Value):
                raise SettingsError(f"--knob {name}: only a setting with one value can be tuned.")
            return value

        given = read_knobs(settings.knob)
        if given:
            self.knobs = [
                Knob(name=n, values=tuple(checked(n, t) for t in texts), is_exact=n in _EXACT)
                for n, texts in given.items()
            ]
        else:
            ladders = _ladders(parsed, workload).items()
            fields = ServeSettings.model_fields
            self.knobs = [
                Knob(
                    name=name,
                    values=rungs,
                    is_exact=name in _EXACT,
                    is_ladder=True,
                    default=fields[name].default,
                    unprompted=(1, -1) if name in _TWO_WAY else (1,),
                )
                for name, rungs in ladders
            ]
        self.start: Config = {knob.name: parsed.model_dump(mode="json")[knob.name] for knob in self.knobs}

    def files(self) -> object:
        return engine_files(Source(self._settings.model, self._settings.revision), self._settings)

    def _changed(self, config: Config) -> dict[str, Any]:
        values = self._values | {name: value for name, value in config.items() if value != self.start[name]}
        return {name: value for name, value in values.items() if value is not None}

    def command(self, config: Config, folder: Path, port: int) -> list[str]:
        values = {name: value for name, value in self._changed(config).items() if name not in _DEPLOYMENT}
        if "kv_disk_path" in values:
            values["kv_disk_path"] = str(folder.parent / "kv-disk")
        path = folder / "config.yaml"
        _save(values, path)
        return [sys.executable, "-P", "-m", "tokenmill", "serve", "--config", str(path), "--port", str(port)]

    def write(self, config: Config, path: Path) -> str:
        _save({"version": 1} | self._changed(config), path)
        return shlex.join(["tokenmill", "serve", "--config", str(path)])


class CommandEngine:
    """Each knob's first value is its baseline."""

    def __init__(self, model: str | None, settings: TuneSettings, workload: Workload) -> None:
        if settings.config:
            raise SettingsError(
                "--config is for our own engine. With --command, each --knob starts at its first value."
            )
        self._template = settings.command or ""
        self._model = model or workload.model
        given = read_knobs(settings.knob)
        used = {name.replace("-", "_") for name in PLACEHOLDER.findall(self._template)}
        if "port" not in used:
            raise SettingsError("--command needs {port} where the engine takes its port.")
        if "model" in used and not self._model:
            raise SettingsError("--command has {model}, so give a MODEL.")
        unknown = sorted(used - {"port", "model", *given})
        if unknown:
            raise SettingsError(f"--command has {{{unknown[0]}}}, so give --knob {unknown[0]}=VALUE,VALUE.")
        unused = sorted(given.keys() - (used - {"port", "model"}))
        if unused:
            raise SettingsError(f"--knob {unused[0]} has no placeholder of its own in --command.")
        if not any(len(values) > 1 for values in given.values()):
            raise SettingsError("There is nothing to try. Give a --knob with two values or more.")
        self.knobs = [Knob(name, tuple(values)) for name, values in given.items()]
        self.start: Config = {name: values[0] for name, values in given.items()}
        self.identity: object = self._template, self._model
        for knob in self.knobs:
            for value in knob.values:
                self.command(self.start | {knob.name: value}, Path(), 0)

    def files(self) -> object:
        """Only of a local model. Another engine may read a name in its own way, and a format that we cannot."""
        if not self._model or not Path(self._model).exists():
            return None
        try:
            return model_files(Source(self._model, None))
        except CheckpointError:
            return None

    def command(self, config: Config, folder: Path, port: int) -> list[str]:
        """A value is put in as it is, so it may be several words or none."""
        values = {**config, "port": port, "model": shlex.quote(self._model or "")}
        try:
            return shlex.split(PLACEHOLDER.sub(lambda match: str(values[match[1].replace("-", "_")]), self._template))
        except ValueError as error:
            raise SettingsError(f"--command cannot be split into words: {str(error).lower()}.") from None

    def write(self, config: Config, path: Path) -> str:
        _save(dict(config), path)
        return shlex.join(self.command(config, Path(), 8000))
