"""What `refkernels` raises, beside `layoutalg`'s errors."""


class MatmulError(ValueError):
    """The arguments do not form a product, or no kernel serves it."""


class CompileError(RuntimeError):
    """NVRTC or the C compiler is missing, or rejected a source."""


class Declined(MatmulError):
    """One strategy does not serve a product. The planner collects these reasons."""
