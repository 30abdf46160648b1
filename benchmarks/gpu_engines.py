"""Times one engine for gpu.py, through its own Python API. Usage: gpu_engines.py ENGINE FOLDER RESULT"""

import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

PROMPT, OUTPUTS, PREFILL, PROMPTS = 128, 128, 2048, 4
USERS = (1, 4, 16, 64, 256)
SAMPLING = {"temperature": 0.8, "top_p": 0.95}

Generate = Callable[[list[list[int]], int], list[int]]
"""Gives the number of tokens that each prompt got."""


def tokenmill(folder: str, **settings: str) -> Generate:
    from tokenmill import LLM, SamplingParams

    llm = LLM(folder, device="cuda", **settings)

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        results = llm.generate(prompts, SamplingParams(max_tokens=count, ignore_eos=True, **SAMPLING), progress=False)
        return [len(result.choices[0].token_ids) for result in results]

    return generate


def transformers(folder: str) -> Generate:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        given = torch.tensor(prompts, device="cuda")
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": True, "top_k": 0, "pad_token_id": 0}
        whole = model.generate(given, attention_mask=torch.ones_like(given), **options, **SAMPLING)
        return [len(row) - given.shape[1] for row in whole.tolist()]

    return generate


def vllm(folder: str) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(folder, skip_tokenizer_init=True, max_num_seqs=max(USERS))

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        params = SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False, **SAMPLING)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    return generate


ENGINES = {
    "tokenmill": tokenmill,
    "tokenmill-fp8": partial(tokenmill, quantization="fp8", kv_cache_dtype="fp8"),
    "tokenmill-int4": partial(tokenmill, quantization="int4"),
    "transformers": transformers,
    "vllm": vllm,
}


def main() -> None:
    engine, folder, result = sys.argv[1:]
    generate = ENGINES[engine](folder)

    def seconds(users: int, length: int, outputs: int) -> float:
        times = []
        # The first run warms up, and prompts are fresh each time, so that no cache has seen them.
        for _ in range(4):
            prompts = [random.choices(range(3, 100_000), k=length) for _ in range(users)]
            started = time.perf_counter()
            counts = generate(prompts, outputs)
            times.append(time.perf_counter() - started)
            if counts != [outputs] * users:
                sys.exit(f"Asked for {outputs} tokens each, but got {counts}.")
        return median(times[1:])

    rates = {str(users): users * OUTPUTS / seconds(users, PROMPT, OUTPUTS) for users in USERS}
    rates["decode"] = (OUTPUTS - 1) / (OUTPUTS / rates["1"] - seconds(1, PROMPT, 1))
    rates["prefill"] = PROMPTS * PREFILL / seconds(PROMPTS, PREFILL, 1)
    Path(result).write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
