"""Reads Anthropic's Messages requests. `fields/messages.py` lists their fields."""

from functools import partial

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Conversation
from tokenmill.protocol.anthropic_messages import Transcript
from tokenmill.protocol.anthropic_replies import MessageWriter
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields.messages import MESSAGES
from tokenmill.protocol.reasoning import read_reasoning
from tokenmill.protocol.request import ApiRequest, ImageSupport
from tokenmill.protocol.sampling import SamplingFields, read_effort

_NAMES = {"prompt": "messages", "reasoning_effort": "output_config.effort"}


def read_message(body: Body, counting: bool = False, sight: ImageSupport = ImageSupport.NONE) -> ApiRequest:
    """A request that is only `counting` tokens needs no limit on its reply."""
    body.screen(MESSAGES)
    # The table leaves nothing in it.
    body.optional("resumption", dict)
    transcript = Transcript(body, sight)
    if not counting and "max_tokens" not in body:
        raise InvalidRequestError("is required", "max_tokens")
    fields = SamplingFields(body, _NAMES)
    fields.move(body.section("metadata"), "user_id", "user")
    fields.move(body, "safety_identifier", "user")
    output = body.section("output_config")
    fields.read_format(output.section("format"))
    fields.read_format(body.section("output_format"))
    form = body.section("response_format")
    fields.read_format(form, form.section("json_schema"))
    effort = read_effort(output, "effort")
    reasoning = read_reasoning(body, fields, transcript.effort or effort)

    last = transcript.messages[-1]
    continues = last["role"] == "assistant" and not last["tool_calls"]
    conversation = Conversation(
        transcript.messages,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        template_kwargs=reasoning.template_kwargs,
        tool_use=transcript.tool_use(body.section("tool_choice"), body.flag("parallel_tool_calls", True)),
        reasoning_effort=reasoning.effort,
        merge_turns=True,
    )
    model = body.optional("model", str)
    stream = body.flag("stream")
    params = fields.params(min_max_tokens=0)
    writer = partial(MessageWriter, not reasoning.is_shown, body.flag("include_timeline"))
    return ApiRequest(
        model=model,
        prompts=[conversation],
        params=params,
        stream=stream,
        ignored=body.unread() + reasoning.ignored + transcript.ignored,
        field_names=fields.names,
        writer=writer,
    )
