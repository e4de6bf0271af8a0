"""The last step down: a kernel that attncc cannot specialise, compiled by stock Triton."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import triton
from triton.compiler.compiler import ASTSource

from attncc.compiled import CompiledKernel
from attncc.errors import UnsupportedError
from attncc.frontend.trace import Trace, backend_for
from attncc.lowering import IMPORTED, Lowered, Options, kernel_of
from attncc.passes.base import Remark
from attncc.report import Report


class StockKernel(CompiledKernel):
    """It has no roles and no Gluon. The simulator runs it as it was imported."""

    def __init__(
        self,
        trace: Trace,
        options: Options,
        names: Sequence[str],
        source: ASTSource,
        hints: Mapping[str, Any],
        reason: UnsupportedError,
    ):
        super().__init__(trace, options, names)
        self._source, self._hints, self._reason = source, dict(hints), reason

    @functools.cached_property
    def _stock(self) -> Any:
        return triton.compile(self._source, backend_for(self._options.target).target, self._hints)

    @property
    def gluon(self) -> str:
        raise self._reason

    @property
    def ptx(self) -> str:
        return self._stock.asm["ptx"]

    @property
    def cubin(self) -> bytes:
        return self._stock.asm["cubin"]

    @property
    def report(self) -> Report:
        remark = Remark("driver", self._reason.where, False, self._reason.message)
        return Report(self._source.name, self._options.target.name, "none", (), (), 0, 0, False, (remark,))

    @functools.cached_property
    def ir(self) -> dict[str, str]:
        return {IMPORTED: f"{self._imported}\n"}

    @functools.cached_property
    def _lowered(self) -> Lowered:
        return Lowered(kernel_of(self._imported), self._options, [])

    @functools.cached_property
    def _written(self) -> frozenset[int]:
        return frozenset()  # nothing is reordered, so overlaps do not matter
