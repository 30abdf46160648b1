"""One user's decode with and without an MTP head, on random weights, with acceptance scripted here.

Every pass of the head really runs. Its guess is then replaced: by the token that the model will sample, at the
scripted rate, and else by another. The engine chooses its draft length as it always does. llama.cpp gets the same
files, that length, and the same rate through its own --spec-synth-rates.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

from servers import serving

from tokenmill import LLM, SamplingParams
from tokenmill.worker.speculation import next_token
from tokenmill.worker.speculation.drafter import Guess
from tokenmill.worker.speculation.hidden_states import DraftQuery
from tokenmill.worker.speculation.suffix import SuffixDrafter

PROMPT = random.Random(0).choices(range(100, 3000), k=32)
CONTEXT = 2048


class Run(NamedTuple):
    tokens_per_second: float
    token_ids: list[int]
    num_drafts: int
    num_accepted: int

    @property
    def num_steps(self) -> int:
        return len(self.token_ids) - 1 - self.num_accepted


class Script:
    def __init__(self, acceptance: float) -> None:
        self._acceptance = acceptance
        self._guesses: list[int] = []
        answer = next_token.NextTokenDrafter.answer

        def scripted(drafter: next_token.NextTokenDrafter, queries: list[DraftQuery]) -> list[Guess | None]:
            answer(drafter, queries)
            [query] = queries
            position = len(drafter._requests[query.request_id].slot.tokens) + len(query.drafts)
            # A real head's probability also tells which of its guesses are wrong, and this does not.
            return [Guess.of_model(self._guesses[position - len(PROMPT)], acceptance)]

        next_token.NextTokenDrafter.answer = scripted
        SuffixDrafter.can_guess = lambda *_: False

    def follow(self, token_ids: list[int], seed: int) -> None:
        wrong = set(random.Random(seed).sample(range(len(token_ids)), round((1 - self._acceptance) * len(token_ids))))
        self._guesses = [token_id ^ (index in wrong) for index, token_id in enumerate(token_ids)]


def decode(llm: LLM, num_tokens: int, seed: int) -> Run:
    """The time of the prompt and of its first token is measured apart, and taken off."""

    def timed(max_tokens: int):
        started_at = time.monotonic()
        [result] = llm.generate(PROMPT, SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=seed, top_k=20))
        return time.monotonic() - started_at, result

    prefill_seconds, _ = timed(1)
    seconds, result = timed(num_tokens)
    return Run(
        tokens_per_second=(num_tokens - 1) / (seconds - prefill_seconds),
        token_ids=result.choices[0].token_ids,
        num_drafts=result.timeline.draft_tokens,
        num_accepted=result.timeline.accepted_tokens,
    )


def report(engine: str, plain: list[Run], drafted: list[Run]) -> None:
    plain_rate = statistics.median(run.tokens_per_second for run in plain)
    drafted_rate = statistics.median(run.tokens_per_second for run in drafted)
    num_steps = sum(run.num_steps for run in drafted)
    tokens_per_step = sum(len(run.token_ids) - 1 for run in drafted) / num_steps
    speed_up = drafted_rate / plain_rate
    cells = (
        engine,
        f"{plain_rate:.1f}",
        f"{drafted_rate:.1f}",
        f"{speed_up:.2f}x",
        f"{sum(run.num_drafts for run in drafted) / num_steps:.2f}",
        f"{tokens_per_step:.2f}",
        f"{tokens_per_step / speed_up:.2f}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def race_tokenmill(options: argparse.Namespace) -> int:
    """Returns the draft length that it chose most nearly."""
    script = Script(options.acceptance)
    # A random model's tokens lie all over the vocabulary, and those of English or code lie within the trimmed head.
    next_token._MAX_MISSING_SHARE = -1 if options.whole_head else 1
    settings = {"threads": options.threads, "max_model_len": CONTEXT, "max_num_seqs": 1, "enable_prefix_caching": False}
    plain_llm = LLM(options.gguf, speculate="off", **settings)
    drafting_llm = LLM(options.gguf, speculate=options.head, **settings)
    plain = []
    drafted = []
    # The first round warms up, and lets the engine learn its costs.
    for seed in range(options.rounds + 1):
        plain.append(decode(plain_llm, options.tokens, seed))
        script.follow(plain[-1].token_ids, seed)
        drafted.append(decode(drafting_llm, options.tokens, seed))
        if drafted[-1].token_ids != plain[-1].token_ids:
            raise SystemExit("Error: the drafts changed the output.")
    plain_llm.close()
    drafting_llm.close()
    report("Tokenmill", plain[1:], drafted[1:])
    return max(1, round(sum(run.num_drafts for run in drafted[1:]) / sum(run.num_steps for run in drafted[1:])))


def llama_runs(options: argparse.Namespace, flags: list[object]) -> list[Run]:
    command = [options.llama_server, "-m", options.gguf, "-t", options.threads, "-c", CONTEXT, "-np", 1, *flags]
    runs = []
    with tempfile.TemporaryDirectory() as scratch, serving(list(map(str, command)), Path(scratch) / "log") as (url, _):
        for seed in range(options.rounds + 1):
            body = {"prompt": PROMPT, "n_predict": options.tokens, "seed": seed, "top_k": 20}
            body |= {"ignore_eos": True, "cache_prompt": False, "return_tokens": True}
            request = urllib.request.Request(f"{url}/completion", json.dumps(body).encode())
            with urllib.request.urlopen(request) as response:
                reply = json.load(response)
            timings = reply["timings"]
            run = Run(
                tokens_per_second=1000 * (len(reply["tokens"]) - 1) / timings["predicted_ms"],
                token_ids=reply["tokens"],
                num_drafts=timings.get("draft_n", 0),
                num_accepted=timings.get("draft_n_accepted", 0),
            )
            runs.append(run)
    return runs[1:]


def race_llama(options: argparse.Namespace, draft_length: int) -> None:
    rates = ",".join(str(options.acceptance**depth) for depth in range(1, draft_length + 1))
    flags = ["--spec-type", "draft-mtp", "-md", options.head, "--spec-draft-n-max", draft_length]
    report("llama.cpp", llama_runs(options, []), llama_runs(options, [*flags, "--spec-synth-rates", rates]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, required=True, help="a model from cut_gguf.py")
    parser.add_argument("--head", type=Path, required=True, help="its head, from cut_gguf.py --mtp-head")
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--acceptance", type=float, default=0.75, help="of each draft, if those before it are right")
    parser.add_argument("--whole-head", action="store_true", help="as for text that the trimmed head does not cover")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    print(f"Random weights, with acceptance scripted at {options.acceptance:.0%}. A step's cost is in plain steps.\n")
    print("| Engine | Tokens/s, plain | With drafts | Speed-up | Drafts a step | Tokens a step | Cost of a step |")
    print("|---|---|---|---|---|---|---|")
    draft_length = race_tokenmill(options)
    if options.llama_server:
        race_llama(options, draft_length)


if __name__ == "__main__":
    main()
