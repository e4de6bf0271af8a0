"""Runs one thread of a PTX kernel on integers alone, to see which barriers and columns it touches.

Floats and global memory are unknown (`None`). Where a branch depends on them, both ways are tried.
"""

import operator
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "neg")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "shl": operator.lshift},
    **{"shr": operator.rshift, "min": min, "max": max, "abs": abs, "mov": int, "cvt": int, "cvta": int},
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: int(a / b),
    "rem": lambda a, b: a - int(a / b) * b,
    "bfe": lambda a, start, length: a >> start & (1 << length) - 1,
    "shfl": lambda a, *_: a,  # the integers that are shuffled are the same in all lanes
}
_NO_RESULT = ("st.", "stmatrix", "bar.sync", "bar.arrive", "bar.warp", "barrier", "cp.", "red.", "mbarrier", "fence")
_NO_RESULT += ("setmaxnreg", "pmevent", "tcgen05", "wgmma")


class Instruction(NamedTuple):
    guard: str | None
    opcode: str
    operands: list[str]


def parse(ptx):
    """The entry's instructions, the place of each label, and the labels of its one jump table."""
    body = ptx[ptx.index("$L__func_begin0:") : ptx.index("$L__func_end0:")]
    code, labels, table = [], {}, []
    for text in re.sub(r"//.*|\.loc\s.*", "", body).split(";"):
        prefix, guard, opcode, rest = re.match(r"(?s)((?:[\s{}]|[\w$]+:(?!:))*)(?:@(\S+)\s+)?(\S*)(.*)", text).groups()
        labels |= dict.fromkeys(re.findall(r"([\w$]+):", prefix), len(code))
        operands = [x.strip() for x in re.findall(r"\s*(\[.*?\]|\{.*?\}|[^,]+)", rest.strip())]
        if opcode == ".branchtargets":
            table = operands
        elif opcode and not opcode.startswith("."):
            code.append(Instruction(guard, opcode, operands))
    return code, labels, table


def _wrap(value, type_):
    bits = 1 if type_ == "pred" else int(type_[1:])
    value &= (1 << bits) - 1
    return value - (value >> bits - 1 << bits) if type_[0] == "s" else value


@dataclass
class Thread:
    registers: dict
    shared: dict
    """What is known of shared memory, by byte."""
    inbox: dict = field(default_factory=dict)
    """The words that another role stores at an address, in order."""
    outbox: dict = field(default_factory=lambda: defaultdict(tuple))
    at: int = 0
    claimed: int = 0

    def fork(self):
        copies = {name: getattr(self, name).copy() for name in ("registers", "shared", "inbox", "outbox")}
        return replace(self, **copies)

    def __getitem__(self, operand):
        if operand.startswith("["):
            terms = [self[term.strip()] for term in operand[1:-1].split("+")]
            return None if None in terms else sum(terms)
        if operand.startswith("!"):
            return None if (value := self[operand[1:]]) is None else 1 - value
        return int(operand, 0) if re.fullmatch(r"-?(\d+|0x\w+)", operand) else self.registers.get(operand)

    def execute(self, instruction):
        _, opcode, operands = instruction
        name, *parts = opcode.split(".")
        if opcode.startswith("st.shared"):
            self._store(self[operands[0]], re.findall(r"[^\s{},]+", operands[1]), int(parts[-1][1:]) // 8)
        elif opcode.startswith("tcgen05.alloc"):
            self._store(self[operands[0]], ["0"], 4)
        elif opcode.startswith("mbarrier.try_wait") or name == "elect":
            self.registers[operands[0].split("|")[-1]] = 1
        elif opcode.startswith("ld.shared") and (address := self[operands[1]]) is not None:
            for index, register in enumerate(re.findall(r"%\w+", operands[0])):
                size = int(parts[-1][1:]) // 8
                self.registers[register] = self._load(address + index * size, size)
        elif opcode.startswith("ld.param"):
            self.registers[operands[0]] = self[operands[1]]
        elif name == "atom":
            self.registers[operands[0]], self.claimed = self.claimed, self.claimed + 1
        elif opcode.startswith("tcgen05.ld") or not opcode.startswith(_NO_RESULT):
            results = re.findall(r"[%\w]+", operands[0])
            value = self._compute(name, parts, [self[x] for x in operands[1:]]) if len(results) == 1 else None
            self.registers.update(dict.fromkeys(results, value))

    def _compute(self, name, parts, args):
        type_ = parts[-1]
        if name == "selp":
            return None if args[2] is None else args[1 - args[2]]
        if name == "and" and 0 in args:
            return 0
        if None in args or not all(
            re.fullmatch(r"[sub]\d+|pred|lo|hi|wide|sync|idx|param|[egln][eqt]", x) for x in parts
        ):
            return None
        args = [_wrap(arg, type_) for arg in args]
        if name == "setp":
            return int(getattr(operator, parts[0])(*args))
        if name not in _ARITHMETIC:
            return None
        value = _ARITHMETIC[name](*args) >> (int(type_[1:]) if "hi" in parts else 0)
        return _wrap(value, "s64" if "wide" in parts else parts[0] if name == "cvt" else type_)

    def _store(self, address, operands, size):
        for index, value in enumerate(map(self.__getitem__, operands) if address is not None else ()):
            self.outbox[address + index * size] += (value,)
            for byte in range(size):
                self.shared[address + index * size + byte] = None if value is None else value >> 8 * byte & 255

    def _load(self, address, size):
        if address not in self.shared and self.inbox.get(address):
            value, *self.inbox[address] = self.inbox[address]
            return value
        known = [self.shared.get(address + byte) for byte in range(size)]
        return None if None in known else int.from_bytes(known, "little")


def follow(program, thread, events_of, expected, stops):
    """Find a path on which the thread does just what is expected, up to an instruction at which it `stops`."""
    code, labels, table = program
    paths, seen, furthest = [(thread, 0)], set(), (-1, None)
    while paths:
        thread, done = paths.pop()
        while True:
            guard, opcode, operands = instruction = code[thread.at]
            runs = 1 if guard is None else thread[guard]
            if runs and stops(instruction):
                if done == len(expected):
                    return thread
                furthest = max(furthest, (done, "the end"), key=lambda x: x[0])
                break
            thread.at += 1
            if opcode.startswith("bra"):
                if runs is None:
                    if (thread.at, done) in seen:
                        break
                    seen.add((thread.at, done))
                    paths.append((thread.fork(), done))
                thread.at = thread.at if runs == 0 else labels[operands[0]]
            elif opcode == "brx.idx":
                thread.at = labels[table[thread[operands[0]]]]
            elif runs != 0:
                events = events_of(thread, instruction)
                if events and (runs is None or events != expected[done : done + len(events)]):
                    furthest = max(furthest, (done, events), key=lambda x: x[0])
                    break
                done += len(events)
                thread.execute(instruction if runs else instruction._replace(opcode="unknown.b32"))
    done, found = furthest
    raise AssertionError(
        f"after {expected[max(done - 3, 0) : done]}, the IR has {expected[done:][:1]} and the PTX {found}"
    )
