"""The kinds of work that a model can do, each with its routes and the settings that apply to it."""

import importlib.util
from collections.abc import Iterable
from typing import Literal

from tokenmill.errors import SettingsError
from tokenmill.settings import ServeSettings
from tokenmill.settings.values import Section

Task = Literal["generate", "embed", "rerank", "classify", "transcribe", "speak", "image", "video"]

EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
SCORE = "/v1/score"
CLASSIFY = "/classify"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
SPEECH = "/v1/audio/speech"
IMAGES = "/v1/images/generations"
VIDEOS = "/v1/videos"

ROUTES: dict[Task, tuple[str, ...]] = {
    "generate": ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    "embed": (EMBEDDINGS, SCORE),
    "rerank": (RERANK, SCORE, CLASSIFY),
    "classify": (CLASSIFY,),
    "transcribe": (TRANSCRIPTIONS,),
    "speak": (SPEECH,),
    "image": (IMAGES,),
    "video": (VIDEOS,),
}
# The other paths at which vLLM has the same routes.
ALIASES = {"/rerank": RERANK, "/v2/rerank": RERANK, "/score": SCORE}
NOUNS: dict[Task, str] = {
    "generate": "a language model",
    "embed": "an embedding model",
    "rerank": "a reranker",
    "classify": "a classifier",
    "transcribe": "a transcription model",
    "speak": "a voice",
    "image": "an image generator",
    "video": "a video generator",
}
POOLED: tuple[Task, ...] = ("embed", "rerank", "classify")
CPU_ONLY: tuple[Task, ...] = (*POOLED, "speak")

_ANY = """model revision served_model_name threads device max_memory_bytes host port api_key allow_unauthenticated
allowed_origins ssl_certfile ssl_keyfile max_num_queued_reqs max_body_bytes request_timeout client_timeout
stall_timeout drain_timeout access_log otlp_traces_endpoint kv_transfer_key"""
_POOLING = """convert backend quantization layer_quantization instruction_set weight_cache max_model_len max_num_seqs
max_num_batched_tokens max_batch_wait_ms max_inputs truncate_inputs allow_token_ids"""
_OWN: dict[Task, str] = dict.fromkeys(POOLED, _POOLING) | {
    "transcribe": "dtype max_num_seqs max_batch_wait_ms max_media_seconds",
    "speak": "",
    "image": "dtype max_output_pixels",
    "video": "dtype max_output_pixels max_output_frames",
}
SETTINGS: dict[Task, frozenset[str]] = {task: frozenset(f"{_ANY} {own}".split()) for task, own in _OWN.items()}
"""For each task but `generate`."""
SEEING = frozenset(
    [
        "max_images",
        "max_videos",
        "max_image_pixels",
        "max_image_edge",
        "max_image_tokens",
        "mmproj",
        "image_cache_bytes",
        "video_frames",
        "max_media_seconds",
        "allowed_media_domains",
    ]
)
"""Those that only a language model with a vision tower has use for."""

_EXTRAS: dict[Task, tuple[str, tuple[str, ...]]] = {
    "generate": ("media", ("PIL", "av", "torch", "transformers")),
    "transcribe": ("media", ("av", "torch", "transformers")),
    "speak": ("speech", ("av", "piper")),
    "image": ("media", ("PIL", "torch", "transformers", "diffusers")),
    "video": ("media", ("av", "torch", "transformers", "diffusers")),
}


def missing_extra(task: Task) -> str | None:
    extra, modules = _EXTRAS.get(task, ("", ()))
    if all(map(importlib.util.find_spec, modules)):
        return None
    return f'the {extra} extra: pip install ".[{extra}]"'


def check_settings(settings: ServeSettings, task: Task) -> None:
    """For any task but `generate`."""
    refuse_unused(settings, settings.model_fields_set - SETTINGS[task], f"{NOUNS[task]}, which {settings.model} is")
    if task in CPU_ONLY and (settings.device == "cuda" or settings.backend == "torch"):
        if settings.device == "cuda":
            flag = "--device cuda"
        else:
            flag = "--backend torch"
        raise SettingsError(f"{flag} cannot be honoured: {NOUNS[task]} runs on the CPU only.")


def refuse_unused(settings: Section, names: Iterable[str], subject: str) -> None:
    for name in sorted(names):
        if getattr(settings, name) != type(settings).model_fields[name].default:
            raise SettingsError(f"--{name.replace('_', '-')} has no effect on {subject}.")
