"""All that a diagnosis has to go on."""

from dataclasses import dataclass, field

from tokenmill.lab.diagnose.client import ClientSample
from tokenmill.lab.diagnose.window import Window
from tokenmill.lab.runs.rows import Scalar
from tokenmill.lab.workload.schema import Workload


@dataclass
class Facts:
    source: str
    workload: Workload
    window: Window
    client: ClientSample | None = None
    engine: str | None = None
    simulated: bool = False
    random_weights: bool = False
    settings: dict[str, Scalar] = field(default_factory=dict)
    reusable_share: float | None = None
    """Of the prompt tokens, by the workload."""
    usual_hit_share: float | None = None
    """The cache's, before the window began."""
    assumptions: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Each is enough to rule out calling it healthy."""

    @property
    def requests(self) -> float | None:
        if not self.client:
            return self.window.requests
        summary = self.client.summary
        return summary.succeeded + summary.failed + summary.cancelled

    @property
    def hit_share(self) -> float | None:
        if self.client:
            return self.client.summary.cache_hit_share
        return self.window.ratio("cache_hits", "cache_queries")

    @property
    def failures(self) -> dict[str, float] | None:
        """By kind. An engine cannot tell a stream that was cut from one whose reader had seen enough."""
        if self.client:
            return dict(self.client.failures)
        counters = self.window.counters
        if not counters.keys() & {"aborted", "errors"}:
            return None
        return {
            kind: counters.get(name, 0) for kind, name in (("cut", "aborted"), ("other", "errors"), ("shed", "shed"))
        }
