"""Errors that are the user's to mend, and other libraries' errors cut to a line."""

import re


class UserError(Exception):
    """A fault in the input or the environment. Commands print it as one line, without a traceback."""

    exit_code = 1


def gist(error: BaseException | str, limit: int = 160) -> str:
    """An error's first line, and the next if that ends in a colon. A compiler's errors run to pages."""
    start = re.split(r"(?<!:)\n", str(error).strip()[: 10 * limit])[0]
    return " ".join(start.split())[:limit] or type(error).__name__
