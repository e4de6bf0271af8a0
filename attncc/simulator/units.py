"""For how long a machine instruction occupies each unit of one quarter of an SM."""

import functools
import re

_UNITS = {
    ("fma", 1): "FFMA FMUL FADD",
    ("fma", 2): "FFMA2 FMUL2 FADD2 IMAD HFMA2 HMUL2 HADD2",
    ("alu", 2): "FMNMX FMNMX3 FSEL FSETP F2FP IADD3 IABS IMNMX ISETP LEA LOP3 MOV PLOP3 PRMT SEL SHF VIADD VIMNMX CS2R",
    ("special", 8): "MUFU F2F F2I I2F FRND POPC FLO",
    ("memory", 4): "LDS STS LDSM STSM LDG STG LDGSTS LDL STL SHFL",
    ("tensor memory", 1): "LDTM STTM",
}
"""The cycles are for each 32-bit word of a thread. NVIDIA does not publish the last: it is assumed."""

_BY_NAME = {name: unit for unit, names in _UNITS.items() for name in names.split()}


@functools.cache
def occupancy(opcode: str) -> dict[str, int]:
    """Units overlap, but all share one issue slot."""
    if (name := opcode.partition(".")[0]) not in _BY_NAME:
        return {"issue": 1}
    unit, cycles = _BY_NAME[name]
    if "memory" in unit and (width := re.search(r"\.(64|128)\b|(?:\.x|88\.)(\d+)", opcode)):
        cycles *= int(width[1]) // 32 if width[1] else int(width[2])
    return {"issue": 1, unit: cycles}
