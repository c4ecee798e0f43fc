"""Colours that differ in lightness, or as blue from orange, so that colour-blind readers part them.

No colour is the only cue: a cell also says what it holds.
"""

from colorsys import hls_to_rgb

import numpy as np

PAPER, INK, MUTED, FAINT, EMPTY = "#fcfcfa", "#1a1a1a", "#555555", "#c8c8c4", "#ececea"
WHITE, BLUE, ORANGE, SCALE = "#ffffff", "#0072b2", "#b84a00", "#f6e9a8"
GROUPS = ("#9fd0f0", "#f7c873", "#ececea", "#b9a3d6")
LANES = tuple(
    "#" + bytes(round(255 * part) for part in hls_to_rgb(hue / 360, lightness, 0.65)).hex()
    for hue in (205, 30, 130, 275, 175, 0, 85, 320)
    for lightness in (0.89, 0.81, 0.73, 0.65)
)
"""A hue for every four lanes, which hold one line of a tensor core's operand."""

_RAMP = ((255, 253, 222), (190, 228, 190), (96, 184, 200), (38, 112, 176), (18, 44, 104))
_SIGNED = ((240, 160, 70), (253, 253, 251), (110, 175, 230))
_LEVELS = 48


def ramp(share: float) -> str:
    """From pale at 0 to dark at 1."""
    return _between(_RAMP, share)


def signed(share: float) -> str:
    """Orange at -1, white at 0 and blue at 1, all pale enough for dark text."""
    return _between(_SIGNED, (share + 1) / 2)


def _between(stops: tuple[tuple[int, int, int], ...], share: float) -> str:
    at = round(min(max(share, 0), 1) * _LEVELS) / _LEVELS * (len(stops) - 1)
    parts = (np.interp(at, range(len(stops)), channel) for channel in zip(*stops, strict=True))
    return "#" + bytes(map(round, parts)).hex()
