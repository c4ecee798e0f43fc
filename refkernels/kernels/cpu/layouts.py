"""The values that each lane holds in the CPU kernels, proved and written as their C prelude.

| Digit  | Counts                                                             |
|--------|--------------------------------------------------------------------|
| code   | the eight values of a 32-bit word                                  |
| word   | the words of a block, or of a step: 16 values of k                 |
| quad   | the 128-bit parts of a vector                                      |
| load   | the vectors that hold one block of each of a vector's worth of lines |
| member | the lines whose blocks share a loaded quad                         |
| lane   | the lines of one vector, once their words are sorted into lanes    |
| vector | the vectors across a panel                                         |
| row    | the rows of x that are multiplied together                         |
"""

from typing import Any

import numpy as np

from layoutalg import Scheme, is_contiguous, is_injective, same_addresses, widest_vector
from layoutalg.operations.views import recast
from layoutalg.quant.blocks import INTERLEAVED_LINES, in_interleaved_lines
from layoutalg.quant.codecs import E2M1
from layoutalg.scheme import WORD
from refkernels.codegen.digits import Digits, Index, prove
from refkernels.codegen.scope import Scope
from refkernels.kernels.cpu.instructions import InstructionSet

TYPES = ("float32", "float16", "bfloat16")
ORDERS = ("interleaved", "in_stretches", "other_order")
"""How packed weights are stored. See `job.py`."""
MAX_FRAGMENTS = 8
PASS_ROWS = 256
"""The most rows of x that are arranged at once."""
_TASK_LINES = 256
_RUN = 256
"""The most floats that are converted at once."""
_STEP = 16
_QUAD_WORDS = 4
_NO_BYTE = 0x80
"""The index for which a byte shuffle gives zero."""
_X_UNIT = 2**32
"""x is arranged times this, so that no sum underflows before its result would."""


def state_panels(isa: InstructionSet, scheme: Scheme | None) -> Scope:
    """Start a prelude with what all kernels share: the sizes, the weights and the sums."""
    out = Scope(device=False)
    out.text('#line 1 "prelude"\n#include <stdint.h>')
    for names in (TYPES, ORDERS):
        out.constants(**{name.upper(): number for number, name in enumerate(names)})
    out.constants(LANES=isa.lanes, VECTORS=isa.vectors, PANEL_LINES=isa.lanes * isa.vectors)
    out.constants(HAS_DOT_PRODUCT=isa.has_dot_product, MAX_FRAGMENTS=MAX_FRAGMENTS)
    out.constants(WORD=WORD, STEP=_STEP, RUN=_RUN, TASK_LINES=_TASK_LINES, PASS_ROWS=PASS_ROWS)
    digits = Digits(row=PASS_ROWS, vector=isa.vectors, lane=isa.lanes)
    sums = digits.index("row vector lane", row="row", line="vector lane")
    _define(out, "sum_at", sums, isa.lanes)

    # The header of vectors names every table, so float weights get NVFP4's, which go unused.
    packed = scheme or Scheme.named("nvfp4")
    is_e4m3 = packed.block_scale == "ue4m3"
    weight_unit = 1 if scheme is None else 2 / 256 if is_e4m3 else 2  # see `decode_scales`
    out.constants(BLOCK=packed.block_size, E4M3_SCALES=is_e4m3)
    out.text(f"static const float X_UNIT = {_X_UNIT}, SUM_UNIT = {_X_UNIT * weight_unit};")
    lines = _state_lines(out, isa, packed)
    _write_table(out, "int32_t", "LANE_OF_LINE", np.argsort(lines) if scheme else np.sort(lines))
    _state_scales(out, "SCALE_BYTES", lines, packed)
    _state_values(out, isa)
    return out


def _state_lines(out: Scope, isa: InstructionSet, scheme: Scheme) -> Any:
    """Define `block_at` from interleaved order, and return the line that each lane holds."""
    order = in_interleaved_lines((INTERLEAVED_LINES, _RUN), scheme)
    blocks = Index.of(order.scale_layout, "line block")
    codes = recast(order.layout, 1, scheme.block_size)
    prove(same_addresses(codes, blocks.layout), "codes and scales lie differently", blocks)
    out.constants(GROUP_LINES=INTERLEAVED_LINES)
    out.function("block_at", blocks)

    words = scheme.block_size // WORD
    digits = Digits(
        load=words,
        quad=isa.lanes // _QUAD_WORDS,
        member=_QUAD_WORDS // words,
        word=words,
        code=WORD,
    )
    # `load_step` moves words between the loads' quads of one number, and nowhere else.
    held = digits.index("load quad member word code", lane="quad load member", k="word code")
    lines = digits.index("load quad member", lane="quad load member")
    wanted = order.layout.offsets()[lines.layout.offsets(), : scheme.block_size]
    prove((held.layout.offsets() == wanted).all(), "a lane does not hold one line's block", held)
    prove(is_contiguous(lines.layout), "the lanes do not hold each line once", lines)
    return lines.layout.offsets()


def _state_scales(out: Scope, name: str, wanted: Any, scheme: Scheme) -> None:
    """The byte shuffle that moves the scale byte that each lane wants to the top of its bits."""
    places = np.full((max(len(wanted), 8), 2 if scheme.block_scale == "ue4m3" else 4), _NO_BYTE)
    places[: len(wanted), -1] = wanted
    _write_table(out, "uint8_t", name, places.ravel())


def _state_values(out: Scope, isa: InstructionSet) -> None:
    """Twice each code: as float32, as a bfloat16's two bytes, and as one byte."""
    values = (E2M1 * 2).astype("<f4")
    _write_table(out, "float", "CODE_VALUES", values)
    _write_table(out, "uint8_t", "CODE_LOW_BYTES", values.view(np.uint8)[2::4])
    _write_table(out, "uint8_t", "CODE_HIGH_BYTES", values.view(np.uint8)[3::4])
    out.constants(CODE_OFFSET=isa.code_offset or 0)
    _write_table(out, "int8_t", "CODE_BYTES", values.astype(int) + (isa.code_offset or 0))


def state_along_k(out: Scope, isa: InstructionSet, scheme: Any) -> None:
    digits = Digits(lane=isa.lanes, code=WORD)
    k = digits.index("lane code", lane="lane", code="code")
    _define(out, "k_in_stretch", k)
    _define(out, "along_k_x_at", digits.index("code lane", code="code", lane="lane"), isa.lanes)
    blocks = k.layout.offsets() // scheme.block_size
    prove((blocks == blocks[:, :1]).all(), "a lane's codes do not share one scale", k)
    _state_scales(out, "ALONG_K_SCALE_BYTES", blocks[:, 0], scheme)


def state_few_rows(out: Scope, isa: InstructionSet, scheme: Any) -> None:
    digits = Digits(row=isa.few_rows, word=_STEP // WORD, code=WORD)
    out.constants(FEW_ROWS_MOST_ROWS=isa.few_rows)
    x = digits.index("row word code", row="row", word="word", code="code")
    _define(out, "few_rows_x_at", x)


def state_many_rows(out: Scope, isa: InstructionSet, scheme: Any) -> None:
    digits = Digits(row=PASS_ROWS, k=isa.decoded_depth, vector=isa.vectors, lane=isa.lanes)
    out.constants(MANY_ROWS_DEPTH=isa.decoded_depth, TILE_ROWS=6)
    _define(out, "many_rows_x_at", digits.index("row k", row="row", k="k"))
    decoded = digits.index("k vector lane", k="k", vector="vector", value="lane")
    _define(out, "decoded_at", decoded, isa.lanes)


def state_bytes(out: Scope, isa: InstructionSet, scheme: Any) -> None:
    """A word's low nibbles become the bytes of one word, and its high nibbles those of the next."""
    digits = Digits(word=_STEP // WORD, byte=4, nibble=2)
    _define(out, "k_of_byte", digits.index("word byte nibble", word="word nibble", byte="byte"))
    for first, name in enumerate(("EVEN_LANES", "ODD_LANES")):
        out.constant("int", name, ", ".join(map(str, range(first, 2 * isa.lanes, 2))))


def state_halves(out: Scope, isa: InstructionSet, scheme: Any) -> None:
    out.constants(HALVES_TILE_ROWS=min(isa.few_rows, 2 * isa.vectors - 1, 4))
    x = Digits(row=PASS_ROWS, k=_RUN).index("row k", row="row", k="k")
    _define(out, "halves_x_at", x, isa.lanes)


def _define(out: Scope, name: str, index: Index, lanes: int = 1) -> None:
    prove(is_injective(index.layout), f"{name} gives two values one place", index)
    prove(widest_vector(index.layout) % lanes == 0, f"{name} is not aligned vectors", index)
    out.function(name, index)


def _write_table(out: Scope, kind: str, name: str, values: Any) -> None:
    out.text(f"static const {kind} {name}[] = {{{', '.join(map(str, values.tolist()))}}};")
