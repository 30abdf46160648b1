"""The engine inside the caller's own process."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, cast

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.input_processor import ProcessedRequest, process_request
from tokenmill.frontend.local_engine import LocalEngine
from tokenmill.frontend.prepare import prepare_model
from tokenmill.frontend.request_state import RequestState
from tokenmill.params import Conversation, Prompt, RawPrompt, SamplingParams, ToolUse
from tokenmill.results import Completion, Delta, fold
from tokenmill.settings import EngineSettings
from tokenmill.telemetry.progress import progress_bar
from tokenmill.text.decoding import decode
from tokenmill.text.prompts import check_token_ids
from tokenmill.text.tools.definitions import read_tool_use

log = logging.getLogger(__name__)

Text = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any] | None
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, loaded once. `settings` are the engine flags of `tokenmill serve`, such as `quantization`.

    Calls from several threads, and streams that are open together, share each step.
    """

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        self._model = prepare_model(EngineSettings.parse({"model": model, **settings}))
        self._engine = LocalEngine(self._model)
        # Reentrant, because the garbage collector may close an abandoned stream in the middle of a step.
        self._lock = threading.RLock()

    def generate(
        self, prompts: Text | Sequence[Text], params: Params = None, *, progress: bool = True
    ) -> list[Completion]:
        """Continues each prompt, given as text or token ids. `params` is one for all, or one for each."""
        batch = [prompts] if isinstance(prompts, str) or _starts_with(prompts, int) else prompts
        return self._complete([_raw(prompt) for prompt in batch], params, progress)

    def chat(
        self,
        conversations: Messages | Sequence[Messages],
        params: Params = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[Completion]:
        """Answers one conversation, or each of several, through the model's chat template."""
        batch = [conversations] if _starts_with(conversations, Mapping) else conversations
        use = read_tool_use(tools, tool_choice)
        return self._complete([_chat(messages, chat_template_kwargs, use) for messages in batch], params, progress)

    def stream(
        self,
        prompt: Text | Messages,
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[Delta]:
        """Yields the reply to one prompt or conversation as it grows. Leaving the loop cancels it."""
        if _starts_with(prompt, Mapping):
            chat = _chat(prompt, chat_template_kwargs, read_tool_use(tools, tool_choice))
            return self._stream(self._process([chat], params))
        chat_options = {"tools": tools, "tool_choice": tool_choice, "chat_template_kwargs": chat_template_kwargs}
        for name, value in chat_options.items():
            if value:
                raise InvalidRequestError("applies only to a conversation", name)
        return self._stream(self._process([_raw(prompt)], params))

    def tokenize(self, text: str) -> list[int]:
        return self._model.encoder.encode(_raw(text))

    def detokenize(self, tokens: Sequence[int]) -> str:
        check_token_ids(tokens, self._model.vocab_size, "tokens")
        return decode(self._model.tokenizer, tokens)

    def close(self) -> None:
        """Ends open requests, finishes saving to `kv_disk_path` and gives it up. It also happens at exit."""
        with self._lock:
            self._engine.close()
            self._model.grammar_checker.close()

    def _process(self, prompts: Sequence[Prompt], params: Params) -> list[ProcessedRequest]:
        """Checks the whole batch before any of it runs."""
        if params is None:
            params = SamplingParams()
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(one, SamplingParams) for one in each):
            raise InvalidRequestError(f"should be one SamplingParams, or a list of {len(prompts)}", "params")
        processed: list[ProcessedRequest] = []
        try:
            for prompt, one in zip(prompts, each, strict=True):
                processed.append(process_request(self._model, prompt, one))
        except InvalidRequestError as error:
            which = f" (in item {len(processed)} of the batch)" if len(prompts) > 1 else ""
            raise InvalidRequestError(error.reason + which, error.param, error.code) from None
        ignored = sorted({name for prompt in processed for name in prompt.ignored_fields})
        if ignored:
            log.warning("Ignoring these, which have no effect or cannot be enforced: %.1000a.", ignored)
        num_truncated = sum(prompt.is_truncated for prompt in processed)
        if num_truncated:
            log.warning("truncate_prompt_tokens cut %d of %d prompts.", num_truncated, len(processed))
        return processed

    def _complete(self, prompts: Sequence[Prompt], params: Params, progress: bool) -> list[Completion]:
        processed = self._process(prompts, params)
        states = [RequestState([prompt], time.monotonic()) for prompt in processed]
        with progress_bar("Generating", len(processed), progress) as show:
            for left in self._run(states):
                show(len(processed) - left)
        return [
            Completion(
                prompt_token_ids=state.prompts[0].engine_request.prompt_token_ids,
                choices=fold(state.deltas),
                usage=state.usage,
                timeline=state.timeline,
                is_truncated=state.prompts[0].is_truncated,
            )
            for state in states
        ]

    def _stream(self, processed: list[ProcessedRequest]) -> Iterator[Delta]:
        state = RequestState(processed, time.monotonic())
        for _ in self._run([state]):
            with self._lock:
                deltas = state.take()
            yield from deltas

    def _run(self, states: list[RequestState]) -> Iterator[int]:
        """Yields how many are left after each step, and cancels those if it is closed early."""
        pending = set(states)
        changed: set[RequestState] = set()
        try:
            with self._lock:
                for state in states:
                    state.on_change = partial(changed.add, state)
                    self._engine.add_request(state)
            while pending:
                with self._lock:
                    self._engine.step()
                    error = next((state.error for state in changed if state.error), None)
                    pending.difference_update([state for state in changed if not state.unfinished_ids])
                    changed.clear()
                yield len(pending)
                if error:
                    raise error
        finally:
            with self._lock:
                self._engine.abort(states)


def _starts_with(items: object, kind: type) -> bool:
    return isinstance(items, Sequence) and len(items) > 0 and isinstance(items[0], kind)


def _raw(prompt: object) -> RawPrompt:
    if not isinstance(prompt, str | list | tuple):
        raise InvalidRequestError(f"should be text or a list of token ids, not {type(prompt).__name__}", "prompt")
    return RawPrompt(prompt)


def _chat(messages: object, template_kwargs: Mapping[str, Any] | None, use: ToolUse) -> Conversation:
    return Conversation(cast(Messages, messages), template_kwargs=template_kwargs or {}, tool_use=use)
