"""Patterns of modules' names: ModelOpt's wildcards, and compressed-tensors' regular expressions."""

import fnmatch
import re
from collections.abc import Collection
from itertools import product

REGEX = "re:"
"""What a regular expression begins with. It must match the start of a name."""

_WILDCARD = re.compile(r"(\*|\?|\[!?.[^\]]*\])")
_STEP = re.compile(
    r"(\(\?:|[(|)^$]|\\[d./_-]|\[\^?(?:[\w.-]|\\[d.])+\]|[\w./-])([?*+]|\{\d(?:,\d)?\}|)\??"
)
_MOST_DIGITS = 4
_MOST_WILDCARDS = 256


def is_a_name(pattern: str) -> bool:
    return not (pattern.startswith(REGEX) or _WILDCARD.search(pattern))


def matches_any(pattern: str, names: Collection[str]) -> bool:
    if pattern.startswith(REGEX):
        return any(map(re.compile(pattern.removeprefix(REGEX)).match, names))
    return pattern in names if is_a_name(pattern) else bool(fnmatch.filter(names, pattern))


def is_well_formed(pattern: str) -> bool:
    try:
        re.compile(as_regex(pattern).removeprefix(REGEX) if not is_a_name(pattern) else "")
    except (re.error, RecursionError, OverflowError):
        return False
    return True


def as_regex(pattern: str) -> str:
    """A plain name and a regular expression stay as they are."""
    if is_a_name(pattern) or pattern.startswith(REGEX):
        return pattern
    parts = _WILDCARD.split(pattern)
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = map(_wildcard_as_regex, parts[1::2])
    return REGEX + "".join(parts) + "$" * (pattern[-1] != "*")


def _wildcard_as_regex(wildcard: str) -> str:
    if len(wildcard) == 1:
        return ".*" if wildcard == "*" else "."
    members = re.sub(r"[\\^\[\]&~|]", r"\\\g<0>", wildcard[1:-1])
    return f"[{re.sub('^!', '^', members)}]"


def as_wildcards(pattern: str) -> list[str]:
    """Wildcards that together match what a well-formed pattern does. Empty if there are none.

    Choices and counts are spelt out. A run of digits is a number of up to four.
    """
    if not pattern.startswith(REGEX):
        return [pattern]
    body = pattern.removeprefix(REGEX)
    if _STEP.sub("", body):
        return []
    dot = "?" if "\\." in body else "."  # whoever escapes no dot means each as a dot
    groups: list[list[list[str]]] = [[[""]]]  # for each open group, each branch's spellings
    for atom, count in _STEP.findall(body):
        if atom[0] == "(" and count:  # a flag, or a look around
            return []
        if atom[0] == "(":
            groups.append([[""]])
        elif atom == "|":
            groups[-1].append([""])
        else:
            if atom == "." and count:
                ends = {"*": ["*"], "+": ["?*"]}.get(count) or _repeated(["?"], count)
            elif atom == ")":
                ends = _repeated([each for branch in groups.pop() for each in branch], count)
            else:
                ends = _repeated([dot if atom == "." else _character(atom)], count)
            if not 0 < len(groups[-1][-1]) * len(ends) <= _MOST_WILDCARDS:
                return []
            groups[-1][-1] = [start + end for start in groups[-1][-1] for end in ends]
    spelt = [each.lstrip("^") for branch in groups[0] for each in branch]
    spelt = [each.rstrip("$") if each.endswith("$") else f"{each}*" for each in spelt]
    if any("^" in each or "$" in each for each in spelt):
        return []
    return sorted({re.sub(r"\*+", "*", each) for each in spelt})


def _character(atom: str) -> str:
    atom = "[0-9]" if atom == r"\d" else atom
    return atom.replace(r"\d", "0-9").replace("\\", "").replace("[^", "[!")


def _repeated(choices: list[str], count: str) -> list[str]:
    """Empty if there is no end to them, or there are too many."""
    if count in ("*", "+"):
        if not all(re.fullmatch(r"\[[\d-]+\]", each) for each in choices):
            return []
        least, most = int(count == "+"), _MOST_DIGITS
    else:
        least, most = {"": (1, 1), "?": (0, 1)}.get(count) or (int(count[1]), int(count[-2]))
    if len(choices) ** most > _MOST_WILDCARDS:
        return []
    return ["".join(run) for n in range(least, most + 1) for run in product(choices, repeat=n)]
