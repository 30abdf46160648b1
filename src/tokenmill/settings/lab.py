"""The settings of the lab's commands. What to send is in the workload."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tokenmill.settings.units import Fraction, Milliseconds, PlainSeconds, Share
from tokenmill.settings.values import Bytes, Count, Location, Names, Section, Text, Tokens


class AccessSettings(Section):
    api_key: Text | None = Field(
        default=None, repr=False, description="The endpoint's key. Unset: TOKENMILL_API_KEY, if any."
    )
    header: Names = Field(default=[], repr=False, description="A header to send, as 'Name: value'; repeat for several.")
    ca_file: Location | None = Field(default=None, description="PEM certificates to trust instead of the system's.")


class EndpointSettings(AccessSettings):
    model: Text | None = Field(
        default=None, description="The model to ask for. Unset: the workload's, or the endpoint's only one."
    )
    api: Literal["auto", "chat", "completions", "messages"] = Field(
        default="auto",
        description="The API to call. auto detects it from the URL or the model list, or else uses chat.",
    )
    timeout: PlainSeconds = Field(default=600, gt=0, description="The timeout for a whole reply, in seconds.")


class WorkloadSettings(Section):
    workload: Text | None = Field(default=None, description="A workload file, or a preset's name. Unset: default.")
    set: Names = Field(
        default=[], description="Changes one key of the workload, as in prices.hour=2.90; repeat for several."
    )


class RunSettings(WorkloadSettings, EndpointSettings):
    record: Location | None = Field(
        default=None, description="A new file for the run's record. Unset: one in the folder runs."
    )
    label: Names = Field(default=[], description="A label to record with the run, as in gpu=H100; repeat for several.")


class BenchSettings(RunSettings):
    trace: Text | None = Field(
        default=None, description="A trace's file or folder, in place of the workload's traffic."
    )
    input_tokens: Text | None = Field(default=None, description="New prompt tokens per turn, as in 8k or 100-300.")
    output_tokens: Text | None = Field(default=None, description="Output tokens per reply, as in 200 or 100-300.")
    sweep: bool = Field(
        default=False,
        description="Find capacity: raise the rate, or with --concurrency the users, until a target is missed.",
    )
    repeats: Count = Field(
        default=3, ge=2, le=100, description="Independent searches in a sweep, for its confidence interval."
    )
    eval: Text | None = Field(default=None, description="A suite to run during the load: a file, or starter.")
    metrics_url: Text | None = Field(
        default=None, description="Where the server's Prometheus metrics are. Unset: /metrics, if it has that."
    )
    dcgm: Text | None = Field(default=None, description="A DCGM exporter's URL, to record for diagnose.")


class EvalSettings(RunSettings):
    repeats: Text | None = Field(
        default=None, description="Times that each case is asked. Unset: the workload's, or 3."
    )
    concurrency: Count = Field(default=4, le=1000, description="Cases to ask at once.")
    against: Text | None = Field(default=None, description="A reference endpoint, to compare log probabilities with.")
    against_model: Text | None = Field(default=None, description="The reference's model. Unset: its only one.")
    against_api_key: Text | None = Field(default=None, repr=False, description="The reference's key.")
    against_ca_file: Location | None = Field(default=None, description="As --ca-file, for the reference endpoint.")
    text: Location | None = Field(
        default=None, description="A UTF-8 file for both to score. Unset: Python's help topics."
    )


class SmokeSettings(EndpointSettings):
    long_tokens: Count | None = Field(
        default=None, le=10_000_000, description="The long prompt's length. Unset: 4,000, or most of a shorter context."
    )


class CompareSettings(Section):
    workload: Text | None = Field(
        default=None, description="The workload whose targets and quality bar decide the verdict. Unset: B's own."
    )
    max_regression: Share | None = Field(
        default=None, description="Also fail if any figure is worse beyond noise and by more than this, as in 10%."
    )


Ways = Annotated[Count, Field(le=1024)]
_LOWER = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
PlanQuantization = Literal["none", "bf16", "fp16", "fp8", "int8", "int4", "awq", "gptq", "fp4", "mxfp4", "nvfp4"]


def _ratio(value: object) -> object:
    match = re.fullmatch(r"([1-9]\d?):([1-9]\d?)", str(value))
    if not match:
        raise ValueError(f"{value!r} is not a number of prefill and of decode engines; write it like 1:2")
    return int(match[1]), int(match[2])


class PlanSettings(WorkloadSettings):
    revision: Text | None = Field(default=None, description="The Hub branch, tag or commit. Unset: the workload's.")
    input_tokens: Text | None = Field(default=None, description="New prompt tokens per turn, as in 8k or 100-300.")
    output_tokens: Text | None = Field(default=None, description="Output tokens per reply, as in 200 or 100-300.")
    concurrency: Text | None = Field(
        default=None, description="Closed loop: concurrent users, who each wait for a reply before sending again."
    )
    rate: Text | None = Field(default=None, description="Open loop: requests per second, in place of --concurrency.")
    network_ms: Milliseconds = Field(
        default=0, ge=0, le=60_000, description="The network round-trip time between users and the server."
    )
    gpu: Text | None = Field(
        default=None, description="A GPU such as h100, or cpu for this machine. Unset: search all hardware."
    )
    search: bool = Field(
        default=False, description="Search for the cheapest layouts even with --gpu. Flags that you give stay fixed."
    )
    sweep: bool = Field(default=False, description="Find capacity by simulating rising rates, not by formula.")
    hardware: Location | None = Field(default=None, description="A YAML file of changes to the GPU catalogue.")
    quantization: Annotated[PlanQuantization | None, _LOWER] = Field(
        default=None, description="Weight precision. Unset: the checkpoint's own on a GPU, and int8 on cpu."
    )
    tensor_parallel_size: Ways | None = Field(default=None, description="GPUs over which each layer is sharded.")
    pipeline_parallel_size: Ways | None = Field(
        default=None, description="Pipeline stages, which each hold some of the layers."
    )
    enable_expert_parallel: bool = Field(default=False, description="Give each tensor-parallel GPU whole experts.")
    replicas: Annotated[Count, Field(le=100_000)] | None = Field(
        default=None, description="Replicas, which each have their own GPUs."
    )
    prefill_decode: Annotated[tuple[int, int], BeforeValidator(_ratio)] | None = Field(
        default=None, description="Disaggregate: the numbers of prefill and decode engines in each replica, as in 1:2."
    )
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "int8"], _LOWER] = Field(
        default="auto", description="The KV cache's precision. auto is 16 bits. fp8 is for GPUs, and int8 for cpu."
    )
    free_windows: bool = Field(
        default=True, description="Whether a GPU engine frees KV that has left a sliding window."
    )
    gpu_memory_utilization: Fraction | None = Field(
        default=None, gt=0, le=1, description="The share of each GPU's memory that the engine may use. Unset: 0.9."
    )
    kv_cache_memory_bytes: Bytes | None = Field(default=None, description="A cap on each device's KV cache.")
    max_model_len: Tokens | None = Field(default=None, description="The context length. Unset: what the traffic needs.")
    max_num_seqs: Annotated[Count, Field(le=4096)] | None = Field(
        default=None, description="Sequences that run at once. Unset: the engine's default."
    )
    max_num_batched_tokens: Annotated[Count, Field(le=65536)] | None = Field(
        default=None, description="The most tokens in one step. Unset: the engine's default."
    )
    threads: Ways | None = Field(default=None, description="Compute threads on cpu. Unset: as serve chooses.")
    draft_acceptance: Fraction | None = Field(
        default=None,
        ge=0,
        le=1,
        description="On cpu, the chance that a draft token is accepted if those before it are. Unset: no speculation.",
    )
    draft_cost: Fraction = Field(
        default=0,
        ge=0,
        le=1,
        description="A drafter's time for each draft token, as a share of a decode step. It is 0 for suffix drafts.",
    )
    remeasure: bool = Field(default=False, description="Time this machine's kernels again, in place of cached timings.")


class DiagnoseSettings(WorkloadSettings, AccessSettings):
    duration: PlainSeconds = Field(default=10, gt=0, description="Seconds to watch a live server for.")
    metric_names: Location | None = Field(default=None, description="A YAML file that maps another engine's metrics.")
    dcgm: Text | None = Field(default=None, description="A DCGM exporter's URL, or a file of its metrics.")


class TuneSettings(WorkloadSettings):
    config: Location | None = Field(default=None, description="The serve --config file to start from. Unset: defaults.")
    command: Text | None = Field(
        default=None,
        description="A command that starts another engine. It needs {port}, and may use {model} and each {knob}.",
    )
    knob: Names = Field(
        default=[], description="A setting and the values to try, as in max_num_seqs=8,32; repeat for several."
    )
    budget: PlainSeconds = Field(default=1800, gt=0, description="The time limit for tuning, in seconds.")
    repeats: Count = Field(default=3, ge=2, le=100, description="Load tests of each setting, to tell gain from noise.")
    start_timeout: PlainSeconds = Field(default=600, gt=0, description="Seconds that the engine may take to start.")
    output: Location = Field(
        default=Path("tuning"), description="A folder for the config, the report and the state to resume from."
    )
