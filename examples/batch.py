"""Answers a batch of questions with no server, then streams one more. Usage: batch.py [MODEL]"""

import sys

from tokenmill import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "Name three primary colours.", "Why is the sky blue?"]

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct")
params = SamplingParams(temperature=0, max_tokens=60)

completions = llm.chat([[{"role": "user", "content": question}] for question in QUESTIONS], params)
for question, completion in zip(QUESTIONS, completions, strict=True):
    print(f"{question}\n{completion.text}\n")

for delta in llm.stream([{"role": "user", "content": "Tell me a short story."}], params):
    print(delta.text, end="", flush=True)
print()
