"""The settings of the commands that measure an endpoint. What to send is in the workload."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tokenmill.settings.units import Seconds, Share, flag_seconds
from tokenmill.settings.values import Count, Location, Names, Section, Text


class EndpointSettings(Section):
    model: Text | None = Field(
        default=None, description="The model to ask for. Unset: the workload's, or the endpoint's only one."
    )
    api: Literal["auto", "chat", "completions", "messages"] = Field(
        default="auto", description="The API to speak. auto follows the URL or the list of models, and else is chat."
    )
    api_key: Text | None = Field(
        default=None, repr=False, description="The endpoint's key. Unset: TOKENMILL_API_KEY, if any."
    )
    header: Names = Field(default=[], repr=False, description="A header to send, as 'Name: value'; repeat for several.")
    timeout: Annotated[Seconds, Field(gt=0), BeforeValidator(flag_seconds)] = Field(
        default=600, description="Seconds that a whole reply may take."
    )


class RunSettings(EndpointSettings):
    workload: Text | None = Field(default=None, description="A workload file, or a preset's name. Unset: default.")
    set: Names = Field(
        default=[], description="Changes one key of the workload, as in prices.hour=2.90; repeat for several."
    )
    record: Location | None = Field(
        default=None, description="A new file for the run's record. Unset: one in the folder runs."
    )
    label: Names = Field(
        default=[], description="A fact that the endpoint does not tell, as in gpu=H100; repeat for several."
    )


class BenchSettings(RunSettings):
    trace: Text | None = Field(
        default=None, description="A trace's file or folder, in place of the workload's traffic."
    )
    input_tokens: Text | None = Field(default=None, description="New prompt tokens a turn, as in 8k or 100-300.")
    output_tokens: Text | None = Field(default=None, description="Tokens in a reply, as in 200 or 100-300.")
    sweep: bool = Field(
        default=False, description="Raise the rate, or with --concurrency the users, until a target breaks."
    )
    repeats: Count = Field(default=3, ge=2, le=100, description="Searches that a sweep makes, for its interval.")
    eval: Text | None = Field(default=None, description="A suite to run during the load: a file, or starter.")
    metrics_url: Text | None = Field(
        default=None, description="Where the server's Prometheus metrics are. Unset: /metrics, if it has that."
    )


class EvalSettings(RunSettings):
    repeats: Text | None = Field(
        default=None, description="Times that each case is asked. Unset: the workload's, or 3."
    )
    concurrency: Count = Field(default=4, le=1000, description="Cases to ask at once.")
    against: Text | None = Field(default=None, description="A reference endpoint, to compare log probabilities with.")
    against_model: Text | None = Field(default=None, description="The reference's model. Unset: its only one.")
    against_api_key: Text | None = Field(default=None, repr=False, description="The reference's key.")
    text: Location | None = Field(
        default=None, description="A UTF-8 file for both to score. Unset: Python's help topics."
    )


class SmokeSettings(EndpointSettings):
    long_tokens: Count | None = Field(
        default=None, le=10_000_000, description="The long prompt's length. Unset: 4,000, or most of a shorter context."
    )


class CompareSettings(Section):
    workload: Text | None = Field(default=None, description="The workload whose bars to judge by. Unset: B's own.")
    max_regression: Share | None = Field(
        default=None, description="Also fail if any figure is worse beyond noise and by more than this, as in 10%."
    )
