"""What a batch's answers depend on, so that a run never takes another engine's results as its own."""

import re
from collections.abc import Mapping
from functools import cached_property

from tokenmill.checkpoint.source import Source
from tokenmill.frontend.prepare import prepare_model
from tokenmill.frontend.provenance import engine_files
from tokenmill.frontend.served_model import ServedModel
from tokenmill.settings import BatchSettings

_FILES = ("model", "chat_template", "simulate_script")
# The parts of a `system_fingerprint` that change only rounding, or follow from the memory that is free.
_INCIDENTAL = re.compile(r"avx512|avx2|neon|portable|long|[te]p\d+|cal[0-9a-f]{8}")


def _arithmetic(fingerprint: str) -> str:
    _name, _version, *parts = fingerprint.split("-")
    return "-".join(part for part in parts if not _INCIDENTAL.fullmatch(part))


def _first_difference(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str | None:
    for name in {**ours, **theirs}:
        if theirs.get(name) != ours.get(name):
            return f"its {name} was {theirs.get(name, 'unset'):.200}, and this run's is {ours.get(name, 'unset')}"
    return None


class Origin:
    """Leaves out the release, the processor and the settings for speed, so a run can resume on another machine.

    The cheapest facts are compared first, so that a refusal comes before any weights are downloaded.
    """

    def __init__(self, settings: BatchSettings) -> None:
        self._settings = settings

    @cached_property
    def _source(self) -> Source:
        return Source(self._settings.model, self._settings.revision)

    @cached_property
    def model(self) -> ServedModel:
        return prepare_model(self._settings, self._source)

    @cached_property
    def _files(self) -> dict[str, str]:
        return engine_files(self._source, self._settings)

    @cached_property
    def _choices(self) -> dict[str, str]:
        settings = self._settings
        spec = self.model.engine_config
        choices = {
            "quantization": spec.model.form,
            "calibrate": "false" if spec.model.asks_for_int4 and not settings.calibrate else None,
            "dtype": spec.platform.dtype,
            "kv_cache_dtype": settings.kv_dtype,
            "default_max_tokens": settings.default_max_tokens,
            "seed": settings.seed,
            "generation_config": settings.generation_config,
            "override_generation_config": settings.override_generation_config,
            "default_thinking_token_budget": settings.default_thinking_token_budget,
            "default_chat_template_kwargs": settings.default_chat_template_kwargs,
            "tool_call_parser": settings.tool_call_parser,
            "reasoning_parser": settings.reasoning_parser,
            "load_format": settings.load_format,
            "hf_overrides": settings.hf_overrides,
            "simulate": "true" if settings.simulate else None,
            "simulate_output_tokens": settings.simulate_output_tokens if settings.simulate else None,
        }
        return {name: str(value) for name, value in choices.items() if value not in (None, "auto")}

    @cached_property
    def facts(self) -> dict[str, str]:
        """What each result records."""
        return {**self._files, **self._choices}

    def _simulation_difference(self, was_simulated: bool) -> str | None:
        if was_simulated == self._settings.simulate:
            return None
        return "it was simulated, and this run is real" if was_simulated else "it is real, and this run is simulated"

    def difference(self, facts: Mapping[str, str]) -> str | None:
        """Why a result with these facts is not this engine's."""
        files = {name: value for name, value in facts.items() if name in _FILES}
        choices = {name: value for name, value in facts.items() if name not in _FILES}
        return (
            self._simulation_difference("simulate" in facts)
            or _first_difference(files, self._files)
            or _first_difference(choices, self._choices)
        )

    def fingerprint_difference(self, fingerprint: str) -> str | None:
        """The same for an older result, which has only its reply's `system_fingerprint`."""
        return self._simulation_difference(fingerprint.endswith("-simulated")) or _first_difference(
            {"precision": _arithmetic(fingerprint)}, {"precision": _arithmetic(self.model.engine_config.fingerprint)}
        )
