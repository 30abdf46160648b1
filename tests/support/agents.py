"""Tiny models that wear real chat templates, and the tools that tests give them."""

import importlib.util
import json
from pathlib import Path

import pytest
import tokenizers

from support import checkpoints

_QWEN = ["<|im_start|>", "<|im_end|>"], ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
_MISTRAL = ["INST", "/INST", "TOOL_CALLS", "ARGS", "TOOL_RESULTS", "/TOOL_RESULTS", "THINK", "/THINK"]
_GEMMA4 = ["<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"]
_GEMMA4 += ["<tool_response|>", '<|"|>', "<|think|>", "<|channel>", "<channel|>", "<|image|>"]
# Special tokens, and added tokens that are not called special.
TOKENS = {
    "qwen2": _QWEN,
    "qwen3": (_QWEN[0], [*_QWEN[1], "<think>", "</think>"]),
    "llama": (_LLAMA, []),
    "mistral": ([f"[{word}]" for word in _MISTRAL], []),
    "granite": (["<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"], []),
    "gemma4": (_GEMMA4, []),
    "lfm2": ([*_QWEN[0], "<|tool_call_start|>", "<|tool_call_end|>"], ["<think>", "</think>"]),
    "smollm": (_QWEN[0], []),
}
# Each has its family's habits: Granite's shows no past calls, and Mistral's older one insists on short ids.
OWN_TEMPLATES = {
    "granite": (
        "{% if tools %}<|start_of_role|>tools<|end_of_role|>Call with <|tool_call|> and a list. {{ tools | tojson }}"
        "{{ eos_token }}{% endif %}{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
    ),
    "old_mistral": (
        "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] ["
        "{% for c in m.tool_calls %}{{ raise_exception('bad id') if c.id | length != 9 }}"
        "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]{{ eos_token }}"
        "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% else %}[INST]{{ m.content }}[/INST]"
        "{% endif %}{% endfor %}"
    ),
}
# A template for each way of writing calls.
FORMATS = ["qwen3", "qwen3_coder", "llama3_1", "mistral_medium_3_5", "old_mistral", "granite", "smollm2"]
FORMATS += ["gemma4_v5", "lfm2_v2"]


def real_templates():
    spec = importlib.util.find_spec("trl")
    paths = sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja")) if spec else []
    return {path.stem: path for path in paths if "training" not in path.stem}


def template_source(name):
    if name in OWN_TEMPLATES:
        return OWN_TEMPLATES[name]
    if name not in real_templates():
        pytest.skip("trl, which ships the real templates, is not installed")
    return real_templates()[name].read_text()


def dress(tiny, to, name, *, source=None, tokens=None):
    """A copy of the model with this template and its family's tokens."""
    source = source or template_source(name)
    special, plain = tokens or next((value for key, value in TOKENS.items() if key in name), ([], []))
    folder = checkpoints.copy(tiny, to)
    (folder / "chat_template.jinja").write_text(source)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([word for word in special if not (name == "old_mistral" and word == "[ARGS]")])
    tokenizer.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in plain])
    tokenizer.save(str(folder / "tokenizer.json"))
    checkpoints.edit_json(folder / "config.json", max_position_embeddings=131072)
    return folder


def function(name, strict=False, description="Does it.", **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    definition = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": definition | ({"strict": True} if strict else {})}


def for_anthropic(tool):
    fields = dict(tool["function"])
    return {"input_schema": fields.pop("parameters"), **fields}


def for_responses(tool):
    return {"type": "function", **tool["function"]}


def hermes(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def past_call(name="add", arguments='{"a": 1, "b": 2}', id="call_1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def user(content):
    return {"role": "user", "content": content}


ADD = function("add", a={"type": "integer"}, b={"type": "integer"})
WEATHER = function("weather", description="查询 <天气> & 风", city={"type": "string"})
