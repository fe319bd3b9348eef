"""The GPUs that the stand-ins can pretend to be."""

from __future__ import annotations

from typing import Final, NamedTuple


class Card(NamedTuple):
    name: str
    major: int
    minor: int
    memory_gib: int
    processors: int


CARDS: Final = {
    card.name: card
    for card in (
        Card("V100", 7, 0, 32, 80),
        Card("T4", 7, 5, 16, 40),
        Card("A100", 8, 0, 80, 108),
        Card("L40S", 8, 9, 48, 142),
        Card("H100", 9, 0, 80, 132),
        Card("H200", 9, 0, 141, 132),
        Card("B200", 10, 0, 180, 148),
    )
}
DEFAULT_CARD: Final = "A100"
"""It has bfloat16, but on it libraries ask for neither FP8 nor FlashAttention 3."""
