"""`Scheme`: the meaning of a quantized tensor's bits."""

from __future__ import annotations

from dataclasses import dataclass, replace

from layoutalg.errors import QuantizationError

BLOCK = 16
"""NVFP4 values that share a scale. Every other scheme's block is a multiple of it."""
WORD = 8
"""NVFP4 values in 32 bits."""

BITS = {"e2m1": 4, "int4": 4, "int8": 8, "ue4m3": 8, "ue8m0": 8, "f32": 32}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A symmetric format: a number is `value * block scale * tensor scale`.

    >>> scheme = Scheme.named("mxfp4")
    >>> scheme.value, scheme.block, scheme.block_scale, scheme.tensor_scale
    ('e2m1', (32,), 'ue8m0', None)
    """

    name: str
    value: str
    block_scale: str | None
    tensor_scale: str | None
    block: tuple[int, ...]
    """The values that share a block scale, as a shape aligned to the tensor's last dims."""
    packed_dim: int
    """The dim along which a word holds its values, first in the lowest bits. 0 is the last dim."""

    @classmethod
    def named(cls, name: str | Scheme) -> Scheme:
        """The scheme of that name, with its words and blocks along the last dim."""
        found = _SCHEMES.get(str(name))
        if found is None:
            raise QuantizationError(
                f"unknown scheme {name!r}; the schemes are: {', '.join(map(repr, _SCHEMES))}"
            )
        if isinstance(name, Scheme) and name != along(found, name.packed_dim):
            raise QuantizationError(f"{name!r} is not the scheme of its name, {found!r}")
        return found

    @property
    def bits(self) -> int:
        """The bits of one code."""
        return BITS[self.value]

    @property
    def block_size(self) -> int:
        """The codes that are stored together: a block, or 16 where there are no block scales."""
        return self.block[0] if self.block else BLOCK

    def __str__(self) -> str:
        return self.name


def is_named(name: object) -> bool:
    """Whether this is a scheme, or the name of one."""
    return isinstance(name, str | Scheme) and str(name) in _SCHEMES


def along(scheme: Scheme, packed_dim: int) -> Scheme:
    """The scheme with its words and blocks along the dim `packed_dim` before the last."""
    block = scheme.block and (scheme.block_size,) + (1,) * packed_dim
    return replace(scheme, block=block, packed_dim=packed_dim)


def _scheme(name: str, value: str, block: int, scale: str | None, tensor: str | None) -> Scheme:
    return Scheme(
        name=name,
        value=value,
        block_scale=scale,
        tensor_scale=tensor,
        block=(block,) if scale else (),
        packed_dim=0,
    )


NVFP4 = _scheme("nvfp4", "e2m1", BLOCK, "ue4m3", "f32")
MXFP4 = _scheme("mxfp4", "e2m1", 32, "ue8m0", None)

_SCHEMES = {"nvfp4": NVFP4, "mxfp4": MXFP4}
for _value in ("int4", "int8"):
    _SCHEMES[_value] = _scheme(_value, _value, 32, "f32", None)
    for _block in (16, 32, 64, 128):
        _name = f"{_value}-block{_block}"
        _SCHEMES[_name] = _scheme(_value if _block == 32 else _name, _value, _block, "f32", None)
    _SCHEMES[f"{_value}-tensor"] = _scheme(f"{_value}-tensor", _value, 0, None, "f32")
