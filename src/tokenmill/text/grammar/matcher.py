"""Says, position by position, which tokens one reply may sample."""

import time
from collections.abc import Iterator, Mapping, Sequence

import llguidance

from tokenmill.text.grammar.rules import AFTER_THOUGHT, AT_START, Rules
from tokenmill.text.grammar.vocabulary import BLANK_BYTES, GrammarVocabulary

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# Masks are computed in the step loop, so all requests wait for them. An ordinary one takes well under a millisecond.
_MAX_BURST_SECONDS = 0.5
_SECONDS_PER_MASK = 0.02
# More than any ending looks back.
_TAIL_BYTES = 64
# A mask that allows more tokens than this is taken to force nothing.
_MAX_FORCED_CHOICES = 128


class _TriggerScanner:
    """Looks out for any of some texts, a byte at a time."""

    def __init__(self, labels: Mapping[bytes, bytes], ignored: bytes = b"") -> None:
        self._labels = labels
        self._ignored = ignored
        self._rests: dict[bytes, set[bytes]] = {}
        for text in labels:
            for cut in range(len(text)):
                self._rests.setdefault(text[:cut], set()).add(text[cut:])

    def follow(self, seen: bytes, text: bytes) -> tuple[bytes, bytes | None, bytes]:
        """What is half seen after `text`, or else the label of what it completed and the rest of it."""
        for index in range(len(text)):
            if text[index] not in self._ignored:
                seen += text[index : index + 1]
                while seen and seen not in self._rests and seen not in self._labels:
                    seen = seen[1:]
                if seen in self._labels:
                    return b"", self._labels[seen], text[index + 1 :]
        return seen, None, b""

    def overruns(self, seen: bytes, vocabulary: GrammarVocabulary) -> Iterator[tuple[int, bytes, bytes]]:
        """The tokens that would complete a text and go on, each with the label and what it goes on with."""
        for rest in self._rests.get(seen, ()):
            for token in vocabulary.starting_with(rest):
                _, label, overhang = self.follow(seen, vocabulary.text(token))
                if label and overhang:
                    yield token, label, overhang


class CompiledGrammar:
    """What all of a request's choices share. Making it, and making matchers, is slow and releases the GIL."""

    def __init__(self, rules: Rules, vocabulary: GrammarVocabulary) -> None:
        self.vocabulary = vocabulary
        self.thought = rules.thought
        self.whole = rules.grammar is not None and not rules.grammar.triggers
        self.calls = _TriggerScanner(rules.grammar.triggers if rules.grammar else {}, BLANK_BYTES)
        self.closer = _TriggerScanner({rules.thought.closer: AFTER_THOUGHT} if rules.thought else {})
        self.matcher: llguidance.LLMatcher | None = None
        self.can_undo = True
        self._banned: dict[tuple[bytes, bytes | None], frozenset[int]] = {}
        if rules.grammar:
            self.matcher = llguidance.LLMatcher(vocabulary.tokenizer, rules.grammar.source, log_level=0, limits=_LIMITS)
            # Grammars with stops or token limits of their own cannot be wound back.
            trial = self.matcher.deep_copy()
            self.can_undo = trial.consume_tokens(vocabulary.spell(AT_START)) and trial.rollback(1)

    def banned(self, seen: bytes, closer_seen: bytes | None) -> frozenset[int]:
        """In free text, the tokens that would enter the grammar and break it at once, or end before it."""
        banned = self._banned.get((seen, closer_seen))
        if banned is None:
            overruns = self.calls.overruns(seen, self.vocabulary)
            ends = frozenset[int]()
            if self.whole and closer_seen is not None:
                overruns = self.closer.overruns(closer_seen, self.vocabulary)
                ends = self.vocabulary.end_tokens
            banned = ends.union(token for token, label, overhang in overruns if not self._takes(label + overhang))
            self._banned[seen, closer_seen] = banned
        return banned

    def _takes(self, text: bytes) -> bool:
        return self.matcher is not None and self.matcher.validate_tokens(self.vocabulary.spell(text)) == len(text)


class GrammarMatcher:
    """A thought and free text need no matcher, and so cost little. A step calls `begin`, then `extend` for each draft,
    then `accept`.
    """

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.masks: list[bytes | None] = []
        self.fault = grammar.matcher.get_error() if grammar.matcher else ""
        self._grammar = grammar
        self._vocabulary = grammar.vocabulary
        self._num_tokens = 0
        self._trigger_seen = b""
        thought = grammar.thought
        self._closer_seen = b"" if thought and thought.opened else None
        """What has been seen of the thought's end. None outside a thought."""
        self._tail = thought.prompt_end if thought else b""
        self._forced_endings: list[list[int]] = []
        """The rest of each way to end a thought whose budget is spent."""
        self._drafted_endings: list[list[int]] = []
        """What is left of those after the step's drafts."""
        self._reopeners = frozenset[int]()
        """Tokens that would open a new thought just after that."""
        self._head = b"" if thought and not thought.opened else None
        """The reply so far, while it may yet open a thought."""
        if thought and not thought.opened and thought.budget != 0:
            self._opener_tokens_left = list(thought.opener_tokens)
        else:
            self._opener_tokens_left = []
        self._idle_matcher: llguidance.LLMatcher | None
        if grammar.matcher and (thought or not grammar.whole):
            self._idle_matcher = grammar.matcher.deep_copy()
        else:
            self._idle_matcher = None
        self._matcher: llguidance.LLMatcher | None = None
        self._consumed: list[int] = []
        """What the matcher has taken, drafts included."""
        self._seconds_left = _MAX_BURST_SECONDS
        if grammar.matcher and grammar.whole and self._closer_seen is None:
            self._replay(self._vocabulary.spell(AT_START))
            self._mask()
        self._end_thought_if_spent()

    def begin(self) -> None:
        self.masks = [self._mask()]
        self._drafted_endings = self._forced_endings

    def forced_token(self, mask: bytes) -> tuple[int, int] | None:
        """The longest token of the text that `mask` forces, if it forces any, and how much doubt there is of it.

        The doubt is 0 if no other token is allowed, 1 if shorter ones are, and 2 if longer ones run on into free text.
        """
        tokens = self._vocabulary.allowed(mask, _MAX_FORCED_CHOICES)
        if len(tokens) == 1:
            return tokens[0], 0
        # A text sorts before those that it begins, so forced text is a run of prefixes of the last.
        texts = sorted((self._vocabulary.text(token), token) for token in tokens)
        num_forced = 0
        while num_forced < len(texts) and texts[-1][0].startswith(texts[num_forced][0]):
            num_forced += 1
        # A special token has no text, and is a choice of its own.
        if not num_forced or not texts[0][0]:
            return None
        return texts[num_forced - 1][1], 1 if num_forced == len(texts) else 2

    def extend(self, draft: int) -> bool:
        """Adds the mask for the position after a draft, unless the draft cannot be sampled."""
        mask = self.masks[-1]
        if mask is not None and not (draft < 8 * len(mask) and mask[draft >> 3] >> (draft & 7) & 1):
            return False
        if self._forced_endings:
            return self._extend_ending(draft)
        if self._matcher:
            if self._opener_tokens_left or draft in self._vocabulary.end_tokens or not self._grammar.can_undo:
                return False
            self._matcher.consume_token(draft)
            mask = self._mask()
            # The model may not take this path, and a matcher that has failed cannot be wound back.
            if self.fault:
                self.fault = ""
                self._replay(self._consumed)
                return False
            self._consumed.append(draft)
        self.masks.append(mask)
        return True

    def accept(self, tokens: Sequence[int]) -> int:
        """Returns how many of the sampled tokens stand: none does whose mask has turned out to be the wrong one."""
        masks = self.masks
        self.masks = []
        if self._matcher and len(masks) > 1:
            self._matcher.rollback(len(masks) - 1)
            del self._consumed[1 - len(masks) :]
        for count, token in enumerate(tokens, 1):
            matcher = self._matcher
            self._advance(token)
            if count < len(tokens) and not (matcher and matcher is self._matcher) and self._mask() != masks[count]:
                return count
        return len(tokens)

    def follow(self, tokens: Sequence[int]) -> None:
        """Takes tokens that were sampled elsewhere."""
        for token in tokens:
            if not self.fault:
                self._advance(token)

    def _extend_ending(self, draft: int) -> bool:
        """Not with its last token, since the mask after that depends on state that a draft does not move."""
        rests = _after(self._drafted_endings, draft)
        if self._matcher or not rests:
            return False
        self._drafted_endings = rests
        self.masks.append(self._vocabulary.only(rest[0] for rest in rests))
        return True

    def _end_thought_if_spent(self) -> None:
        thought = self._grammar.thought
        if thought is None or thought.budget is None or self._num_tokens < thought.budget:
            return
        # A strict call that was begun in the thought is finished first.
        if self._closer_seen is None or self._matcher or self._forced_endings:
            return
        self._forced_endings = next(ending.choices for ending in thought.endings if self._tail.endswith(ending.after))
        if thought.opener_marker is not None:
            self._reopeners = frozenset([thought.opener_marker])

    def _mask(self) -> bytes | None:
        vocabulary = self._vocabulary
        if self._forced_endings and not self.fault:
            return vocabulary.only(choice[0] for choice in self._forced_endings)
        mask = self._match(self._matcher) if self._matcher else b""
        # A matcher that has failed would allow the end token, and so pass for one that has finished.
        if self.fault:
            return vocabulary.only(())
        if self._opener_tokens_left and self._grammar.whole:
            return vocabulary.only(self._opener_tokens_left[:1], mask)
        if mask:
            return mask
        banned = self._grammar.banned(self._trigger_seen, self._closer_seen)
        if self._reopeners and self._head is not None:
            banned |= self._reopeners
        if not banned:
            return None
        return vocabulary.without(banned)

    def _match(self, matcher: llguidance.LLMatcher) -> bytes:
        started = time.thread_time()
        mask = matcher.compute_bitmask()
        self._seconds_left = min(
            _MAX_BURST_SECONDS, self._seconds_left + _SECONDS_PER_MASK - (time.thread_time() - started)
        )
        if matcher.is_error():
            self.fault = matcher.get_error()
        elif self._seconds_left < 0:
            limit_ms = 1000 * _SECONDS_PER_MASK
            self.fault = f"it takes over {limit_ms:.0f} ms a token, which would hold up other requests"
        return mask

    def _replay(self, tokens: list[int]) -> None:
        assert self._grammar.matcher is not None
        matcher = self._grammar.matcher.deep_copy()
        if self._idle_matcher is self._matcher:
            self._idle_matcher = matcher
        self._matcher = matcher
        self._consumed = tokens
        matcher.consume_tokens(tokens)

    def _advance(self, token: int) -> None:
        grammar = self._grammar
        text = self._vocabulary.text(token)
        self._tail = (self._tail + text)[-_TAIL_BYTES:]
        if self._forced_endings:
            self._forced_endings = _after(self._forced_endings, token)
        self._num_tokens += 1
        opens = self._opener_tokens_left[:1] == [token]
        self._opener_tokens_left = self._opener_tokens_left[1:] if opens else []
        matched = self._matcher is not None
        if matched:
            self._consumed.append(token)
        if self._matcher and not self._matcher.consume_token(token):
            self.fault = "" if opens else self._matcher.get_error()
            self._matcher = None
        elif self._matcher and not grammar.whole and self._matcher.is_accepting():
            self._matcher.reset()
            self._matcher = None

        if self._closer_seen is not None:
            self._closer_seen, label, overhang = grammar.closer.follow(self._closer_seen, text)
            if label:
                self._closer_seen = None
                if grammar.whole:
                    self._enter(label + overhang)
                else:
                    # Another thought may follow, and shares the budget.
                    self._head = overhang
        elif self._head is not None and grammar.thought:
            head = (self._head + text).lstrip(BLANK_BYTES)
            self._head = head if grammar.thought.opener.startswith(head) else None
            if head.startswith(grammar.thought.opener):
                self._head = None
                self._closer_seen = b""
                self._matcher = None
                self._opener_tokens_left = []
        if grammar.matcher and not grammar.whole:
            self._trigger_seen, label, overhang = grammar.calls.follow(self._trigger_seen, text)
            if label and not matched:
                self._enter(label + overhang)
        self._end_thought_if_spent()

    def _enter(self, text: bytes) -> None:
        assert self._idle_matcher is not None
        self._matcher = self._idle_matcher
        self._consumed = self._vocabulary.spell(text)
        self._matcher.consume_tokens(self._consumed)


def _after(endings: list[list[int]], token: int) -> list[list[int]]:
    """The rest of each ending that starts with `token` and goes on."""
    return [ending[1:] for ending in endings if ending[0] == token and len(ending) > 1]
