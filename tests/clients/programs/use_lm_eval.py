import json
import os
import sys
from pathlib import Path

import lm_eval

_, url = sys.argv[1:]
QUESTIONS = [{"question": f"{n} + 1 =", "choices": [str(n), str(n + 1)], "answer": 1} for n in range(4)]
Path("sums.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))

data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}}, "test_split": "test"}
data["doc_to_text"] = "question"
choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
writing = {"output_type": "generate_until", "doc_to_target": "{{choices[answer]}}"}
writing["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 4}
results = lm_eval.simple_evaluate(
    model="local-completions",
    model_args={"model": "tiny", "base_url": f"{url}/v1/completions", "auth_token": os.environ["OPENAI_API_KEY"]},
    tasks=[{"task": "choosing", **data, **choosing}, {"task": "writing", **data, **writing}],
)
assert len(results["samples"]["writing"]) == len(QUESTIONS)
print(json.dumps([[logprob for logprob, _ in sample["filtered_resps"]] for sample in results["samples"]["choosing"]]))
