"""A grader for suite.yaml."""


def is_a_short_greeting(text: str) -> bool:
    return len(text.split()) <= 5 and text.strip().lower().startswith(("hello", "hi", "hey", "good"))
