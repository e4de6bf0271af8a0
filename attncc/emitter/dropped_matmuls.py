"""Whether ptxas has dropped matmuls whose results are used, as it may after integer arithmetic on a product.

The passes leave no unused matmul. But the back end may find that a mask hides a whole product, as at a length of 1.
So where ptxas has emptied a group of matmuls, it is shown a probe: the same code, with ordinary arithmetic in their
place. What it keeps of that tells which groups are used.
"""

import re
from collections.abc import Callable

_EMPTIED_GROUP = (0x3FFF79F0).to_bytes(8, "little")
"""`HGMMA.64x8x16.F16 RZ, gdesc[URZ]`, which ptxas leaves in place of the matmuls of a group that it has emptied."""

_MATMUL = re.compile(r"wgmma\.mma_async\S*\s+\{(?P<sums>[^}]*)\},\s*(?:\{(?P<left>[^}]*)\})?[^;]*;")
_END_OF_GROUP = "wgmma.commit_group.sync.aligned;"

_REACHED, _USED = 0x5EAC0000, 0x05ED0000
"""With a group's number added, constants that a cubin is unlikely to hold by chance."""


def drops_used_matmuls(ptx: str, cubin: bytes, assemble: Callable[[str], bytes]) -> bool:
    if not (emptied := cubin.count(_EMPTIED_GROUP)):
        return False
    *groups, rest = ptx.split(_END_OF_GROUP)
    probe = assemble("".join(_probe(code, number) for number, code in enumerate(groups)) + rest)

    def holds(constant: int) -> bool:
        return constant.to_bytes(4, "little") in probe

    return emptied > sum(holds(_REACHED + number) and not holds(_USED + number) for number in range(len(groups)))


def _probe(code: str, number: int) -> str:
    """One constant stays if the group can run, and another if a result of it is read."""

    def arithmetic(matmul: re.Match[str]) -> str:
        sums, left = (re.findall(r"%\w+", matmul[name] or "") for name in ("sums", "left"))
        lines = [".reg .b32 term;", "mov.u32 term, %clock;", f"xor.b32 term, term, {_USED + number};"]
        lines += [f"add.f32 term, term, {register};" for register in left]
        lines += [f"add.f32 {register}, {register}, term;" for register in sums]
        return f"{{ {' '.join(lines)} }}"

    return f"{_MATMUL.sub(arithmetic, code)}nanosleep.u32 {_REACHED + number};"
