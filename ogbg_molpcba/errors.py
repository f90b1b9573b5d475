"""The error that the command line shows as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Something that the user can put right; the message says what."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the closest choice, or nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f' Did you mean {close[0]!r}?' if close else ''
