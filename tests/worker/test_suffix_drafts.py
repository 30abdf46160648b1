"""Drafts from earlier prompts and replies: who gets them, and what they may hold."""

import random
import tracemalloc
from array import array

import numpy as np
import pytest
from support.scripted_engine import ScriptedEngine
from support.specs import model_spec

from tokenmill import SettingsError
from tokenmill.scheduler.targets import LatencyTargets
from tokenmill.settings import EngineSettings
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.memory import MIB, plan_memory
from tokenmill.worker.speculation.history import MAX_INDEXED_TOKENS, Histories
from tokenmill.worker.speculation.matches import Match, Matches, Origin
from tokenmill.worker.speculation.segment import END, ORDERS, Segment, ending_hashes
from tokenmill.worker.speculation.votes import count_votes

HEAD = [1, 2, 3]
"""As a chat template's, it ends every prompt."""
REPLY = list(range(1000, 1060))
ADA, BO = ("ada", ""), ("bo", "")


def prompt(seed, length=50):
    return random.Random(seed).choices(range(2000, 50_000), k=length) + HEAD


def engine(**options):
    return ScriptedEngine(suffix=True, suffix_cache_bytes=4 * MIB, **options)


def test_an_earlier_reply_is_drafted_from_its_first_token_to_its_last():
    server = engine()
    first, second = server.ask(prompt(1), REPLY), server.ask(prompt(2), REPLY)
    assert (first.num_steps, first.drafted) == (60, {})
    assert second.num_steps < 12
    assert second.accepted == second.drafted == {"suffix": 60 - second.num_steps}
    # The second reply's last step had several tokens, which no later step brought to its slot.
    server.ask(prompt(3), [7, 8])
    [history] = server.chooser.drafters[-1].histories._histories.values()
    assert list(history.segments[0].token_ids).count(REPLY[-1]) == 2


def test_an_earlier_prompt_is_drafted_from():
    server = engine()
    server.ask(REPLY + HEAD, [7, 8])
    assert server.ask(prompt(1), REPLY).accepted["suffix"] > 35


def test_drafts_resume_straight_after_a_changed_value():
    server = engine()
    for value in range(100, 104):
        server.ask(prompt(value), [*REPLY[:30], value, *REPLY[30:]])
    text = array("I", HEAD)
    segments = server.chooser.drafters[-1].histories._histories.popitem()[1].segments
    matches = Matches()
    for token_id in [*REPLY[:30], 200, 201, 202, REPLY[30]]:
        matches.search(text, segments)
        text.append(token_id)
        matches = matches.after(token_id)
    assert count_votes(matches.live.values(), seen=text, recent=()).token_id == REPLY[31]


def earlier(token_id, length):
    return Match(length=length, position=0, origin=Origin.EARLIER_REPLY, text=[token_id])


def test_where_earlier_replies_differ_the_requests_own_token_wins():
    matches = [earlier(7, 10), earlier(7, 10), earlier(8, 10), earlier(9, 10)]
    assert count_votes(matches, seen={8}, recent=()).token_id == 8
    assert count_votes(matches, seen={8, 9}, recent={9}).token_id == 9
    assert count_votes(matches, seen=(), recent=()).share < 0.3


def test_where_earlier_replies_agree_a_token_that_is_new_to_the_request_is_trusted():
    vote = count_votes([earlier(7, 20), earlier(7, 20), earlier(8, 1)], seen={8}, recent=())
    assert vote.token_id == 7
    assert vote.share > 0.9


def test_an_edit_copies_from_far_back_in_its_own_prompt():
    outcome = ScriptedEngine(suffix=True).ask(REPLY + prompt(1, 3000), REPLY)
    assert outcome.accepted["suffix"] > 40


@pytest.mark.parametrize("field", ["owner", "cache_salt", "gateway_caller"])
def test_nothing_is_drafted_from_anothers_texts(field):
    server = engine()
    server.ask(prompt(1), REPLY, **{field: "ada"})
    assert not server.ask(prompt(2), REPLY, **{field: "bo"}).drafted
    assert not server.ask(prompt(3), REPLY).drafted
    assert server.ask(prompt(4), REPLY, **{field: "ada"}).accepted["suffix"] > 40


def test_without_prefix_caching_nothing_is_kept():
    server = engine()
    server.core._intake._prefix_caching = False
    server.ask(prompt(1), REPLY)
    assert not server.ask(prompt(2), REPLY).drafted


def test_the_step_that_ends_a_prompt_has_drafts_unless_there_is_a_ttft_target():
    def first_step_drafts(**options):
        server = engine(**options)
        for seed in range(3):
            server.ask(prompt(seed), REPLY)
        server.send(prompt(3), REPLY)
        return server.core.step().num_draft_tokens

    assert first_step_drafts() > 3
    assert first_step_drafts(max_draft_tokens=2) == 2
    assert first_step_drafts(targets=LatencyTargets(ttft_seconds=10)) == 0


def test_the_index_finds_every_occurrence_however_it_was_built():
    rng = random.Random(0)
    for _ in range(30):
        segment = Segment(512)
        while segment.room > 40:
            segment.store(np.array(rng.choices([5, 70_000], k=rng.randint(1, 40)), np.uint32), 0)
            segment.index(rng.randint(0, 50))
        segment.index(512)
        stored = list(segment.token_ids)
        ending = rng.choices([5, 70_000], k=max(ORDERS))
        for index, (order, ngram_hash) in enumerate(zip(ORDERS, ending_hashes(ending), strict=True)):
            expected = [end for end in range(511, order, -1) if stored[end - order : end] == ending[-order:]]
            found = [
                end for end in segment.followers(index, ngram_hash) if stored[end - order : end] == ending[-order:]
            ]
            assert found == expected


def num_stored(history):
    return sum(int((np.asarray(segment.token_ids) != END).sum()) for segment in history.segments)


def test_a_long_prompt_is_indexed_a_little_at_a_time(monkeypatch):
    counts = []
    index = Segment.index
    monkeypatch.setattr(Segment, "index", lambda *arguments: counts.append(index(*arguments)) or counts[-1])
    histories = Histories(64 * MIB)
    histories.add(b"a", ADA, prompt(1, 100_000), 100_000)
    assert not counts
    history = histories.get(b"a")
    for step in range(1, 51):
        history.index_some()
        assert sum(counts) <= step * MAX_INDEXED_TOKENS
    assert sum(counts) >= num_stored(history) == 100_003


def test_a_conversation_is_stored_once_and_not_for_each_turn():
    histories = Histories(64 * MIB)
    conversation = prompt(0, 5000)
    for turn in range(1, 21):
        conversation = conversation + prompt(turn, 100) + REPLY
        histories.add(b"a", ADA, conversation, len(conversation) - len(REPLY))
    assert len(conversation) <= num_stored(histories.get(b"a")) < len(conversation) + 20 * 32


@pytest.mark.parametrize("max_bytes", [0, 20_000, 100_000, 2 * MIB])
def test_real_memory_stays_within_the_bound(max_bytes):
    rng = random.Random(0)
    text = prompt(0, 20_000)
    tracemalloc.start()
    try:
        histories = Histories(max_bytes)
        for number in range(120):
            length = rng.choice([2, 300, 300, 5000, 20_000])
            caller = (str(number % 3), str(number % 7))
            histories.add(rng.randrange(40).to_bytes(32), caller, [number, *text[:length]], length)
            assert histories.num_bytes <= max_bytes
        used_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    # NumPy and Python keep some freed memory of their own.
    assert used_bytes < max_bytes + 20_000
    assert (histories.num_bytes > 0) == (max_bytes >= 100_000)


@pytest.mark.parametrize(
    "flooder",
    [lambda number: BO, lambda number: ("bo", str(number)), lambda number: ("ada", "another user")],
    ids=["a tenant", "a tenant with many users", "a user of the same tenant"],
)
@pytest.mark.parametrize("num_salts", [1, 1000])
def test_a_flood_pushes_out_only_its_own_texts(flooder, num_salts):
    histories = Histories(MIB)
    histories.add(b"ada", ADA, prompt(0, 3000), 3000)
    for number in range(100):
        histories.add(str(number % num_salts).encode(), flooder(number), [number] * 4000, 4000)
    assert num_stored(histories.get(b"ada")) == 3003
    histories.add(b"cy", ("cy", ""), prompt(0, 3000), 3000)
    assert num_stored(histories.get(b"cy")) == 3003


def test_the_memory_plan_sets_it_aside():
    def plan(**settings):
        model = model_spec(4, 256, 512, 4, 4, 64, 1000)
        return plan_memory(model, MIB, EngineSettings.parse({"model": "m", **settings}), Allowance(4096 * MIB, ""), 1)

    without = plan(speculate="ngram")
    for settings, expected_mib in [
        ({}, 16),
        ({"suffix_cache_bytes": "100MiB"}, 100),
        ({"suffix_cache_bytes": 0}, 0),
        ({"enable_prefix_caching": False}, 0),
        ({"speculate": "off"}, 0),
    ]:
        assert plan(**settings).suffix_cache == plan(**settings).overhead - without.overhead == expected_mib * MIB
    with pytest.raises(SettingsError, match="a lower --suffix-cache-bytes"):
        plan(suffix_cache_bytes="4GiB")


@pytest.mark.slow
def test_behind_a_gateway_each_key_has_its_own_and_the_metrics_name_the_source(gateway, serve):
    script = [{"text": "Pack my box with five dozen liquor jugs"}]
    flags = ("--simulate", "--simulate-step-ms", 5, "--simulate-token-ms", 0, "--speculate", "suffix")
    server = serve(*flags, script=script)
    front = gateway(server, settings={"identity": {"share_cache": True}})
    ada, bo = front.new_key("ada"), front.new_key("bo")

    def accepted(key, **fields):
        return front.ask(key, include_timeline=True, **fields).json["timeline"]["accepted_tokens"]

    counts = [accepted(ada), accepted(bo), accepted(ada, cache_salt="own"), accepted(ada)]
    assert max(counts[:3]) < 4 < 12 < counts[3]
    by_outcome = {
        outcome: server.metric("tokenmill:draft_tokens_total", source="suffix", outcome=outcome)
        for outcome in ("accepted", "rejected", "discarded")
    }
    assert by_outcome["accepted"] == sum(counts)
    assert sum(by_outcome.values()) == server.metric("vllm:spec_decode_num_draft_tokens_total")
