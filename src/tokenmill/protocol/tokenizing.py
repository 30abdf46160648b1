"""Reads the prompt of a request to /tokenize."""

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Prompt, RawPrompt
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields.chat import TOKENIZE
from tokenmill.protocol.openai_requests import read_conversation
from tokenmill.protocol.reasoning import read_reasoning
from tokenmill.protocol.sampling import SamplingFields


def read_prompt(body: Body) -> Prompt:
    body.screen(TOKENIZE)
    if ("prompt" in body) == ("messages" in body):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    if "messages" in body:
        # A thinking budget changes no prompt.
        return read_conversation(body, read_reasoning(body, SamplingFields(Body({}), {})))
    body.refuse({"tools": (), "functions": (), "tool_choice": ("none", "auto"), "reasoning_effort": ()})
    return RawPrompt(
        content=body.required("prompt", str),
        add_special_tokens=body.flag("add_special_tokens", True),
        suffix=body.optional("suffix", str) or "",
    )
