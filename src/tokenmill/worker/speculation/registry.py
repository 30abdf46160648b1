"""Which class runs each kind of drafter that reads the target's hidden states or KV."""

from tokenmill.worker.speculation.hidden_states import HiddenStateDrafter
from tokenmill.worker.speculation.loaded import LoadedDrafter
from tokenmill.worker.speculation.next_token import NextTokenDrafter

HIDDEN_STATE_DRAFTERS: dict[str, type[HiddenStateDrafter]] = {"mtp": NextTokenDrafter}
"""By the name in its spec."""


def create_drafter(loaded: LoadedDrafter) -> HiddenStateDrafter:
    return HIDDEN_STATE_DRAFTERS[loaded.spec.name](loaded)
