"""The list of models, in a form that both OpenAI's and Anthropic's clients read."""

from datetime import UTC, datetime
from typing import Any


def model_card(
    name: str,
    created: int,
    context: int | None,
    owner: str,
    task: str | None,
    simulated: bool = False,
    random_weights: bool = False,
) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": owner,
        "max_model_len": context,
        "task": task,
        "simulated": simulated,
        "random_weights": random_weights,
        # Anthropic's names for the same.
        "type": "model",
        "lifecycle": "active",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "max_input_tokens": context,
    }


def model_list(cards: list[dict[str, Any]]) -> dict[str, Any]:
    if cards:
        first = cards[0]["id"]
        last = cards[-1]["id"]
    else:
        first = None
        last = None
    return {"object": "list", "data": cards, "has_more": False, "first_id": first, "last_id": last}
