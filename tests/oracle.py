"""Slow, obvious references. They share no code with the packages."""

import itertools
import math

import numpy as np

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
SCALES = [
    m * 2.0**-9 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)
][:127]


def addresses(layout):
    """Every offset, in row-major order: count through each fragment's digits."""
    if hasattr(layout, "swizzle"):
        offsets = addresses(layout.layout)
        for link in getattr(layout.swizzle, "links", [layout.swizzle]):
            offsets = [through(link, offset) for offset in offsets]
        return offsets
    pairs = [pair for dim in layout.dims for pair in dim]
    steps = [[digit * stride for digit in range(extent)] for extent, stride in pairs]
    return [layout.base + sum(terms) for terms in itertools.product(*steps)]


def through(link, address):
    """A swizzle flips a bit at a time. A layout takes the address apart into digits."""
    assert address >= 0
    if hasattr(link, "dims"):
        offset = link.base
        for extent, stride in reversed([pair for dim in link.dims for pair in dim]):
            address, offset = address // extent, offset + address % extent * stride
        assert address == 0
        return offset
    for bit in range(link.base, link.base + link.bits):
        source, target = (bit + link.shift, bit) if link.shift > 0 else (bit, bit - link.shift)
        address ^= (address >> source & 1) << target
    return address


def table(layout):
    dims = getattr(layout, "layout", layout).dims
    shape = [math.prod(extent for extent, _ in dim) for dim in dims]
    return np.array(addresses(layout), np.int64).reshape(shape)


def tile_offset(i, j, k, tile):
    """Value i of line j in tile order."""
    tk, tl = tile
    return (j // tl) * k * tl + (i // tk) * tk * tl + (j % tl) * tk + i % tk


def nearest(value, grid):
    """The index of the nearest grid point. A tie goes to the even index."""
    return min(range(len(grid)), key=lambda i: (abs(grid[i] - float(value)), i % 2))


def absmax(w):
    """ModelOpt's recipe, a float32 value at a time: codes, scale bytes and tensor scale."""
    f = np.float32
    t = f(np.abs(w).max()) / f(2688)
    codes, scales = [], []
    for block in w.reshape(-1, 16):
        u = f(np.abs(block).max()) / (f(6) * t)
        scales.append(nearest(max(u or 1, 2.0**-9), SCALES))
        for y in block / (f(SCALES[scales[-1]]) * t):
            codes.append(nearest(min(abs(y), 6), MAGNITUDES) + 8 * (y < 0))
    return np.reshape(codes, w.shape), np.reshape(scales, (len(w), -1)), t


def decode(packed, scales):
    """Rows-order buffers as float64, without the tensor scale."""
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
    values = np.array(MAGNITUDES)[codes & 7] * np.where(codes > 7, -1, 1)
    return values * np.array(SCALES)[scales].repeat(16, -1)


def is_layout(offsets):
    """Whether some fragments give this table: try every way to factor each dim."""

    def factorings(n):
        if n <= 1:
            yield []
        for first in range(2, n + 1):
            if n % first == 0:
                yield from ([first, *rest] for rest in factorings(n // first))

    if offsets.size == 0:
        return True
    for choice in itertools.product(*map(factorings, offsets.shape)):
        digits = offsets.reshape([extent for dim in choice for extent in dim])
        if all(len(np.unique(np.diff(digits, axis=d))) == 1 for d in range(digits.ndim)):
            return True
    return False
