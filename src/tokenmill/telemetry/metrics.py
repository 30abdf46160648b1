"""Prometheus metrics under vLLM's names, labels and buckets, so that its dashboards and routers work."""

from collections import defaultdict
from typing import get_args

from prometheus_client import Counter, Gauge

from tokenmill.telemetry.ranks import RankMetrics
from tokenmill.telemetry.serving import REQUEST, ServerMetrics
from tokenmill.telemetry.timeline import Observer, Outcome, Timeline, Transfer

# fmt: off
TTFT_BUCKETS = (.001, .005, .01, .02, .04, .06, .08, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560)
ITL_BUCKETS = (.01, .025, .05, .075, .1, .15, .2, .3, .4, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
# fmt: on
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))


def _one_two_five(limit: int) -> list[int]:
    return [step * 10**power for power in range(10) for step in (1, 2, 5) if step * 10**power <= limit]


class Metrics(ServerMetrics, Observer):
    def __init__(
        self, model: str, context: int, blocks: int, cache_config: dict[str, str], pulls: bool = False
    ) -> None:
        super().__init__(model)
        registry = self.registry
        labels = self.labels
        gauge = self.gauge
        counter = self.counter
        histogram = self.histogram
        self._kv_usage = gauge("vllm:kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.")
        self._config = {**cache_config, "engine": "0"}
        self._config_info = Gauge("vllm:cache_config_info", "The KV cache's settings.", self._config, registry=registry)
        self.sized(blocks)
        self._gpu: tuple[Gauge, Gauge, Counter] | None = None
        self._kernel_faults: Gauge | None = None

        self._cached_tokens = counter("vllm:prompt_tokens_cached", "Prompt tokens that were not computed.")
        self._output_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self._cache_queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._cache_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._disk_hits = counter(
            "vllm:external_prefix_cache_hits", "The part of the hits from disk, host memory or a prefill engine."
        )
        self._drafts = counter("vllm:spec_decode_num_drafts", "Times that a sequence had drafts checked.")
        self._draft_tokens = counter("vllm:spec_decode_num_draft_tokens", "Draft tokens checked.")
        self._accepted = counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self._accepted_at = self.counters(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Draft tokens accepted, by depth.", "position"
        )
        self._by_source = self.counters(
            "tokenmill:draft_tokens",
            "Draft tokens checked, by their drafter and what became of them.",
            "source",
            "outcome",
        )
        self._preemptions = counter("vllm:num_preemptions", "Times that a sequence gave up its blocks.")
        ends = self.counters("vllm:request_success", "Sequences ended.", "finished_reason")
        self._ends = {end: ends.labels(**labels, finished_reason=end) for end in ("stop", "length", "abort", "error")}
        self._ends["tool_calls"] = self._ends["stop"]

        self._ttft = histogram("vllm:time_to_first_token_seconds", "Arrival to first token.", TTFT_BUCKETS)
        self._itl = histogram("vllm:inter_token_latency_seconds", "Each gap between tokens.", ITL_BUCKETS)
        self._tpot = histogram("vllm:request_time_per_output_token_seconds", "A sequence's mean gap.", ITL_BUCKETS)
        self._prefill = histogram("vllm:request_prefill_time_seconds", "First step to first token.", REQUEST)
        self._decode = histogram("vllm:request_decode_time_seconds", "First token to last.", REQUEST)
        self._inference = histogram("vllm:request_inference_time_seconds", "First step to last token.", REQUEST)
        lengths = _one_two_five(context)
        self._prompt_length = histogram("vllm:request_prompt_tokens", "A sequence's prompt tokens.", lengths)
        self._output_length = histogram("vllm:request_generation_tokens", "A sequence's output tokens.", lengths)
        self._max_tokens = histogram("vllm:request_params_max_tokens", "A sequence's output cap.", lengths)
        self._step_tokens = histogram("vllm:iteration_tokens_total", "Tokens computed in a step.", _STEP_TOKENS)

        # Between two tokens the weights flush every cache, so samples cost far less when recorded in batches.
        self._unrecorded_itls: list[float] = []
        self._unrecorded_steps: list[int] = []
        self._unrecorded_drafts: list[tuple[list[str], int]] = []
        self._unrecorded_tokens = 0
        self._unrecorded_busy = 0.0
        self._unrecorded_host = 0.0
        self._busy_since: float | None = None

        self._host = counter("tokenmill:engine_host_seconds", "Busy time in which no model was computing.")
        self._visible = histogram(
            "tokenmill:time_to_first_visible_token_seconds", "Arrival to first text or tool call.", TTFT_BUCKETS
        )
        self._calls = counter("tokenmill:tool_calls", "Tool calls that were read whole.")
        self._unparsed = counter("tokenmill:tool_calls_unparsed", "Tool calls that were begun and could not be read.")
        self._length_stops = counter("tokenmill:length_stops", "Replies that max_tokens or the context cut short.")
        self._empty = counter("tokenmill:empty_replies", "Replies with no text and no tool call.")
        self._reasoning = counter("tokenmill:reasoning_tokens", "Generated tokens that were thought, not answer.")
        self.simulated = self.gauge("tokenmill:simulated", "1 under --simulate, when no model runs.")
        self.ranks = RankMetrics(labels)
        registry.register(self.ranks)
        if pulls:
            transfers = self.counters("tokenmill:kv_transfers", "Hand-offs, by how they ended.", "outcome")
            self._transfers = {outcome: transfers.labels(**labels, outcome=outcome) for outcome in get_args(Outcome)}
            self._pulled_bytes = counter("tokenmill:kv_transfer_bytes", "KV that came from prefill engines.")
            self._pull_seconds = histogram(
                "tokenmill:kv_transfer_seconds", "Time that a prompt's KV took.", ITL_BUCKETS
            )

    def render(self, running: int, waiting: int, blocks: int) -> bytes:
        self._record()
        self._kv_usage.set(blocks / self._blocks)
        return self.text(running, waiting)

    def sized(self, blocks: int) -> None:
        """On a GPU, the number is known only once the engine is ready."""
        self._blocks = blocks
        self._config_info.clear()
        self._config_info.labels(**self._config | {"num_gpu_blocks": str(blocks)}).set(1)

    def checked_kernels(self, failures: int) -> None:
        if not self._kernel_faults:
            self._kernel_faults = self.gauge(
                "tokenmill:kernel_check_failures", "Triton kernels that failed the start-up check. With any, none runs."
            )
        self._kernel_faults.set(failures)

    def used_gpu(self, used_bytes: int, total_bytes: int, busy_seconds: float) -> None:
        if not self._gpu:
            self._gpu = (
                self.gauge("tokenmill:gpu_memory_used_bytes", "GPU memory in use, by any process."),
                self.gauge("tokenmill:gpu_memory_total_bytes", "The GPU's memory."),
                self.counter("tokenmill:gpu_busy_seconds", "Time that the GPU spent in steps."),
            )
        self._gpu[0].set(used_bytes)
        self._gpu[1].set(total_bytes)
        self._gpu[2].inc(busy_seconds)

    def stepped(self, tokens: int, preemptions: int) -> None:
        if tokens:
            self._unrecorded_steps.append(tokens)
        if len(self._unrecorded_steps) + len(self._unrecorded_itls) > 256:
            self._record()
        if preemptions:
            self._preemptions.inc(preemptions)

    def timed(self, started: float, ended: float, computing: float, goes_on: bool) -> None:
        """If the step before left work, the pause since then counts as well."""
        seconds = ended - (self._busy_since or started)
        self._unrecorded_busy += seconds
        self._unrecorded_host += max(0, seconds - computing)
        self._busy_since = ended if goes_on else None

    def restarted(self) -> None:
        super().restarted()
        self._busy_since = None

    def _record(self) -> None:
        self.busy.inc(self._unrecorded_busy)
        self._host.inc(self._unrecorded_host)
        self._unrecorded_busy = 0
        self._unrecorded_host = 0
        for gap in self._unrecorded_itls:
            self._itl.observe(gap)
        for tokens in self._unrecorded_steps:
            self._step_tokens.observe(tokens)
        drafts = self._unrecorded_drafts
        if drafts:
            self._drafts.inc(len(drafts))
            self._draft_tokens.inc(sum(len(sources) for sources, _ in drafts))
            self._accepted.inc(sum(accepted for _, accepted in drafts))
            for depth in range(max(accepted for _, accepted in drafts)):
                self._accepted_at.labels(**self.labels, position=depth).inc(sum(a > depth for _, a in drafts))
            self._record_sources(drafts)
            drafts.clear()
        self._output_tokens.inc(self._unrecorded_tokens)
        self._unrecorded_itls = []
        self._unrecorded_steps = []
        self._unrecorded_tokens = 0

    def _record_sources(self, drafts: list[tuple[list[str], int]]) -> None:
        """A draft that followed a rejected one is discarded, which says nothing about its own source."""
        counts: dict[str, dict[str, int]] = defaultdict(lambda: {"accepted": 0, "rejected": 0, "discarded": 0})
        for sources, num_accepted in drafts:
            for depth, source in enumerate(sources):
                if depth < num_accepted:
                    counts[source]["accepted"] += 1
                elif depth == num_accepted:
                    counts[source]["rejected"] += 1
                else:
                    counts[source]["discarded"] += 1
        for source, outcomes in counts.items():
            for outcome, count in outcomes.items():
                self._by_source.labels(**self.labels, source=source, outcome=outcome).inc(count)

    def scheduled(self, timeline: Timeline) -> None:
        assert timeline.scheduled is not None
        self.queue.observe(timeline.scheduled - timeline.arrived)
        for counter in (self.prompt_tokens, self._cache_queries):
            counter.inc(timeline.prompt_tokens)

    def reused(self, from_memory: int, from_disk: int) -> None:
        for counter in (self._cached_tokens, self._cache_hits):
            counter.inc(from_memory + from_disk)
        self._disk_hits.inc(from_disk)

    def transferred(self, transfer: Transfer) -> None:
        self._transfers[transfer.outcome].inc()
        self._pulled_bytes.inc(transfer.size)
        if transfer.seconds:
            self._pull_seconds.observe(transfer.seconds)

    def drafted(self, sources: list[str], num_accepted: int) -> None:
        self._unrecorded_drafts.append((sources, num_accepted))

    def generated(self, timeline: Timeline, count: int, now: float) -> None:
        self._unrecorded_tokens += count
        if timeline.last_token is None:
            self._ttft.observe(now - timeline.arrived)
        else:
            self._unrecorded_itls.append(now - timeline.last_token)

    def ended(self, timeline: Timeline) -> None:
        assert timeline.outcome is not None
        assert timeline.ended is not None
        self._ends[timeline.outcome].inc()
        quality = timeline.quality
        self._calls.inc(quality.tool_calls)
        self._unparsed.inc(quality.unparsed_calls)
        self._reasoning.inc(quality.reasoning_tokens)
        if timeline.first_visible is not None:
            self._visible.observe(timeline.first_visible - timeline.arrived)
        # A sequence that was cut off would make the service look faster than it is.
        if timeline.outcome in ("abort", "error"):
            return
        # A request that only scores or prefills its prompt has no reply to judge.
        if timeline.max_tokens and not timeline.hands_off:
            self._length_stops.inc(timeline.outcome == "length")
            self._empty.inc(not quality.visible)
        self.total.observe(timeline.ended - timeline.arrived)
        self._prompt_length.observe(timeline.prompt_tokens)
        self._output_length.observe(timeline.output_tokens)
        self._max_tokens.observe(timeline.max_tokens)
        if timeline.scheduled is None or timeline.first_token is None:
            return
        self._prefill.observe(timeline.first_token - timeline.scheduled)
        self._decode.observe(timeline.ended - timeline.first_token)
        self._inference.observe(timeline.ended - timeline.scheduled)
        num_decoded_tokens = timeline.output_tokens - timeline.first_step_tokens
        if num_decoded_tokens:
            self._tpot.observe((timeline.ended - timeline.first_token) / num_decoded_tokens)
