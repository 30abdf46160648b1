"""What agents send that a template alone would refuse or leave unsaid."""

import json

import pytest
from support import agents
from support.agents import ADD, past_call, user

from tokenmill import SamplingParams
from tokenmill.frontend.input_processor import process_request
from tokenmill.frontend.prepare import prepare_model
from tokenmill.params import Conversation
from tokenmill.settings import EngineSettings
from tokenmill.text.tools.definitions import read_tool_use

SCHEMA = {"type": "object", "properties": {"grand_total": {"type": "integer", "description": "In € </s>"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [past_call()]}
RESULT = {"role": "tool", "content": "Three.", "tool_call_id": "call_1"}
GREETING = {"role": "assistant", "content": "Welcome."}


@pytest.fixture(scope="module", params=["gemma", "gemma3", "mistral_medium_3_5", "qwen3", "granite", "smollm2"])
def model(request, tiny, tmp_path_factory):
    folder = agents.dress(tiny, tmp_path_factory.mktemp("dressed") / "model", request.param)
    return prepare_model(EngineSettings.parse({"model": folder, "simulate": True, "max_model_len": 8192}))


def token_ids(model, messages, tools=(ADD,), choice=None, **params):
    conversation = Conversation(messages, tool_use=read_tool_use(tools, choice))
    return process_request(model, conversation, SamplingParams(**params)).engine_request.prompt_token_ids


def prompt(model, *arguments, **options):
    return b"".join(model.tokenizer.pieces[token] for token in token_ids(model, *arguments, **options)).decode()


@pytest.mark.parametrize(
    "messages",
    [
        [user("First."), user("Second.")],
        [user("First."), CALLING, RESULT, user("Second.")],
        [GREETING, user("First.")],
        [{"role": "system", "content": "Be brief."}, GREETING, GREETING | {"content": "Again."}, user("First.")],
    ],
)
def test_turns_in_an_order_that_templates_refuse_are_all_shown_in_order(model, messages):
    shown = prompt(model, messages)
    places = [shown.index(message["content"]) for message in messages if message["content"]]
    assert places == sorted(places)


def test_a_model_with_tools_is_shown_the_answers_schema_once(model):
    constraint = {"structured_outputs": {"json": SCHEMA}}
    first = token_ids(model, [user("Add.")], **constraint)
    shown = prompt(model, [user("Add."), CALLING, RESULT], **constraint)
    assert shown.count(json.dumps(SCHEMA, ensure_ascii=False)) == 1
    assert "plain words" not in shown
    # Forcing a call changes nothing that is cached, and the schema cannot spell a control token.
    assert token_ids(model, [user("Add.")], choice="required", **constraint) == first
    assert first.count(model.tokenizer.eos_id) == token_ids(
        model, [user("Add.")], structured_outputs={"regex": "a"}
    ).count(model.tokenizer.eos_id)


def test_any_other_constraint_is_shown_too_but_only_beside_tools(model):
    assert '["yea", "nay"]' in prompt(model, [user("Add.")], structured_outputs={"choice": ["yea", "nay"]})
    assert token_ids(model, [user("Add.")], (), structured_outputs={"json": SCHEMA}) == token_ids(
        model, [user("Add.")], ()
    )
