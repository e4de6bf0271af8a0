"""Whether ptxas has dropped matmuls whose results are used, as it may after integer arithmetic on a product."""

import re
from collections import Counter

EMPTIED_GROUP = (0x3FFF79F0).to_bytes(8, "little")
"""`HGMMA.64x8x16.F16 RZ, gdesc[URZ]`, which ptxas leaves in place of the matmuls of a group that it has emptied."""

_COMMENT_OR_MOVE_TO = re.compile(r"//.*|\bmov\.\w+\s+%r\d+")
_ACCUMULATOR = re.compile(r"wgmma\.mma_async\S*\s+\{([^}]*)\}")
_REGISTER = re.compile(r"%r\d+")


def drops_used_matmuls(ptx: str, cubin: bytes) -> bool:
    emptied = cubin.count(EMPTIED_GROUP)
    return emptied > 0 and emptied > _unused_groups(ptx)


def _unused_groups(ptx: str) -> int:
    """The passes leave no unused matmul. But LLVM may find that a mask hides a whole product, as at a length of 1."""
    code = _COMMENT_OR_MOVE_TO.sub("", ptx)
    mentions = Counter(_REGISTER.findall(code))
    groups = (" ".join(_ACCUMULATOR.findall(part)) for part in code.split("wgmma.commit_group"))
    results = (Counter(_REGISTER.findall(group)) for group in groups if group)
    return sum(all(mentions[register] == count for register, count in own.items()) for own in results)
