"""The chooser asks each drafter as much as its measured acceptance and its cost deserve."""

import pytest
from support.scripted_engine import ScriptedEngine

from tokenmill import LLM, SamplingParams
from tokenmill.scheduler.speculation import SpeculationBudget
from tokenmill.text.grammar.matcher import CompiledGrammar, GrammarMatcher
from tokenmill.text.grammar.rules import Lexicon, Rules
from tokenmill.text.grammar.vocabulary import GrammarVocabulary
from tokenmill.worker.speculation.drafter import Drafter, Guess

PROMPT = list(range(10))
STEP_SECONDS = 0.012


def reply(length):
    """Each token is its own position, so nothing repeats."""
    return list(range(len(PROMPT), len(PROMPT) + length))


class Model(Drafter):
    """It is always sure of itself."""

    def __init__(self, name, is_right, seconds=0.1 * STEP_SECONDS):
        self.name = name
        self.is_right = is_right
        self.asked_at = []
        self._seconds = seconds

    def can_guess(self, proposal, budget):
        return True

    def seconds(self, proposals):
        return self._seconds

    def guess(self, proposals, budget):
        budget.spend(self._seconds, is_prefill=False)
        positions = [proposal.position for proposal in proposals]
        self.asked_at += positions
        return [Guess.of_model(position if self.is_right(position) else 0, 1) for position in positions]


def engine(*drafters, **options):
    server = ScriptedEngine(**options)
    for drafter in drafters:
        server.add_drafter(drafter)
    return server


def test_a_bad_drafter_is_soon_left_unused_but_tried_now_and_then():
    bad = Model("bad", lambda position: False)
    outcome = engine(bad).ask(PROMPT, reply(2000))
    assert outcome.drafted["bad"] < 30
    assert 5 < sum(position > 1000 for position in bad.asked_at) < 50


def test_a_drafter_that_was_given_up_is_used_again_once_it_is_right():
    outcome = engine(Model("late", lambda position: position > 1000)).ask(PROMPT, reply(2000))
    assert outcome.accepted["late"] > 500


@pytest.mark.parametrize("order", [1, -1])
def test_the_better_of_two_wins_in_either_order(order):
    drafters = [Model("good", lambda position: position % 10), Model("poor", lambda position: position % 2)]
    outcome = engine(*drafters[::order]).ask(PROMPT, reply(1000))
    assert outcome.drafted["good"] > 10 * outcome.drafted["poor"]
    assert outcome.num_steps < 350


def test_a_drafter_that_costs_as_much_as_a_step_is_never_asked():
    dear = Model("dear", lambda position: True, seconds=STEP_SECONDS)
    assert engine(dear).ask(PROMPT, reply(100)).num_steps == 100
    assert not dear.asked_at


def test_a_model_is_not_asked_for_what_a_lookup_knows():
    model = Model("model", lambda position: position % 4)
    server = engine(model, suffix=True, suffix_cache_bytes=1 << 20)
    first, second = server.ask(PROMPT, reply(400)), server.ask(PROMPT, reply(400))
    assert first.accepted["model"] > 150
    assert second.accepted["suffix"] > 10 * second.drafted["model"]


def test_no_drafter_is_asked_under_load():
    model = Model("model", lambda position: True)
    server = engine(model)
    outcomes = [server.send(PROMPT, reply(50)) for _ in range(48)]
    server.run()
    assert sum(outcome.drafted.total() for outcome in outcomes) == len(model.asked_at) == 0


def test_a_busy_engine_that_finds_no_drafts_looks_for_them_less_often():
    lookup = Model("lookup", lambda position: position > 200, seconds=0)
    server = engine(lookup)
    outcomes = [server.send(PROMPT, reply(1200)) for _ in range(8)]
    server.run()
    assert 8 * 20 < sum(100 <= position < 200 for position in lookup.asked_at) < 8 * 30
    assert all(outcome.accepted["lookup"] > 100 for outcome in outcomes)


PIECES = [b"\xffend", b'"', b'":', b'":"', b'": ', b"n", b"na", b"name", b"y", b"\xffcall"]


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ([b"y"], (b"y", 0)),
        ([b"n", b"na", b"name"], (b"name", 1)),
        ([b'"', b'":', b'":"', b'": '], (b'":', 2)),
        ([b"n", b"na", b"y"], None),
        ([b"\xffcall", b"y"], None),
        ([], None),
    ],
)
def test_the_forced_token_is_the_longest_that_every_allowed_one_agrees_with(allowed, expected):
    pieces = [*PIECES, *(b"x%d" % number for number in range(90))][::-1]
    vocabulary = GrammarVocabulary(Lexicon(pieces=pieces, end_tokens=[pieces.index(b"\xffend")]))
    matcher = GrammarMatcher(CompiledGrammar(Rules(grammar=None, thought=None), vocabulary))
    forced = matcher.forced_token(vocabulary.only(map(pieces.index, allowed)))
    assert (forced and (pieces[forced[0]], forced[1])) == expected


@pytest.mark.parametrize(("num_choices", "temperature"), [(1, 0), (4, 1.5)])
def test_forced_text_takes_no_steps_even_when_no_other_draft_pays(tiny, monkeypatch, num_choices, temperature):
    """The tiny tokenizer has one way to spell these capitals."""
    monkeypatch.setattr(SpeculationBudget, "price", lambda *_: 2)
    monkeypatch.setattr(SpeculationBudget, "seconds_left", 1e9)
    constraint = {"regex": "[a-z]QZXJKVWQ[0-9]ZQXKJWVZ[a-z]"}
    params = SamplingParams(structured_outputs=constraint, n=num_choices, temperature=temperature, seed=1, logprobs=2)
    [plain] = LLM(tiny, speculate="off").generate("go", params)
    [drafted] = LLM(tiny).generate("go", params)
    assert drafted.choices == plain.choices
    assert drafted.timeline.accepted_tokens == drafted.timeline.draft_tokens == 16 * num_choices
