"""Tells a model that has tools what its answer must look like.

Such a reply is held to either a call or the answer's format. A model that has not been told the format tries to answer
in prose, finds only the call likely, and repeats it for ever.
"""

from dataclasses import replace

from tokenmill.params import Conversation, Prompt, SamplingParams
from tokenmill.text.tools.calls import spell_json

_INSTRUCTION = "When you need no more tools, give your final answer as {}"


def _describe(kind: str, value: object) -> str:
    match kind:
        case "json":
            schema = value if isinstance(value, str) else spell_json(value)
            return f"JSON and nothing else. It must be valid for this JSON Schema:\n{schema}"
        case "json_object":
            return "a JSON object and nothing else."
        case "choice":
            return f"exactly one of these texts, with no quotes:\n{spell_json(value)}"
        case "regex":
            return f"text that matches this regular expression:\n{value}"
    return f"text that follows this grammar:\n{value}"


def with_answer_format(prompt: Prompt, params: SamplingParams) -> Prompt:
    """Whatever `tool_choice` is, so that the prompt's start stays the same through an agent's turns."""
    if not isinstance(prompt, Conversation) or not prompt.tool_use.tools or not params.structured_outputs:
        return prompt
    [(kind, value)] = params.structured_outputs.items()
    return replace(prompt, answer_format=_INSTRUCTION.format(_describe(kind, value)))
