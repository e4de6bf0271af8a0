"""The simulated machine's parameters."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    sms: int = 3
    seed: int = 0


_DEFAULT = Settings()
current = ContextVar("simulation", default=_DEFAULT)


@contextlib.contextmanager
def simulation(sms: int = Settings.sms, seed: int = Settings.seed) -> Iterator[None]:
    """Set the number of SMs, and the seed of the order of events, for launches on CPU tensors."""
    if sms < 1:
        raise ValueError(f"the simulator needs at least one SM, not {sms}")
    token = current.set(Settings(sms, seed))
    try:
        yield
    finally:
        current.reset(token)
