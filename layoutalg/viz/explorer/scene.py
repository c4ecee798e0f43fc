"""One tensor as the scripts see it: a small description, and pieces that they ask for by name."""

from collections.abc import Sequence
from itertools import count
from math import prod
from typing import Any

import numpy as np

from layoutalg.checkpoints.files.stored import Entry
from layoutalg.display import printable
from layoutalg.errors import QuantizationError, integers
from layoutalg.layout import unravel
from layoutalg.quant.codecs import LARGEST, SCALES, VALUES
from layoutalg.quant.placement import to_numpy
from layoutalg.quant.quantizer import quantize
from layoutalg.quant.tensor import QuantizedTensor, permute_dims
from layoutalg.viz.colours import FAINT, LANES, PAPER, SCALE, ramp, signed
from layoutalg.viz.explorer.orders import TILES, Key, Orders, parse_key
from layoutalg.viz.losses import relative_error
from layoutalg.viz.packing import check_original, check_tensor
from layoutalg.viz.svg import by

_PATCH_K = 4096
_PATCH_VALUES = 2**16
_OVERVIEW_CELLS = 64, 256
_RAMP_LEVELS = 48
_scenes = count()


class Scene:
    """A stack of matrices `[line, k]`. A point is the stack's coordinates, a line and a k."""

    def __init__(
        self, tensor: Any, name: str, original: Any, entry: Entry | None, path: Any
    ) -> None:
        floats = None if isinstance(tensor, QuantizedTensor) else to_numpy(tensor, "the tensor")
        q = check_tensor(tensor if floats is None else quantize(floats, pad=True))
        if q.scheme.bits != 4 or q.ndim < 2:
            raise QuantizationError(f"the explorer shows a matrix of 4-bit codes, and not {q}")
        original = floats if original is None else check_original(original, q)
        self.name, self.given, self._is_from_floats = name, q, floats is not None
        self.q = permute_dims(q, q._axis_last)
        self.original = None if original is None else original.transpose(q._axis_last)
        self.orders, self.id = Orders(self.q, entry), next(_scenes)
        self.path = path if path and path["shape"] == self.q.shape[-2:] else None
        kind = f"{q.scheme} {by(self.q.shape)}"
        if floats is not None:
            kind += f", quantized here from {floats.dtype}"
        self.title = f"{printable(name)}: {kind}" if name else kind

        (n, k), block = self.q.shape[-2:], q.scheme.block_size
        self.matrices = prod(self.q.shape[:-2])
        self.patch = max(_PATCH_VALUES // k // 16, 1) * 16, -(-_PATCH_K // block) * block
        """The lines and k of a piece of codes."""
        self._cell = -(-n // _OVERVIEW_CELLS[0]), -(-k // (_OVERVIEW_CELLS[1] * block)) * block
        """The lines and k of a cell of the overview."""

    def find_point(self, at: Sequence[int] | None) -> list[int]:
        """The point of a coordinate that is in the order of the given tensor's dims."""
        coordinate = (0,) * self.q.ndim if at is None else integers(at, "a coordinate")
        self.given.locate(*coordinate)  # refuses one outside the tensor
        return [coordinate[d] for d in self.given._axis_last]

    def find_coordinate(self, point: Sequence[int]) -> tuple[int, ...]:
        return tuple(point[self.given._axis_last.index(d)] for d in range(self.q.ndim))

    def choose_order(self, asked: Sequence[int] | str | None) -> Key:
        if asked is not None:
            return parse_key(asked)
        return TILES[0] if self._is_from_floats else self.orders.own

    def encode(self, key: Key) -> dict[str, Any]:
        """The description that the scripts read, with `key` among its orders."""
        q, scheme = self.q, self.q.scheme
        numbers, most = VALUES[scheme.value].tolist(), LARGEST[scheme.value]
        scales = SCALES.get(scheme.block_scale or "")
        return {
            "id": self.id,
            "name": self.name,
            "title": self.title,
            "stack": q.shape[:-2],
            "shape": q.shape[-2:],
            "block": scheme.block_size,
            "patch": self.patch,
            "cell": self._cell,
            "numbers": [f"{number:g}" for number in numbers],
            "hasScales": bool(scheme.block_scale),
            "scaleBytes": None if scales is None else scales.tolist(),
            "divides": bool(q.divides),
            "hasOriginal": self.original is not None,
            "colours": {
                "code": [signed(number / most) for number in numbers],
                "lane": LANES,
                "tile": LANES[1:16:4],
                "ramp": [ramp(i / _RAMP_LEVELS) for i in range(_RAMP_LEVELS + 1)],
                "padding": FAINT,
                "scale": SCALE,
                "absent": PAPER,
            },
            "orders": list(map(self.orders.encode, dict.fromkeys([*self.orders.usual, key]))),
            "path": self.path,
        }

    def read_piece(self, name: str) -> bytes:
        """The bytes of "overview-M", or of the patch "codes-M-I-J" or "original-M-I-J".

        M counts the matrices, and I and J a matrix's patches. Floats are little-endian float32.
        """
        kind, matrix, *place = name.split("-")
        stack = unravel(int(matrix), self.q.shape[:-2])
        if kind == "overview":
            return self._read_overview(stack)
        lines, k = (
            slice(int(i) * size, min((int(i) + 1) * size, extent))
            for i, size, extent in zip(place, self.patch, self.q.shape[-2:], strict=True)
        )
        if kind == "original" and self.original is not None:
            return _encode_floats(self.original[(*stack, lines, k)])
        box = self._box(stack, lines, k)
        codes, scales = self.q._blocks().read(box)
        factors = np.broadcast_to(self.q._factor(box), (*scales.shape[:-1], 1))
        return _encode_floats(factors) + codes.tobytes() + scales.tobytes()

    def _box(self, stack: tuple[int, ...], lines: slice, k: slice) -> tuple[slice, ...]:
        block = self.q.scheme.block_size
        return (
            *(slice(i, i + 1) for i in stack),
            lines,
            slice(k.start // block, -(-k.stop // block)),
        )

    def _read_overview(self, stack: tuple[int, ...]) -> bytes:
        """Each cell's largest scale, tensor scale included, and then each cell's relative error."""
        q, stored, (n, k) = self.q, self.q._blocks(), self.q.shape[-2:]
        starts, largest, errors = np.arange(0, k, self._cell[1]), [], []
        for first in range(0, n, self._cell[0]):
            lines = slice(first, min(first + self._cell[0], n))
            box = self._box(stack, lines, slice(0, k))
            steps = stored.steps(stored.read(box)[1], q._factor(box), q.divides)
            by_block = np.abs(steps).reshape(-1, steps.shape[-1]).max(0)
            largest.append(np.maximum.reduceat(by_block, starts // q.scheme.block_size))
            if self.original is not None:
                exact = self.original[(*stack, lines)].astype(np.float32)
                found = np.empty(exact.shape, np.float32)
                stored.values(box, q._factor(box), q.divides, found)
                with np.errstate(all="ignore"):
                    error, norm = (
                        np.add.reduceat(np.einsum("ij,ij->j", x, x, dtype=np.float64), starts)
                        for x in (found - exact, exact)
                    )
                    errors.append(relative_error(error, norm))
        return _encode_floats(np.array(largest + errors))


def _encode_floats(array: Any) -> bytes:
    with np.errstate(over="ignore"):
        return np.asarray(array).astype("<f4").tobytes()
