"""Settles how a reply is to be parsed, and which grammar and thinking budget the engine must enforce."""

import json

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.served_model import ServedModel
from tokenmill.params import Conversation, Prompt, SamplingParams, ToolUse
from tokenmill.text.decoding import decode
from tokenmill.text.grammar.endings import thought_endings
from tokenmill.text.grammar.rules import GrammarSpec, Rules, Thought, WantedCall, WantedOutput
from tokenmill.text.reply import ReplyShape
from tokenmill.text.tools.formats import HARMONY, LFM2

# Thinking tokens for each reasoning effort, where the template does not read the effort itself.
_THINKING_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
# Enough of a prompt's end to hold a tag and the blanks after it, at a byte a token.
_TAIL_TOKENS = 32


class Guidance:
    def __init__(self, model: ServedModel, prompt: Prompt, params: SamplingParams, token_ids: list[int]) -> None:
        self._model = model
        self._dialect = model.template.dialect
        self._params = params
        self._chat = prompt if isinstance(prompt, Conversation) else None
        self._tail_token_ids = token_ids[-_TAIL_TOKENS:]
        self._prompt_closes_thought = False
        self._unenforced_keywords: list[str] = []
        self.tool_use = self._chat.tool_use if self._chat else ToolUse()
        self.continues_prompt = not self._chat or self._chat.continue_final_message
        self.shape = self._reply_shape()

    def _reply_shape(self) -> ReplyShape:
        chat = self._chat
        is_harmony = self._dialect.format is HARMONY
        tags = self._dialect.thought if chat else None
        in_thought = False
        if chat and tags and chat.continue_final_message:
            begun = str(chat.messages[-1].get("content") or "").lstrip()
            in_thought = begun.startswith(tags.opener) and tags.closer not in begun
            # No thought follows once the answer has begun. Harmony's template begins it even with no text.
            if not in_thought and (begun or is_harmony):
                tags = None
        if tags and not in_thought:
            tail = decode(self._model.tokenizer, self._tail_token_ids).rstrip()
            in_thought = tail.endswith(tags.opener)
            # In Harmony, what ends a thought also ends any other turn.
            self._prompt_closes_thought = tail.endswith(tags.closer) and not is_harmony

        # Harmony's messages must be parsed even if the prompt has opened the answer and there is no tool.
        parses_format = self.tool_use.allowed or (chat and is_harmony)
        constrained = bool(self._params.structured_outputs) or self.tool_use.required
        reply_format = self._dialect.format if parses_format else None
        is_begun = bool(chat and chat.continue_final_message and chat.messages[-1].get("content"))
        return ReplyShape(
            thought=tags,
            in_thought=in_thought,
            format=reply_format,
            tools=self.tool_use.allowed,
            constrained=constrained,
            follows_text=is_begun and not in_thought,
        )

    @property
    def ignored_fields(self) -> list[str]:
        """Reasoning controls that have nothing to control, and keywords that `rules` has left out of the grammar."""
        ignored = []
        can_think = self._dialect.thought or self._dialect.efforts
        if self._chat and self._chat.reasoning_effort not in (None, "none") and not can_think:
            ignored.append("reasoning_effort")
        if self._params.thinking_token_budget and not self.shape.thought:
            ignored.append("thinking_token_budget")
        return ignored + self._unenforced_keywords

    def rules(self, scope: bytes, may_wait: bool) -> Rules | None:
        grammar = None
        if self.shape.constrained or any(tool.strict for tool in self.tool_use.allowed.values()):
            grammar = self._grammar(scope, may_wait)
            self._unenforced_keywords = grammar.unenforced
        tags = self.shape.thought
        budget = self._thinking_budget()
        if not grammar and (not tags or budget is None):
            return None
        if self._model.engine_config.lexicon is None:
            raise InvalidRequestError("A reply cannot be constrained, since this model has no end token.")
        if not tags:
            return Rules(grammar, None)

        tokenizer = self._model.tokenizer
        marker_tokens = tokenizer.encode_marker(tags.markers[0])
        thought = Thought(
            opener=tags.opener.encode(),
            closer=tags.closer.encode(),
            opener_tokens=[] if self._prompt_closes_thought else tokenizer.encode_marker(tags.opener),
            opened=self.shape.in_thought,
            budget=budget,
            endings=[] if budget is None else thought_endings(tokenizer, self.shape, self._dialect.thought_layout),
            prompt_end=decode(tokenizer, self._tail_token_ids).encode(),
            opener_marker=marker_tokens[0] if len(marker_tokens) == 1 else None,
        )
        return Rules(grammar, thought)

    def _thinking_budget(self) -> int | None:
        if self._prompt_closes_thought:
            return None
        if self._params.thinking_token_budget is not None or not self._chat:
            return self._params.thinking_token_budget
        effort = self._chat.reasoning_effort
        enable_thinking = self._model.template.kwargs_for(self._chat).get("enable_thinking")
        if enable_thinking is False or (effort == "none" and not enable_thinking):
            return 0
        if effort is None:
            return self._model.settings.default_thinking_token_budget
        if effort == "none" or self._dialect.efforts:
            return None
        return _THINKING_BUDGETS.get(effort)

    def _grammar(self, scope: bytes, may_wait: bool) -> GrammarSpec:
        for name in ("ignore_eos", "min_tokens"):
            if self.shape.constrained and getattr(self._params, name):
                reason = "cannot be honoured in a constrained reply, which ends with its grammar"
                raise InvalidRequestError(reason, name)
        answers = [(kind, json.dumps(value)) for kind, value in (self._params.structured_outputs or {}).items()]
        call_format = self._dialect.format
        calls = [
            WantedCall(name=tool.name, schema=json.dumps(tool.schema), field=tool.schema_field, strict=tool.strict)
            for tool in self.tool_use.allowed.values()
            if tool.strict or self.shape.constrained or call_format is LFM2
        ]
        wanted = WantedOutput(
            answer=answers[0] if answers else None,
            calls=calls,
            body=call_format.body,
            layout=(call_format.first, call_format.between, call_format.last),
            required=self.tool_use.required,
            parallel=self.tool_use.parallel,
            first_space=self._model.tokenizer.pieces.strips_first_space and not self.continues_prompt,
            begun=self.continues_prompt,
        )
        return self._model.grammar_checker.build(wanted, scope, may_wait)
