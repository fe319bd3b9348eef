"""Keeping users' text from being taken for commands."""

from __future__ import annotations

import re
from typing import Final

# Control characters, line separators, the marks that reorder text, and lone surrogates.
_UNPRINTABLE: Final = re.compile(
    r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
# GitHub's runner obeys these in any output of a step.
_WORKFLOW_COMMAND: Final = re.compile(r"^(\s*:)(?=:)|(##)(?=\[)")


def printable(text: str) -> str:
    """`text` on one line, with what a terminal would obey spelled as in a Python string."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """`text`, safe for a terminal and for the log of a CI job."""
    lines = map(printable, text.split("\n"))
    return "\n".join(_WORKFLOW_COMMAND.sub(r"\1\2 ", line) for line in lines)


def annotation_message(text: str) -> str:
    lines = map(printable, text.replace("%", "%25").split("\n"))
    return "%0A".join(lines)


def annotation_property(text: str) -> str:
    return annotation_message(text).replace(":", "%3A").replace(",", "%2C")
