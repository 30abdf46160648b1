"""Which class runs each kind of drafter that reads the target's hidden states or KV."""

from tokenmill.worker.speculation.dflash import DFlashDrafter
from tokenmill.worker.speculation.gemma4_assistant import Gemma4AssistantDrafter
from tokenmill.worker.speculation.hidden_states import HiddenStateDrafter
from tokenmill.worker.speculation.loaded import LoadedDrafter
from tokenmill.worker.speculation.next_token import NextTokenDrafter

HIDDEN_STATE_DRAFTERS: dict[str, type[HiddenStateDrafter]] = {
    "mtp": NextTokenDrafter,
    "eagle3": NextTokenDrafter,
    "dflash": DFlashDrafter,
    "gemma4_assistant": Gemma4AssistantDrafter,
}
"""By the name in its spec."""


def create_drafter(loaded: LoadedDrafter) -> HiddenStateDrafter:
    return HIDDEN_STATE_DRAFTERS[loaded.spec.name](loaded)
