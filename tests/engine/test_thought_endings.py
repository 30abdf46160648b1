"""A thought that is ended by force must look like one that the model's template would write."""

import json

import pytest
from support.agents import ADD, TOKENS, dress, template_source, user

from tokenmill import LLM, SamplingParams
from tokenmill.frontend.input_processor import process_request
from tokenmill.params import Conversation
from tokenmill.text import harmony
from tokenmill.text.decoding import decode
from tokenmill.text.grammar.matcher import CompiledGrammar, GrammarMatcher
from tokenmill.text.grammar.vocabulary import GrammarVocabulary
from tokenmill.text.tools.definitions import read_tool_use

THINK = ["<think>", "</think>"]
# Like SmolLM3's, it shows no past thought, and writes an empty one when thinking is off.
SWITCHED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: "
    "{{ '<think>\\n\\n</think>\\n' if enable_thinking is false }}{% endif %}"
)
WRAP_UP = "\n\nI am out of time to think, so I will give my final answer now."
WRAP_UP_WITH_TOOLS = "\n\nI am out of time to think, so I will reply now."
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.fixture
def wearing(tiny, tmp_path):
    def load(name, markers=THINK, **settings):
        source = SWITCHED if name == "switched" else template_source(name)
        return LLM(dress(tiny, tmp_path, name, source=source, tokens=([], markers)), **settings)

    return load


class Reply:
    """Walks a reply's guide by hand."""

    def __init__(self, llm, budget, tools=None, effort=None):
        setup = llm._model
        chat = Conversation([user("?")], tool_use=read_tool_use(tools, None), reasoning_effort=effort)
        rules = process_request(setup, chat, SamplingParams(thinking_token_budget=budget)).engine_request.rules
        self._tokenizer = setup.tokenizer
        self._guide = GrammarMatcher(CompiledGrammar(rules, GrammarVocabulary(setup.engine_config.lexicon)))

    def write(self, text):
        self._guide.follow(self._tokenizer.encode(self._tokenizer.arm(text)))
        return self

    def allowed(self):
        self._guide.begin()
        [mask] = self._guide.masks
        bits = -1 if mask is None else int.from_bytes(mask, "little")
        return [token for token in range(self._tokenizer.size) if bits >> token & 1]

    def forced(self):
        tokens = []
        while len(allowed := self.allowed()) == 1:
            tokens += allowed
            self._guide.accept(allowed)
        return decode(self._tokenizer, tokens)


@pytest.mark.parametrize(
    ("name", "opener", "ending"),
    [
        ("switched", "<think>\n", "\n</think>\n"),
        ("qwen3", "<think>\n", "\n</think>\n\n"),
        ("qwen3_thinking_2507", "", "\n</think>\n\n"),
        ("nemotron_3_nano", "", "\n</think>\n"),
        ("nemotron_3_ultra", "", "</think>"),
        ("glm4moe", "<think>", "</think>\n"),
        ("deepseek_r1_distill", "", "\n</think>\n\n"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]"),
    ],
)
@pytest.mark.parametrize("has_tokens", [True, False], ids=["tags are tokens", "tags are spelled"])
def test_a_spent_budget_ends_the_thought_as_the_template_does(wearing, name, opener, ending, has_tokens):
    markers = ["[THINK]", "[/THINK]"] if "mistral" in name else THINK
    llm = wearing(name, markers if has_tokens else [])
    assert Reply(llm, budget=12).write(opener + "~" * 12).forced() == WRAP_UP + ending


def test_an_effort_ends_the_thought_as_a_budget_does(wearing):
    reply = Reply(wearing("switched"), budget=None, effort="minimal")
    assert reply.write("<think>" + "~" * 254).forced() == ""
    assert reply.write("~").forced() == WRAP_UP + "\n</think>\n"


@pytest.mark.parametrize(
    ("written", "budget", "ending"),
    [
        ("<think>", 0, "\n\n</think>\n"),
        ("<think>", 1, "\n\n</think>\n"),
        ("<think>\n", 2, "\n</think>\n"),
        ("<think>\n~\n", 4, WRAP_UP[1:] + "\n</think>\n"),
        ("<think>\n~<", 4, WRAP_UP + "\n</think>\n"),
    ],
)
def test_newlines_are_neither_missing_nor_doubled(wearing, written, budget, ending):
    assert Reply(wearing("switched"), budget).write(written).forced() == ending


def test_a_budget_of_zero_ends_a_thought_that_the_prompt_opened(wearing):
    assert Reply(wearing("qwen3_thinking_2507"), budget=0).forced() == "\n</think>\n\n"


def test_a_closing_tag_that_the_model_has_begun_is_completed(wearing):
    llm = wearing("qwen3_thinking_2507", markers=[])
    assert Reply(llm, budget=4).write("~\n</").forced() == "think>\n\n"


def test_a_stream_that_is_resumed_partway_through_the_ending_finishes_it(wearing):
    llm = wearing("qwen3_thinking_2507")
    for written, rest in [("\n\nI am", WRAP_UP[6:] + "\n</think>\n\n"), (WRAP_UP + "\n</think>", "\n\n")]:
        assert Reply(llm, budget=2).write("~~" + written).forced() == rest


def test_a_second_thought_gets_no_new_budget(wearing):
    llm = wearing("switched")
    reply = Reply(llm, budget=5).write("<think>~</think>\n<think>")
    assert reply.forced() == "\n\n</think>\n"
    assert llm._model.tokenizer.added_id("<think>") not in reply.allowed()


@pytest.mark.parametrize(
    ("written", "ending"),
    [("", "\n<channel|>"), ("\n", "<channel|>"), ("\n~~", WRAP_UP + "\n<channel|>")],
)
def test_gemmas_thought_ends_as_its_template_writes_one_and_no_other_follows(wearing, written, ending):
    llm = wearing("gemma4_v5", TOKENS["gemma4"][0])
    thought = "<|channel>thought" + written
    reply = Reply(llm, budget=len(llm.tokenize(thought)) - 1, effort="high").write(thought)
    assert reply.forced() == ending
    assert llm._model.tokenizer.added_id("<|channel>") not in reply.allowed()


@pytest.mark.parametrize("written", ["~~~~~~~~~~~~~~~~~~~~", "~<|end|>", "~<|end|><|start|>"])
def test_harmony_goes_on_to_the_answer_or_a_call_and_not_to_another_thought(wearing, written):
    llm = wearing("gptoss", [*harmony.MARKERS, *harmony.LAST_TOKENS])
    thought = harmony.THOUGHT[0] + written
    budget = len(llm._model.tokenizer.encode(llm._model.tokenizer.arm(thought)))
    whole = thought + Reply(llm, budget).write(thought).forced()
    assert whole.rpartition("~")[2] == "<|end|><|start|>assistant<|channel|>final<|message|>"

    with_tools = Reply(llm, budget, tools=[ADD]).write(thought)
    assert with_tools.forced().endswith("assistant<|channel|>")
    assert {decode(llm._model.tokenizer, [token])[0] for token in with_tools.allowed()} == {"f", "c"}


@pytest.mark.parametrize(
    "request_fields",
    [{}, {"constraint": {"json": OK}}, {"tools": [ADD], "tool_choice": "required"}],
    ids=["free", "schema", "forced call"],
)
def test_the_ending_is_the_same_with_drafts_and_before_a_grammar(tiny, wearing, request_fields, monkeypatch):
    monkeypatch.setattr("tokenmill.scheduler.speculation.SpeculationBudget.price", lambda *_: 0)
    fields = dict(request_fields)
    plain = wearing("qwen3_thinking_2507", speculate="off")
    params = SamplingParams(
        structured_outputs=fields.pop("constraint", None),
        thinking_token_budget=20,
        max_tokens=140,
        seed=1,
        logprobs=1,
        logit_bias={plain.tokenize("~")[-1]: 100.0},
    )
    [expected] = plain.chat([user("?")], params, progress=False, **fields)
    text = decode(plain._model.tokenizer, expected.choices[0].token_ids)
    thought = "~" * 20 + (WRAP_UP_WITH_TOOLS if "tools" in fields else WRAP_UP)
    assert text.startswith(thought + "\n</think>\n\n")
    assert expected.choices[0].reasoning == thought
    if params.structured_outputs:
        assert list(json.loads(expected.text)) == ["ok"]

    folder = plain._model.settings.model
    accepted_tokens = 0
    for drafter in ("ngram", str(folder)):
        [drafted] = LLM(folder, speculate=drafter).chat([user("?")], params, progress=False, **fields)
        accepted_tokens += drafted.timeline.accepted_tokens
        assert drafted.choices[0].logprobs == expected.choices[0].logprobs
    assert accepted_tokens > 0


def test_the_ending_is_drafted_even_when_no_other_draft_pays(wearing, monkeypatch):
    monkeypatch.setattr("tokenmill.scheduler.speculation.SpeculationBudget.price", lambda *_: 2)
    params = SamplingParams(thinking_token_budget=5, max_tokens=140, seed=1, logprobs=1)
    llm = wearing("qwen3_thinking_2507", speculate="off")
    [plain] = llm.chat([user("?")], params, progress=False)
    [drafted] = LLM(llm._model.settings.model).chat([user("?")], params, progress=False)
    assert drafted.choices == plain.choices
    assert drafted.timeline.accepted_tokens > 0.8 * len(llm.tokenize(WRAP_UP))
