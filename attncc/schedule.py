"""The tunable choices of a compilation."""

from dataclasses import dataclass, fields
from typing import Literal

Rescale = Literal["eager", "lazy", "optimistic"]


@dataclass(frozen=True)
class Schedule:
    """How a kernel is scheduled. Each field is a ceiling: a pass does less where more is illegal or does not fit."""

    softmax: Rescale = "optimistic"
    """When the running maximum is brought up to date."""
    consumers: int = 2
    """Warpgroups that share the matmuls, by rows or by columns. On sm100 there are at most two."""
    stages: int = 4
    """Slots in the ring buffer of a tile that a loop loads."""
    interleave: bool = True
    """Run each step's vector work under the neighbouring step's matmuls."""
    ping_pong: bool = True
    """Make the consumers take turns to issue matmuls."""
    persistent: bool = True
    """Launch only the CTAs that the SMs hold, which claim programs from a queue."""
    mask_ranges: bool = True
    """Skip tiles that a mask empties, and drop the mask from tiles that it leaves whole."""
    diagonal_first: bool = True
    """Visit keys from last to first."""
    evict_first: bool = False
    """Have L2 drop first what the copy engine loads, which suits tiles that are read only once."""
    l2_fetch: Literal[128, 256] = 128
    """The bytes that L2 fetches at a time for the copy engine. 256 suits a stream of rows that are at least so long."""
    polynomial: int | None = None
    """How many of every eight exponentials a polynomial computes, or None for what suits the chip."""
    ctas: int = 1
    """CTAs that issue their matmuls as one. Two suit a backward pass on sm100, and have not run on hardware."""
    stock: str | None = None
    """A reason to run the kernel on stock Triton, with no warning. The fields above then serve its backward pass."""
    stock_warps: int | None = None
    """With `stock`: Triton's `num_warps`, in place of the launch's."""
    stock_stages: int | None = None
    """With `stock`: Triton's `num_stages`, in place of the launch's."""

    def __post_init__(self) -> None:
        allowed = {"softmax": ("eager", "lazy", "optimistic"), "consumers": (1, 2, 3, 4), "stages": tuple(range(1, 9))}
        allowed |= {"polynomial": (None, *range(9)), "ctas": (1, 2), "l2_fetch": (128, 256)}
        allowed |= {"stock_warps": (None, 1, 2, 4, 8, 16, 32), "stock_stages": (None, *range(9))}
        if self.stock is not None and not (isinstance(self.stock, str) and self.stock):
            raise ValueError(f"Schedule.stock must be None or the reason, as text, not {self.stock!r}")
        if self.stock_hints and not self.stock:
            raise ValueError("Schedule.stock_warps and Schedule.stock_stages need Schedule.stock")
        for field in (field for field in fields(self) if field.name != "stock"):
            value, choices = getattr(self, field.name), allowed.get(field.name, (False, True))
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                raise ValueError(f"Schedule.{field.name} must be one of {', '.join(map(repr, choices))}, not {value!r}")

    @property
    def stock_hints(self) -> dict[str, int]:
        """The launch options of Triton's that this schedule overrides."""
        hints = {"num_warps": self.stock_warps, "num_stages": self.stock_stages}
        return {name: value for name, value in hints.items() if value is not None}

    def __str__(self) -> str:
        changed = [f"{f.name}={getattr(self, f.name)}" for f in fields(self) if getattr(self, f.name) != f.default]
        return ", ".join(changed) or "default"
