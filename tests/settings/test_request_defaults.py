"""The operator's defaults for requests."""

import json

import pytest

from tokenmill import CheckpointError, SamplingParams, SettingsError
from tokenmill.frontend.input_processor import process_request
from tokenmill.frontend.prepare import prepare_model
from tokenmill.params import Conversation, RawPrompt
from tokenmill.settings import EngineSettings
from tokenmill.text.decoding import decode

HELLO = [{"role": "user", "content": "hello"}]
SHOWS_VARIABLES = "{{ messages[0].content }} {{ enable_thinking }} {{ tone }}"


@pytest.fixture
def prepare(tiny):
    return lambda model=tiny, **values: prepare_model(EngineSettings.parse({"model": model, "simulate": True} | values))


def request_of(model, prompt=None, **params):
    return process_request(model, prompt or RawPrompt("hello"), SamplingParams(**params)).engine_request


def test_a_seed_repeats_a_run_but_not_each_request(prepare):
    def seeds(**values):
        model = prepare(**values)
        return [request_of(model).seeds[0], request_of(model, seed=5).seeds[0], request_of(model).seeds[0]]

    first, other, unseeded = seeds(seed=0), seeds(seed=1), seeds()
    assert first == seeds(seed=0)
    assert first[1] == other[1] == unseeded[1]
    assert len({*first, *other, *unseeded, *seeds()}) == 9


def test_sampling_defaults_come_from_the_named_source(prepare, tiny, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    for path in tiny.iterdir():
        if path.name != "generation_config.json":
            (model / path.name).symlink_to(path)
    (model / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 7, "eos_token_id": 9}')
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.25}')

    def resolved(**values):
        request = request_of(prepare(model, **values))
        assert 9 in request.stop_token_ids
        return request.sampling.temperature, request.sampling.top_k

    assert resolved() == (0.5, 7)
    assert resolved(generation_config="vllm") == (1, 0)
    assert resolved(generation_config=str(tmp_path)) == (0.25, 0)
    assert resolved(override_generation_config={"temperature": 2}) == (2, 7)
    assert resolved(generation_config="vllm", override_generation_config='{"top_k": 3}') == (1, 3)
    with pytest.raises(CheckpointError, match="Cannot read"):
        resolved(generation_config=str(tmp_path / "missing"))


def test_a_request_wins_over_sampling_defaults_but_not_over_the_limit(prepare):
    model = prepare(override_generation_config={"temperature": 2, "presence_penalty": 1.5, "max_new_tokens": 10})
    plain = request_of(model)
    assert (plain.sampling.presence_penalty, plain.max_tokens) == (1.5, 10)
    own = request_of(model, temperature=0.5, presence_penalty=0, max_tokens=50)
    assert (own.sampling.temperature, own.sampling.presence_penalty, own.max_tokens) == (0.5, 0, 10)
    assert request_of(model, max_tokens=3).max_tokens == 3


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "hello False dry"),
        ({"template_kwargs": {"tone": "warm"}}, "hello False warm"),
        ({"template_kwargs": {"enable_thinking": True}}, "hello True dry"),
        ({"reasoning_effort": "high"}, "hello True dry"),
    ],
)
def test_a_request_wins_over_default_template_variables(prepare, fields, shown):
    defaults = json.dumps({"enable_thinking": False, "tone": "dry"})
    model = prepare(chat_template=SHOWS_VARIABLES, default_chat_template_kwargs=defaults)
    assert decode(model.tokenizer, request_of(model, Conversation(HELLO, **fields)).prompt_token_ids) == shown


def test_the_thinking_budget_has_a_default(prepare):
    model = prepare(reasoning_parser="qwen3", default_thinking_token_budget=12)
    assert request_of(model, Conversation(HELLO)).rules.thought.budget == 12
    assert request_of(model, Conversation(HELLO), thinking_token_budget=30).rules.thought.budget == 30
    assert request_of(model, Conversation(HELLO, reasoning_effort="high")).rules is None
    silent = prepare(reasoning_parser="qwen3", default_chat_template_kwargs={"enable_thinking": False})
    assert request_of(silent, Conversation(HELLO)).rules.thought.budget == 0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"override_generation_config": "{temperature: 1}"}, "should be a JSON object"),
        ({"override_generation_config": {"temprature": 1}}, "Did you mean temperature"),
        ({"override_generation_config": {"top_p": 3}}, "top_p: .* 1, not 3"),
        ({"override_generation_config": {"top_p": None}}, "top_p should be a number"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "above 0"),
        ({"default_chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"default_chat_template_kwargs": "[]"}, "should be a JSON object"),
        ({"chat_template": 5}, "should be a Jinja file"),
        ({"seed": -2}, "seed: "),
    ],
)
def test_a_bad_default_is_refused_at_start(values, message):
    with pytest.raises(SettingsError, match=message):
        EngineSettings.parse({"model": "m"} | values)
