"""The simulated machine's parameters."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from attncc.target import SM90, Target, target_named


@dataclass(frozen=True)
class Settings:
    sms: int = 3
    seed: int = 0
    target: Target = SM90


_DEFAULT = Settings()
current = ContextVar("simulation", default=_DEFAULT)


@contextlib.contextmanager
def simulation(sms: int = Settings.sms, seed: int = Settings.seed, arch: str | None = None) -> Iterator[None]:
    """Set the number of SMs, the seed of the order of events and the chip, for launches on CPU tensors.

    The chip defaults to that of an enclosing block, or else sm90.
    """
    if sms < 1:
        raise ValueError(f"the simulator needs at least one SM, not {sms}")
    token = current.set(Settings(sms, seed, target_named(arch) if arch else current.get().target))
    try:
        yield
    finally:
        current.reset(token)
