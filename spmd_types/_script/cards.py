"""The GPUs that the stand-ins can pretend to be."""

from __future__ import annotations

from typing import Final, NamedTuple


class Card(NamedTuple):
    name: str
    major: int
    minor: int
    memory_gib: float
    """About what PyTorch reports, which is less than the card is sold with."""
    processors: int


CARDS: Final = {
    card.name: card
    for card in (
        Card("V100", 7, 0, 31.7, 80),
        Card("T4", 7, 5, 14.6, 40),
        Card("A100", 8, 0, 79.2, 108),
        Card("L40S", 8, 9, 44.4, 142),
        Card("H100", 9, 0, 79.2, 132),
        Card("H200", 9, 0, 139.8, 132),
        Card("B200", 10, 0, 178.4, 148),
    )
}
DEFAULT_CARD: Final = "A100"
"""It has bfloat16, but on it libraries ask for neither FP8 nor FlashAttention 3."""
