"""A drafter that reads the target's hidden states or KV, as a platform hands it to the runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from tokenmill.backends.ops import Program
from tokenmill.backends.step import Step
from tokenmill.models.drafters.base import DraftNetwork
from tokenmill.models.spec import DrafterSpec, ModelSpec
from tokenmill.sizing.limits import Limits


@dataclass(frozen=True)
class LoadedDrafter:
    spec: DrafterSpec
    network: DraftNetwork
    programs: dict[str, Program]
    """One for each of the network's passes, all on the target's cache."""
    limits: Limits

    @classmethod
    def of(cls, target: ModelSpec, network: DraftNetwork, programs: Sequence[Program], limits: Limits) -> Self:
        assert target.drafter is not None
        by_name = dict(zip(network.passes, programs, strict=True))
        return cls(spec=target.drafter, network=network, programs=by_name, limits=limits)

    def rehearse(self, step: Step) -> None:
        """Runs every pass on a step of dummy chunks, so that its memory can be measured."""
        plain = [msgspec.structs.replace(chunk, masks=()) for chunk in step]
        for program in self.programs.values():
            program.run(plain)
