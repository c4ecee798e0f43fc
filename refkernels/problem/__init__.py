"""Operands without their data, and the rules that make them a product."""

from refkernels.problem.operands import (
    BITS,
    HALVES,
    VECTOR_BYTES,
    Factor,
    Operand,
    Problem,
    Routing,
    ceil_div,
    varies,
    vector_width,
)

__all__ = [
    "BITS",
    "HALVES",
    "VECTOR_BYTES",
    "Factor",
    "Operand",
    "Problem",
    "Routing",
    "ceil_div",
    "varies",
    "vector_width",
]
