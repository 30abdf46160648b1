"""What Ollama's API says about models, and the routes on which it would change them."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.body import Body
from tokenmill.protocol.request import LATEST_TAG, served_name
from tokenmill.settings.tasks import Task
from tokenmill.version import __version__

Json = dict[str, Any]

# Clients compare this with the release of Ollama that brought each feature.
VERSION = {"version": "0.24.0", "tokenmill_version": __version__}
CHANGING_ROUTES = {"/api/create": "POST", "/api/copy": "POST", "/api/push": "POST", "/api/delete": "DELETE"}
BLOBS = "/api/blobs/"
# Many clients pull a model before they use it. It is the whole reply, or a stream of one line.
PULLED = b'{"status":"success"}\n'
PORT = 11434
# The body of `GET /`. Many desktop tools connect only if it is exactly this.
GREETING = b"Ollama is running"
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What is not known is left at its default."""

    name: str
    created: int
    task: Task
    thinks: bool = False
    sees: bool = False
    context: int | None = None
    commit: str | None = None
    family: str = ""
    num_parameters: int = 0
    quantization: str = ""
    weight_bytes: int = 0
    is_on_gpu: bool = False


def requested_name(body: Body, served: Container[str]) -> str:
    """`name` is the field's older spelling."""
    return served_name(body.optional("name", str) or body.required("model", str), served)


def read_only(subject: str = "Models cannot be changed through this API") -> InvalidRequestError:
    reason = f"{subject}. The operator chooses them, with `tokenmill serve MODEL` or a fleet file."
    return InvalidRequestError(reason, code="permission_denied")


def cannot_pull(name: str) -> InvalidRequestError:
    return read_only(f"{name[:200]!r} is not served here, and models cannot be pulled through this API")


def _parameter_size(count: int) -> str:
    if count >= 10**9:
        return f"{count / 1e9:.1f}B"
    if count:
        return f"{count / 1e6:.2f}M"
    return ""


def _capabilities(model: ModelFacts) -> list[str]:
    is_language_model = model.task == "generate"
    has = {
        "completion": is_language_model,
        # A template with no tools of its own gets a generic prompt.
        "tools": is_language_model,
        "thinking": model.thinks,
        "vision": model.sees,
        "embedding": model.task == "embed",
    }
    return [name for name, is_true in has.items() if is_true]


def _details(model: ModelFacts) -> Json:
    return {
        "parent_model": "",
        "format": "",
        "family": model.family,
        "families": [model.family] if model.family else [],
        "parameter_size": _parameter_size(model.num_parameters),
        "quantization_level": model.quantization,
    }


def _entry(model: ModelFacts) -> Json:
    name = model.name if ":" in model.name else model.name + LATEST_TAG
    return {
        "name": name,
        "model": name,
        "size": model.weight_bytes,
        # Clients use it only to tell models apart.
        "digest": hashlib.sha256(f"{model.name} {model.commit}".encode()).hexdigest(),
        "details": _details(model),
    }


def tags(models: Sequence[ModelFacts]) -> Json:
    return {"models": [_entry(each) | {"modified_at": datetime.fromtimestamp(each.created, UTC)} for each in models]}


def running(models: Sequence[ModelFacts]) -> Json:
    entries = []
    for model in models:
        entry = _entry(model)
        entry["expires_at"] = _NEVER
        entry["size_vram"] = model.weight_bytes if model.is_on_gpu else 0
        entry["context_length"] = model.context or 0
        entries.append(entry)
    return {"models": entries}


def show(model: ModelFacts) -> Json:
    # Clients find the context's length through the architecture, so there must be one.
    architecture = model.family or "unknown"
    info: Json = {"general.architecture": architecture, "general.basename": model.name}
    if model.num_parameters:
        info["general.parameter_count"] = model.num_parameters
    if model.context:
        info[f"{architecture}.context_length"] = model.context
    return {
        "modelfile": "",
        "parameters": "",
        "template": "",
        "details": _details(model),
        "model_info": info,
        "capabilities": _capabilities(model),
        "modified_at": datetime.fromtimestamp(model.created, UTC),
    }


def show_as(name: str, shown: bytes) -> Json:
    """Another server's reply to `show`, under our name for its model. Raises ValueError."""
    reply = msgspec.json.decode(shown, type=dict)
    if not isinstance(reply.get("model_info"), dict):
        raise ValueError("it has no model_info")
    reply["model_info"]["general.basename"] = name
    return reply
