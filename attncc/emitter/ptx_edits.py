"""Add to Triton's PTX what it has no way to write. No edit changes what a kernel computes."""

import re

_BOX_LOAD = re.compile(r"(?m)^(\s*)((?:@%p\d+ )?cp\.async\.bulk\.tensor\.\dd\.shared::\w+\.global\S*) (.*);$")

_DECLARATIONS = re.compile(r"(?ms)^\.visible \.entry .*?^\{\n(?:\s*\.(?:reg|local|shared)[^\n]*\n)*")

_NEW_BUDGET = re.compile(r"setmaxnreg\.[^;]*;")
_BASE = re.compile(r"mov\.[bu]32\s+(%r\d+), global_smem;")
_DESTINATION = re.compile(r"\.\w+\s+(%r\d+|\{[^}]*\}),")


def evicting_first(ptx: str) -> str:
    """Mark what the copy engine loads as the first to leave L2. Triton has the attribute, but refuses to lower it."""
    policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
    return _BOX_LOAD.sub(rf"\1{{ {policy} \2.L2::cache_hint \3, policy; }}", ptx)


def awaiting_earlier_kernels(ptx: str) -> str:
    """Make a kernel safe to start early: before all else, it waits for the end of the one before it in the stream."""
    edited, count = _DECLARATIONS.subn(r"\g<0>\tgriddepcontrol.wait;\n", ptx)
    assert count == 1
    return edited


def with_base_in_each_role(ptx: str) -> str:
    """Take the address of shared memory again wherever a warp's number of registers changes.

    LLVM takes it once. It is then live in the role that has the fewest registers, so ptxas may spill it, and reload it
    in every step of the others.
    """
    before_roles, *_ = _NEW_BUDGET.split(ptx, maxsplit=1)
    written = re.findall(r"%r\d+", " ".join(_DESTINATION.findall(ptx)))
    bases = [name for name in _BASE.findall(before_roles) if written.count(name) == 1]  # so not a loop's variable
    return _NEW_BUDGET.sub(lambda found: found[0] + "".join(f"\n\tmov.b32 {x}, global_smem;" for x in bases), ptx)
