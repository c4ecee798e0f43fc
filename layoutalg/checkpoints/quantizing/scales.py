"""The tensor scales of the weights that are not free to take their own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints.config import architectures
from layoutalg.errors import QuantizationError
from layoutalg.quant import recipes
from layoutalg.quant.quantizer import largest_magnitude, quantize
from layoutalg.scheme import NVFP4, Scheme

MOST_COST = 0.10
"""The most that a tensor scale of 1 may add to the error of a layer's experts."""
_SAMPLE_VALUES = 2**16


class TensorScales:
    """A fused group shares one tensor scale, because servers run it as one matrix.

    With `unit_experts`, NVFP4 experts take the scale 1 if that costs little, because transformers
    ignores their tensor scales. The other layers then take powers of two. transformers decodes to
    bfloat16, which is exact only for those, and its rounding would send tokens to other experts.
    `axes` is from `choose_layers`, and `read` gives a weight's floats.
    """

    def __init__(
        self,
        read: Callable[[str], NDArray[Any]],
        axes: Mapping[str, int],
        scheme: Scheme,
        config: Mapping[str, Any],
        *,
        unit_experts: bool = True,
    ) -> None:
        self._read, self._axes, self._scheme = read, axes, scheme
        groups = architectures.find_fused_groups(axes) if scheme.tensor_scale else []
        self._group_of = {name: group for group in groups for name in group}
        self._scales: dict[str, float] = {}
        self._has_unit_experts, self.notes = False, list[str]()
        # transformers builds Llama 4's experts as plain layers, and reads the other models' stacks
        # in columns from no NVFP4 file.
        is_joined = not architectures.list_model_types(config) & architectures.STACKS_IN_COLUMNS
        if unit_experts and is_joined and scheme.name == NVFP4.name:
            names = [name for name in axes if _may_be_of_experts(name)]
            self._try_unit_scales(architectures.find_experts({n: read(n).shape for n in names}))

    def get(self, name: str) -> float | None:
        """Return the scale, which multiplies, or None if the weight may take its own."""
        if name not in self._scales and (self._has_unit_experts or name in self._group_of):
            group = self._group_of.get(name, [name])
            scale = recipes.tensor_scale(self._scheme, max(map(self._find_peak, group)))
            if self._has_unit_experts:
                scale = np.exp2(np.ceil(np.log2(scale)))
            self._scales |= dict.fromkeys(group, float(scale))
        return self._scales.get(name)

    def _find_peak(self, name: str) -> np.float32:
        with naming_errors(name):
            return largest_magnitude(self._read(name), -1, self._scheme)

    def _try_unit_scales(self, layers: list[list[str]]) -> None:
        """One wrong layer would spoil the model, so all take the scale 1 or none does."""
        cost = -np.inf
        for names in layers:
            own, unit = np.sum([self._measure_errors(name) for name in names], axis=0)
            cost = max(cost, (unit + 1e-9) / (own + 1e-9) - 1)
            if cost > MOST_COST:
                self.notes.append(
                    f"the experts keep their own tensor scales: a scale of 1, which transformers "
                    f"needs, would add {cost:.1%} to a layer's error; it reads --scheme mxfp4"
                )
                return
        if layers:
            self._has_unit_experts = True
            self._scales = {name: 1.0 for names in layers for name in names}
            self.notes.append(
                "the experts have a tensor scale of 1, which transformers needs; "
                f"that changes their error by {cost:+.1%} in the worst layer"
            )

    def _measure_errors(self, name: str) -> list[float]:
        """Measure the relative error of a sample of lines, with its own scale and with 1."""
        weight, peak = np.moveaxis(self._read(name), self._axes[name], -1), self._find_peak(name)
        if recipes.tensor_scale(self._scheme, peak) > 1:  # its largest values would be clipped
            return [1.0, np.inf]
        lines = weight[..., :: max(weight.size // _SAMPLE_VALUES, 1), :].astype(np.float32)
        scales = recipes.tensor_scale(self._scheme, peak), 1
        errors = (quantize(lines, tensor_scale=scale).dequantize() - lines for scale in scales)
        return [float(np.linalg.norm(error) / (np.linalg.norm(lines) or 1)) for error in errors]


def _may_be_of_experts(name: str) -> bool:
    return bool(architectures.ONE_EXPERT.fullmatch(name) or architectures.STACK.fullmatch(name))


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Put the weight's name in any error of the quantizer."""
    try:
        yield
    except QuantizationError as error:
        raise QuantizationError(f"{name!r}: {error}") from None
