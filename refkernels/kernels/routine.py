"""The interface of a kernel: its names, its blueprints, and its route for a problem."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import product
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from refkernels.errors import Declined, MatmulError
from refkernels.hardware import Hardware, Processor
from refkernels.kernels.steps import Gemm, Program
from refkernels.problem import Operand, Problem
from refkernels.problem.semirings import SUM_PRODUCT

Machine = TypeVar("Machine", Hardware, Processor)


class Blueprint:
    """A value that fixes some of a routine's choices."""


Strategy = str | Blueprint
"""The value of `strategy=`. A name leaves every choice to its routine."""


@dataclass(frozen=True)
class Enumerated(Blueprint):
    """A blueprint whose fields each take one of a few values, so that autotune can try them."""

    _CHOICES: ClassVar[dict[str, tuple[Any, ...]]]

    def __post_init__(self) -> None:
        for field in fields(self):
            value, allowed = getattr(self, field.name), self._CHOICES[field.name]
            if not any(type(value) is type(each) and value == each for each in allowed):
                kind = "the integers " if type(allowed[0]) is int else ""
                raise MatmulError(f"{field.name} must be one of {kind}{allowed}, not {value!r}")

    @classmethod
    def _every(cls) -> tuple[Self, ...]:
        choices = cls._CHOICES
        return tuple(
            cls(**dict(zip(choices, each, strict=True))) for each in product(*choices.values())
        )


class Route(NamedTuple):
    """One way to carry out a product."""

    strategy: Strategy
    """The strategy that gives this route again."""
    steps: tuple[Program | Gemm, ...]
    scratch: tuple[Operand, ...] = ()
    """Dense buffers that the steps need beside the operands."""
    title: str = ""
    """The route's name in a printed plan, if `strategy` does not say enough."""
    copies_floats: bool = False
    """Whether the route copies a float operand that another would read in place."""
    speedup: float = 1
    """How much faster its instruction multiplies than the card's for 16-bit floats."""


class Routine(ABC, Generic[Machine]):
    """A kernel, or a family of them, as the planner, autotune and the benchmark see it."""

    name: ClassVar[str]
    blueprint: ClassVar[type[Blueprint] | None] = None
    runs_on: ClassVar[type[Hardware | Processor]] = Hardware
    """The routine's `Machine`, for the registry to test at run time."""
    takes_semirings: ClassVar[bool] = False
    takes_routing: ClassVar[bool] = False
    weight_only: ClassVar[bool] = False
    """Whether a quantized x is decoded for it first, to floats that keep their tensor scale."""

    @property
    def names(self) -> tuple[str, ...]:
        """The strategy names that lead here."""
        return (self.name,)

    def known_as(self, name: str) -> str | None:
        """The one of `names` that a user's spelling stands for."""
        return name if name in self.names else None

    def check(self, problem: Problem, hardware: Machine) -> None:
        """Decline a whole kind of product. Another routine of the same name may serve it."""
        if problem.semiring != SUM_PRODUCT and not self.takes_semirings:
            raise Declined(f"it cannot do {problem.semiring}; the floor can")
        if problem.routing and not self.takes_routing:
            raise Declined("it takes no routed experts")

    def candidates(self, problem: Problem, hardware: Machine) -> Iterable[Strategy]:
        """The strategies that autotune should time beside the names in the planner's table."""
        return ()

    @abstractmethod
    def route(self, problem: Problem, hardware: Machine, strategy: Strategy) -> Route:
        """Prove the layouts and write the sources, or raise `Declined` with the reason."""
