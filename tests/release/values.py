"""Values that a user may have pickled. A release's `values.pickle` holds what these were."""

import numpy as np

import layoutalg as la
import refkernels as rk


def values():
    layout = la.assemble([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])
    weights = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)
    return {
        "layout": layout,
        "swizzled": la.Swizzled(layout, la.Swizzle(1, 1, 2, unit_bits=16), value_bits=16),
        "scheme": la.Scheme.named("mxfp4"),
        "space": la.spaces.Space(M=8, K=16),
        "tensor": la.quantize(weights).to_tile_order(),
        "functions": (la.compose, la.complement, la.divide, la.merge, la.is_injective, la.relayout),
        "notations": (la.c_function, la.to_cute),
        "errors": (la.LayoutError, la.strategies.Disagreement, rk.MatmulError, rk.CompileError),
        "few_rows": rk.FewRows(warps=2, blocks=2),
        "many_rows": rk.ManyRows(rows=64, lines=128, blocks=2),
        "staged": rk.Staged(leaf="mma"),
        "placeholders": (rk.placeholder((8, 128), "float16"), rk.placeholder((8, 128), "nvfp4")),
    }
