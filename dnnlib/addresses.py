"""Web addresses."""

import re
from pathlib import Path


def is_url(source: str | Path) -> bool:
    return str(source).lower().startswith(("http://", "https://"))


def without_secrets(source: str) -> str:
    """An address without its user, password, query and fragment. Anything else is left as it is."""
    if not is_url(source):
        return source
    scheme, _, rest = source.partition("://")
    # Not urlsplit, which takes a password with a raw / or # for part of the path.
    has_password = re.match(r"[^/?#@\[]*:(?!\d*([/?#]|$))", rest)
    rest = re.sub(r"^[^@]*@([^/?#]*@)?" if has_password else r"^[^/?#]*@", "", rest)
    return f"{scheme}://{re.split('[?#]', rest)[0]}"
