"""What every pass shares: it runs on each kernel, leaves it tidy, and explains itself in remarks."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from attncc.dialects.pipe import RoleOp, roles_of
from attncc.dialects.syntax import source_line
from attncc.dialects.tile import KernelOp
from attncc.errors import CompileError, SourceLine
from attncc.passes.canonical.tidy import tidy


@dataclass(frozen=True)
class Remark:
    """What a pass did at a line, or why it did not."""

    origin: str
    where: SourceLine | None
    applied: bool
    text: str

    def __str__(self) -> str:
        return f"{self.origin}: {'' if self.applied else 'declined: '}{self.text}"


_remarks: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


@contextlib.contextmanager
def collect_remarks() -> Iterator[list[Remark]]:
    remarks: list[Remark] = []
    token = _remarks.set(remarks)
    try:
        yield remarks
    finally:
        _remarks.reset(token)


class DeclinedError(Exception):
    """A rewrite cannot be justified. The pass that tried it turns this into a remark."""

    def __init__(self, op: Operation, reason: str):
        super().__init__(reason)
        self.op, self.reason = op, reason


@dataclass(frozen=True)
class KernelPass(ModulePass):
    def run(self, kernel: KernelOp) -> None:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in op.ops:
            if isinstance(kernel, KernelOp):
                self.run(kernel)
                tidy(kernel)

    def roles(self, kernel: KernelOp) -> list[RoleOp]:
        """The consumers, then the producer, for a pass that cannot run before there are any."""
        if len(roles := roles_of(kernel)) < 2:
            raise CompileError(f"{self.name} needs a kernel with roles", way_out="run attn-assign-roles first")
        return roles

    def remark(self, op: Operation, text: str, applied: bool = True) -> None:
        remarks, remark = _remarks.get(), Remark(self.name, source_line(op), applied, text)
        if remarks is not None and remark not in remarks:
            remarks.append(remark)

    @contextlib.contextmanager
    def unless_declined(self) -> Iterator[None]:
        try:
            yield
        except DeclinedError as error:
            self.remark(error.op, error.reason, applied=False)
