"""What the bits of a quantized tensor mean."""

from dataclasses import dataclass

BLOCK = 16
"""NVFP4 values that share a scale."""
WORD = 8
"""NVFP4 values in 32 bits."""


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A symmetric format: a number is `value * block scale * tensor scale`."""

    name: str
    value: str
    block_scale: str
    tensor_scale: str
    block: tuple[int, ...]
    """The values that share a scale, as a shape aligned to the tensor's last dims."""
    packed_dim: int
    """The dim along which a word holds its values, first in the lowest bits. 0 is the last dim."""

    def __str__(self) -> str:
        return self.name


def nvfp4(packed_dim: int) -> Scheme:
    """NVFP4, with words and blocks along the dim that lies `packed_dim` before the last."""
    return Scheme(
        name="nvfp4",
        value="e2m1",
        block_scale="ue4m3",
        tensor_scale="f32",
        block=(BLOCK,) + (1,) * packed_dim,
        packed_dim=packed_dim,
    )
