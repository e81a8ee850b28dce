"""Guesses what a word that is not known was meant to be."""

from collections.abc import Iterable


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The question, or nothing if none of `known` is close. Letter case and a flag's dashes do not count."""
    from difflib import get_close_matches

    spelled = {each.lower().lstrip("-"): each for each in known}
    close = get_close_matches(word[:100].lower().lstrip("-"), spelled, n=1)
    return f"did you mean {spelled[close[0]]}?" if close else ""
