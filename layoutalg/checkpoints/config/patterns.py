"""Patterns of modules' names: ModelOpt's wildcards, and compressed-tensors' regular expressions."""

import fnmatch
import re
from collections.abc import Collection

REGEX = "re:"
"""The prefix of a regular expression, which must match the start of a name."""

_WILDCARD = re.compile(r"(\*|\?|\[!?.[^\]]*\])")


def is_a_name(pattern: str) -> bool:
    return not (pattern.startswith(REGEX) or _WILDCARD.search(pattern))


def matches_any(pattern: str, names: Collection[str]) -> bool:
    if pattern.startswith(REGEX):
        return any(map(re.compile(pattern.removeprefix(REGEX)).match, names))
    return pattern in names if is_a_name(pattern) else bool(fnmatch.filter(names, pattern))


def to_regex(pattern: str) -> str | None:
    """Translate wildcards. A plain name stays as it is, and a malformed pattern gives None."""
    if is_a_name(pattern):
        return pattern
    if not pattern.startswith(REGEX):
        parts = _WILDCARD.split(pattern)
        parts[::2] = map(re.escape, parts[::2])
        parts[1::2] = [{"*": ".*", "?": "."}.get(w, w.replace("[!", "[^")) for w in parts[1::2]]
        pattern = REGEX + "".join(parts) + ("" if pattern.endswith("*") else "$")
    try:
        re.compile(pattern.removeprefix(REGEX))
    except (re.error, RecursionError, OverflowError):
        return None
    return pattern


def to_wildcards(pattern: str) -> str | None:
    """Translate a regular expression made of names and `.*`. Any other gives None."""
    if not pattern.startswith(REGEX):
        return pattern
    match = re.fullmatch(r"re:\^?((?:\.\*|\\\.|[\w./-])+)(\$?)", pattern)
    if not match:
        return None
    body = "*".join(part.replace("\\.", ".") for part in re.split(r"(?<!\\)\.\*", match[1]))
    return body if match[2] or body.endswith("*") else f"{body}*"
