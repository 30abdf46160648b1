import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.checkpoint import open_checkpoint
from tokenmill.text.decoding import StopStrings, decode
from tokenmill.text.tokenizer import Tokenizer


@pytest.mark.parametrize("model", ["tiny", "tiny_sentencepiece"])
def test_encoding_and_decoding_match_the_tokenizers_library(model, request):
    folder = request.getfixturevalue(model)
    ours, theirs = Tokenizer(open_checkpoint(folder)), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    @given(st.lists(st.text(max_size=6) | st.sampled_from([" ", "  ", "\n", "if x", "</s>", "<|turn|>"])).map("".join))
    def check(text):
        tokens = theirs.encode(text, add_special_tokens=False).ids
        assert ours.encode(ours.arm(text)) == tokens
        assert decode(ours, tokens) == theirs.decode(tokens, skip_special_tokens=False)

    check()


@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
)
def test_stop_strings_do_not_depend_on_token_boundaries(pieces, stops, include):
    text = "".join(pieces)
    matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(matches)[0 if include else 1]] if matches else text

    finder, sent, stop = StopStrings(stops, include), "", None
    for piece in pieces:
        safe, stop = finder.add(piece)
        sent += safe
        if stop:
            break
    assert (sent + finder.flush(), bool(stop)) == (expected, bool(matches))


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    finder = StopStrings(["END"], include=False)
    assert [finder.add(piece)[0] for piece in ("a E", "N", "x", "y")] == ["a ", "", "ENx", "y"]
