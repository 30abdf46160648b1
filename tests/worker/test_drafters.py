"""EAGLE-3, DFlash and Gemma 4's assistant draft what their references do, and never change a reply."""

import contextlib
import shutil

import numpy as np
import pytest
import torch
from support import checkpoints, gemma_checkpoints, ggufs, qwen_checkpoints
from support.drafter_checkpoints import (
    LAYERS,
    MASK_TOKEN,
    DFlash,
    Eagle3,
    Gemma4Assistant,
    load_target,
    speculators_config,
)
from support.hub import hub_in_process
from support.programs import TOLERANCE, random_tokens

from tokenmill import LLM, CheckpointError, SamplingParams, SettingsError
from tokenmill.backends.step import Sampling
from tokenmill.frontend.library import ModelPull
from tokenmill.ipc.messages import EngineRequest
from tokenmill.scheduler.delta import Tile
from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.worker.speculation.dflash import DFlashDrafter
from tokenmill.worker.speculation.gemma4_assistant import Gemma4AssistantDrafter
from tokenmill.worker.speculation.hidden_states import HiddenStateDrafter
from tokenmill.worker.speculation.next_token import NextTokenDrafter
from tokenmill.worker.speculation.suffix import SuffixDrafter

pytestmark = pytest.mark.slow

PROMPT = random_tokens(45)
# With so few tokens to choose from, even a random drafter is often right, if it samples as the target does.
FEW = dict.fromkeys([10, 11], 100)
SAMPLED = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=2, seed=1, logit_bias=FEW, temperature=3)
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 6}
DEPTH = 3
CAN_GUESS_SUFFIXES = SuffixDrafter.can_guess
SLIDING = ["sliding_attention", "full_attention"]

TARGETS = {
    "llama": ("llama", {"num_hidden_layers": 6}),
    "qwen3_5": ("qwen3_5", qwen_checkpoints.FAMILIES["qwen3_5"]),
    "lfm2": ("lfm2", checkpoints.FAMILIES["lfm2"]),
    "E2B": ("gemma4", gemma_checkpoints.SIZES["E2B"]),
    "12B": ("gemma4_unified", gemma_checkpoints.FAMILIES["gemma4_unified"]),
}
EAGLE3 = LAYERS | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
DFLASH = LAYERS | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2}
DFLASH_OPTIONS = {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 2]}

# Each has a target, and makes a drafter from its own folder and the target's.
CASES = {
    "eagle3": (
        "qwen3_5",
        lambda folder, _: Eagle3(
            folder, EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [0, 2, 3]}, target_layers=(0, 2, 3)
        ),
    ),
    "eagle3 from SpecForge": (
        "llama",
        lambda folder, _: Eagle3(
            folder,
            EAGLE3 | {"draft_vocab_size": 150, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 4]}},
            target_layers=(1, 2, 5),
            draft_vocab_size=150,
        ),
    ),
    "eagle3 from speculators": (
        "llama",
        lambda folder, _: Eagle3(
            folder,
            speculators_config("eagle3", {"num_hidden_layers": 1}, draft_vocab_size=150, norm_before_fc=True),
            target_layers=(2, 3, 3),
            layers=["layers.0"],
            draft_vocab_size=150,
            features=["embedding", "norm_before_residual", "norm_before_fc"],
        ),
    ),
    "eagle3 of two Qwen3 layers": (
        "E2B",
        lambda folder, _: Eagle3(
            folder,
            speculators_config(
                "eagle3",
                {"model_type": "qwen3", "num_hidden_layers": 2, "layer_types": SLIDING[:1] * 2, "sliding_window": 20},
                eagle_aux_hidden_state_layer_ids=[1, 5],
                norm_before_residual=False,
                fc_norm=True,
                norm_output=True,
            ),
            target_layers=(1, 5),
            layers=["layers.0", "layers.1"],
            window=20,
            features=["qk_norm", "fc_norm", "norm_output"],
        ),
    ),
    "eagle3 narrower than its target": (
        "lfm2",
        lambda folder, _: Eagle3(
            folder,
            EAGLE3 | {"target_hidden_size": 128},
            target_layers=(2, 2, 1),
            target_hidden_size=128,
            features=["embedding"],
        ),
    ),
    "eagle3 on the final norm": (
        "llama",
        lambda folder, _: Eagle3(folder, EAGLE3 | {"eagle_config": {"use_aux_hidden_state": False}}, target_layers=()),
    ),
    "dflash": (
        "qwen3_5",
        lambda folder, _: DFlash(
            folder,
            DFLASH | {"block_size": 6, "dflash_config": DFLASH_OPTIONS, "layer_types": SLIDING, "sliding_window": 20},
            target_layers=(1, 3),
            block_size=6,
            layer_types=SLIDING,
            window=20,
            features=["causal_window"],
        ),
    ),
    "dflash from speculators": (
        "llama",
        lambda folder, _: DFlash(
            folder,
            speculators_config(
                "dflash",
                {"model_type": "qwen3", "num_hidden_layers": 2},
                aux_hidden_state_layer_ids=[1, 3, 4],
                block_size=4,
                draft_vocab_size=150,
                mask_token_id=MASK_TOKEN,
                sample_from_anchor=True,
            ),
            target_layers=(1, 3, 4),
            block_size=4,
            draft_vocab_size=150,
            features=["embedding", "sample_from_anchor"],
        ),
    ),
    "dflash from transformers": (
        "E2B",
        lambda folder, _: DFlash(
            folder,
            LAYERS
            | DFLASH_OPTIONS
            | {"model_type": "muse_glimmer_assistant", "num_hidden_layers": 2, "sliding_window": 30, "block_size": 5}
            | {"input_embedding_scale": 3, "output_multiplier": 2, "final_logit_softcapping": 4},
            target_layers=(1, 3),
            block_size=5,
            layer_types=SLIDING[:1] * 2,
            window=30,
            features=["transformers_names"],
            scales=(3, 2, 4),
        ),
    ),
    "eagle3 on Gemma 4": ("12B", lambda folder, _: Eagle3(folder, EAGLE3, target_layers=(2, 3, 3))),
    "assistant": ("12B", Gemma4Assistant),
    "assistant with clusters": ("E2B", lambda folder, target: Gemma4Assistant(folder, target, num_centroids=10)),
}
KINDS = ["eagle3", "dflash", "assistant"]


class Pair:
    def __init__(self, target, drafter):
        self.target = target
        self.drafter = drafter

    def open(self, **settings):
        defaults = {"threads": 1, "quantization": "none", "speculate": self.drafter.folder}
        sizes = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 64}
        return LLM(self.target, **defaults | sizes | settings)

    def assert_as_reference(self, passes):
        """The first and the last two steps' drafts."""
        checked = passes[:DEPTH] + passes[-2 * DEPTH :]
        assert {len(drafts) for _, drafts, _ in checked} == set(range(DEPTH))
        target = load_target(self.target)
        for known, drafts, logits in checked:
            expected = self.drafter.logits(target, known, drafts)
            can_be_drafted = np.isfinite(expected)
            if len(logits) == len(expected):
                logits = logits[can_be_drafted]
            np.testing.assert_allclose(logits, expected[can_be_drafted], atol=TOLERANCE)
        passes.clear()


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    targets = {}
    pairs = {}

    def make(case):
        name, make_drafter = CASES[case]
        if name not in targets:
            family, config = TARGETS[name]
            targets[name] = checkpoints.save(tmp_path_factory.mktemp("target"), family, **config)
        if case not in pairs:
            pairs[case] = Pair(targets[name], make_drafter(tmp_path_factory.mktemp("drafter"), targets[name]))
        return pairs[case]

    return make


@pytest.fixture(autouse=True)
def no_suffix_drafts(monkeypatch):
    monkeypatch.setattr(SuffixDrafter, "can_guess", lambda *_: False)


@pytest.fixture
def passes(monkeypatch):
    """Makes drafts free, since with a model this small none would pay. Has each one's tokens, drafts and logits."""
    monkeypatch.setattr(SpeculationBudget, "price", lambda self, seconds: -1e-9)
    monkeypatch.setattr(SpeculationBudget, "min_chance", lambda self, position: 0)
    monkeypatch.setattr(SpeculationBudget, "seconds_left", 1e9)
    has_room = Proposal.has_room.fget
    monkeypatch.setattr(
        Proposal, "has_room", property(lambda self: has_room(self) and len(self.draft_token_ids) < DEPTH)
    )
    found = []

    def record(drafter_class, logits_of):
        answer = drafter_class.answer

        def recorded(self, queries):
            guesses = answer(self, queries)
            if len(queries) == 1:
                [query] = queries
                known = list(self._requests[query.request_id].slot.tokens)
                found.append((known, list(query.drafts), logits_of(self, len(query.drafts))))
            return guesses

        monkeypatch.setattr(drafter_class, "answer", recorded)

    record(NextTokenDrafter, lambda self, depth: self.loaded.programs["draft"].logits()[0])
    record(DFlashDrafter, lambda self, depth: self.head.logits()[depth : depth + 1].ravel())
    record(Gemma4AssistantDrafter, lambda self, depth: self.head.logits()[0])
    return found


@pytest.mark.parametrize("case", CASES)
def test_draft_logits_match_the_reference(pair_of, passes, case):
    pair = pair_of(case)
    llm = pair.open(max_num_batched_tokens=13)
    llm.generate(PROMPT, SAMPLED)
    pair.assert_as_reference(passes)


def test_the_target_may_be_a_gguf_file(pair_of, passes, tmp_path):
    pair = pair_of("eagle3 from SpecForge")
    ggufs.write(pair.target, tmp_path / "tiny.gguf")
    Pair(tmp_path / "tiny.gguf", pair.drafter).open().generate(PROMPT, SAMPLED)
    pair.assert_as_reference(passes)


@pytest.mark.parametrize("case", ["eagle3 from SpecForge", "dflash from speculators", "assistant with clusters"])
def test_a_head_of_some_tokens_drafts_the_likeliest_of_them(pair_of, passes, case):
    pair = pair_of(case)
    pair.open().generate(PROMPT, SamplingParams(max_tokens=6, ignore_eos=True, temperature=0))
    target = load_target(pair.target)
    chains = [(known, drafts) for known, drafts, _ in passes if drafts]
    assert len(chains) >= 4
    for known, drafts in chains:
        assert drafts[-1] == pair.drafter.logits(target, known, drafts[:-1]).argmax()


@pytest.mark.parametrize("case", KINDS)
def test_the_prefix_cache_and_the_disk_tier_have_what_it_reads(pair_of, passes, case, tmp_path):
    pair = pair_of(case)
    with contextlib.closing(pair.open(kv_disk_path=tmp_path)) as llm:
        [first] = llm.generate(PROMPT, SAMPLED)
        passes.clear()
        [result] = llm.generate([*PROMPT, *first.choices[0].token_ids, 5], SAMPLED)
    assert result.usage.cached_tokens == 64
    pair.assert_as_reference(passes)

    with contextlib.closing(pair.open(kv_disk_path=tmp_path)) as llm:
        [result] = llm.generate(PROMPT, SAMPLED)
    assert (result.timeline.disk_tokens, result.choices) == (32, first.choices)
    pair.assert_as_reference(passes)


def engine_request(request_id, prompt, **fields):
    return EngineRequest(
        first_request_id=request_id, prompt_token_ids=prompt, sampling=Sampling(), seeds=[1], max_tokens=1, **fields
    )


def test_a_prefill_may_skip_what_another_request_computed_meanwhile(pair_of, passes):
    pair = pair_of("eagle3 from speculators")
    core = pair.open(max_num_batched_tokens=13)._engine._core
    overtaken = engine_request(0, PROMPT + random_tokens(20, seed=1))
    overtaken.max_tokens = 24
    core.take(overtaken)
    assert core.step().num_tokens == 13
    core.take(engine_request(1, PROMPT, priority=-1))
    reused = []
    while core.busy:
        events = core.step().events
        reused += events.reused if events else []
    assert reused == [(0, 32 - 13, 0)]
    pair.assert_as_reference(passes)


def test_its_kv_may_be_stored_in_pieces_that_cut_an_image(pair_of):
    """The 15 tokens before the image wait for their block to fill, and with the image they are more than a step."""
    settings = {"backend": "torch", "device": "cpu", "dtype": "float32", "max_num_batched_tokens": 32}
    llm = pair_of("eagle3 on Gemma 4").open(**settings)
    assert any(attention.bidirectional_images for attention in llm._model.model_spec.attentions)
    rows = np.ones((32, 64), np.float32).tobytes()
    image = Tile(start=15, digest=bytes(16), rows=rows, count=32, is_bidirectional=True)
    core = llm._engine._core
    core.take(engine_request(0, random_tokens(50), tiles=[image]))
    steps = [core.step() for _ in range(3)]
    assert [step.num_tokens for step in steps] == [15, 32, 3]
    assert [output.finish_reason for output in steps[-1].outputs] == ["length"]


def test_a_drafter_can_be_pulled(pair_of, tmp_path, monkeypatch):
    with hub_in_process(tmp_path, monkeypatch) as hub:
        hub.publish("org/eagle3", pair_of("eagle3 from speculators").drafter.folder)
        ModelPull("org/eagle3", None).finish()
        assert "model.safetensors" in hub.downloaded


@pytest.mark.parametrize("case", ["eagle3 from speculators", "dflash", "assistant with clusters"])
def test_the_torch_backend_drafts_the_same(pair_of, passes, case):
    pair = pair_of(case)
    settings = {"backend": "torch", "device": "cpu"}
    pair.open(dtype="float32", **settings).generate(PROMPT, SAMPLED)
    pair.assert_as_reference(passes)
    pair.open(dtype="bfloat16", **settings).generate(PROMPT, SamplingParams(max_tokens=4))
    assert passes
    assert all(np.isfinite(logits).all() for _, _, logits in passes)


@pytest.mark.parametrize(("case", "stages"), [("eagle3", "1,2,1"), ("dflash", "2,2"), ("assistant", "4,2")])
def test_a_pipeline_drafts_the_same(pair_of, passes, case, stages):
    def drafts_and_replies(**settings):
        drafts = []
        offer = SpeculationBudget.offer
        with pytest.MonkeyPatch.context() as patch, contextlib.closing(pair_of(case).open(**settings)) as llm:
            patch.setattr(SpeculationBudget, "offer", lambda *offered: drafts.append(offered[2]) or offer(*offered))
            results = [llm.generate(PROMPT, SamplingParams(max_tokens=24, ignore_eos=True, seed=1)) for _ in range(2)]
        return drafts, [result.choices for [result] in results]

    drafts, replies = drafts_and_replies(pipeline_parallel_size=stages.count(",") + 1, pipeline_layers=stages)
    assert len(set(drafts)) > 20
    assert (drafts, replies) == drafts_and_replies()


def test_layouts_that_cannot_draft_are_refused(pair_of, tiny):
    with pytest.raises(SettingsError, match="layer 4, so that layer must be in the pipeline's last stage"):
        pair_of("assistant").open(pipeline_parallel_size=2, pipeline_layers="5,1")
    with pytest.raises(SettingsError, match="hidden size is not the model's works on one rank only"):
        pair_of("eagle3 narrower than its target").open(pipeline_parallel_size=2)
    with pytest.raises(SettingsError, match="on the torch backend, a drafter works on one rank only"):
        pair_of("dflash").open(backend="torch", device="cpu", pipeline_parallel_size=2)
    with pytest.raises(SettingsError, match="a draft model works on one rank only"):
        LLM(tiny, speculate=tiny, pipeline_parallel_size=2)


@pytest.mark.parametrize(("case", "quantization"), [("eagle3", "int8"), ("dflash", "int4"), ("assistant", "int8")])
def test_output_is_bit_identical_with_and_without_it(pair_of, passes, monkeypatch, case, quantization):
    pair = pair_of(case)
    off = pair.open(quantization=quantization, speculate="off")
    roomy = pair.open(quantization=quantization)
    plan = roomy._model.plan
    # Three requests start, and cannot all finish.
    kv_bytes = plan.kv // plan.limits.blocks * 3 * plan.limits.cache.max_blocks(32, 7)
    tight = pair.open(
        quantization=quantization, kv_cache_memory_bytes=kv_bytes, max_num_batched_tokens=7, max_model_len=57
    )
    prompts = [random_tokens(length, length) for length in (1, 16, 17)]
    num_preemptions = 0
    for sampling in (
        {"temperature": 0, "logit_bias": FEW},
        {"temperature": 2, "logit_bias": FEW, "presence_penalty": 1, "top_p": 0.9, "prompt_logprobs": 1},
        {"structured_outputs": {"json": SCHEMA}},
    ):
        params = SamplingParams(max_tokens=40, logprobs=2, seed=3, **sampling)
        expected = [result.choices for result in off.generate(prompts, params)]
        for llm in (roomy, tight):
            results = llm.generate(prompts, params)
            assert [result.choices for result in results] == expected
            assert sum(result.timeline.accepted_tokens for result in results) > 0
            num_preemptions += sum(result.timeline.preemptions for result in results)
    assert num_preemptions > 0

    # Its drafts may also follow another source's.
    monkeypatch.setattr(SuffixDrafter, "can_guess", CAN_GUESS_SUFFIXES)
    assert roomy.generate(PROMPT, SAMPLED)[0].choices == off.generate(PROMPT, SAMPLED)[0].choices


@pytest.mark.parametrize("case", KINDS)
def test_drafts_are_sampled_with_the_targets_noise(pair_of, passes, case):
    """At this temperature the noise all but decides, so independent draws would agree one time in 400."""
    params = SamplingParams(max_tokens=41, ignore_eos=True, seed=5, temperature=100)
    results = pair_of(case).open().generate([PROMPT, PROMPT[:20]], params)
    for result in results:
        assert result.timeline.accepted_tokens >= 24


@pytest.mark.parametrize("case", KINDS)
def test_it_is_in_the_memory_plan(pair_of, case):
    llm = pair_of(case).open()
    plan = llm._model.plan
    [runner] = llm._engine._runners
    assert plan.kv // plan.limits.blocks == runner.program.cache.block_bytes
    assert plan.weights == runner._models.weight_bytes > pair_of(case).open(speculate="off")._model.plan.weights


@pytest.mark.parametrize("case", KINDS)
def test_a_drafter_that_overflows_leaves_the_reply_alone(pair_of, passes, case, tmp_path):
    def blow_up(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("k_proj.weight", "v_proj.weight")):
                tensor.sign_().mul_(6e4)
            elif name in ("norm.weight", "model.norm.weight"):
                tensor.fill_(3e38)

    pair = pair_of(case)
    folder = checkpoints.copy(pair.drafter.folder, tmp_path)
    checkpoints.edit_tensors(folder, blow_up)
    expected = pair.open(speculate="off").generate(PROMPT, SAMPLED)[0].choices
    llm = pair.open(speculate=folder)
    for _ in range(2):
        assert llm.generate(PROMPT, SAMPLED)[0].choices == expected
    assert passes
    assert not any(np.isfinite(logits).all() for _, _, logits in passes if len(logits))


@pytest.mark.parametrize("case", KINDS)
def test_a_drafter_that_is_wrong_is_soon_left_unused(pair_of, monkeypatch, case):
    monkeypatch.setattr(SpeculationBudget, "price", lambda self, seconds: 0.2)
    monkeypatch.setattr(SpeculationBudget, "seconds_left", 1e9)
    asked_at = set()
    guess = HiddenStateDrafter.guess

    def recorded(self, proposals, budget):
        asked_at.add(proposals[0].position - len(proposals[0].draft_token_ids) - len(PROMPT))
        return guess(self, proposals, budget)

    monkeypatch.setattr(HiddenStateDrafter, "guess", recorded)
    pair_of(case).open(max_model_len=300).generate(
        PROMPT, SamplingParams(max_tokens=250, ignore_eos=True, temperature=0)
    )
    assert 1 in asked_at
    assert sum(step > 50 for step in asked_at) <= 20


@pytest.mark.parametrize("case", ["eagle3 from SpecForge", "dflash", "assistant with clusters"])
def test_it_runs_on_random_weights_from_its_config_alone(pair_of, passes, case, tmp_path):
    pair = pair_of(case)
    shutil.copy(pair.drafter.folder / "config.json", tmp_path)
    [result] = pair.open(speculate=tmp_path, load_format="dummy").generate(PROMPT, SamplingParams(max_tokens=4, seed=0))
    assert result.timeline.draft_tokens > 0


def setting(name, make):
    return lambda tensors: tensors.update({name: make(tensors.get(name))})


@pytest.mark.parametrize(
    ("case", "edit", "named"),
    [
        ("eagle3", setting("fc.weight", lambda _: torch.ones(64, 128)), r"fc.weight is \(64, 128\).*\(64, 192\)"),
        ("eagle3", setting("mask_hidden", lambda _: torch.ones(1, 192)), "mask_hidden has no place"),
        ("eagle3 from SpecForge", lambda tensors: tensors.pop("d2t"), "d2t is missing"),
        ("eagle3 from SpecForge", lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        ("eagle3 from SpecForge", setting("d2t", lambda old: old + 300), "d2t names a token outside"),
        ("eagle3 from SpecForge", setting("d2t", lambda old: -torch.arange(150)), "d2t names a token twice"),
        (
            "dflash",
            setting("markov_head.markov_w1.weight", lambda _: torch.ones(4, 4)),
            "markov_w1.weight has no place",
        ),
        (
            "assistant with clusters",
            setting("masked_embedding.token_ordering", torch.zeros_like),
            "token_ordering names a token twice",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(pair_of, tmp_path, case, edit, named):
    pair = pair_of(case)
    folder = checkpoints.copy(pair.drafter.folder, tmp_path)
    checkpoints.edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=named):
        pair.open(speculate=folder)


def test_a_drafter_of_another_model_is_refused_before_its_weights_are_read(pair_of, tiny, tmp_path):
    shutil.copy(pair_of("dflash").drafter.folder / "config.json", tmp_path)
    with pytest.raises(
        CheckpointError, match=r"DFlash drafter in .* another model's: .* 1, 3, and the model has 2 layers"
    ):
        LLM(tiny, speculate=tmp_path)
