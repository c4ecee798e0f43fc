"""A plan's own layouts for its weights, from shared memory to the tensor cores.

`layoutalg` does not know the kernels. A plan hands over what `refkernels` calls a `WeightPath`.
"""

from typing import Any, NamedTuple, Self

from layoutalg.errors import QuantizationError
from layoutalg.viz.explorer.orders import encode_layout


class KernelPath(NamedTuple):
    shape: tuple[int, int]
    """The shape of the weights that the plan is for."""
    data: dict[str, Any]

    @classmethod
    def of(cls, plan: Any) -> Self:
        if not hasattr(plan, "_weight_path"):
            raise QuantizationError(
                f"a plan comes from refkernels.plan, not a {type(plan).__name__}"
            )
        kernel, path, shape = plan._weight_path()
        stages = [name for name in path.shared.names if name not in path.weights.names]
        data = {
            "kernel": kernel,
            "instruction": path.instruction,
            "tile": path.tile,
            "stepK": path.weights.extent("k"),
            "start": path.start,
            "stageBytes": path.shared.only(*stages).layout.offset(1) // 2 if stages else 0,
            "atom": encode_layout(path.atom),
        }
        for name in ("weights", "shared", "fragments"):
            index = getattr(path, name)
            data[name] = encode_layout(index.layout) | {"names": index.names}
        return cls(shape, data)
