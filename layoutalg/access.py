"""What a warp's access costs in shared memory."""

from collections import Counter
from collections.abc import Sequence

BANKS = 32
BANK_BYTES = 4


def bank_conflicts(addresses: Sequence[int], width: int) -> int:
    """The extra passes needed when each lane accesses `width` aligned bytes at its byte address.

    The hardware serves 128 bytes' worth of lanes together, and lanes that want one word share it.
    """
    unit = max(width, BANK_BYTES)
    together = BANKS * BANK_BYTES // unit
    extra = 0
    for first in range(0, len(addresses), together):
        units = {address // unit for address in addresses[first : first + together]}
        extra += max(Counter(u % together for u in units).values()) - 1
    return extra
