"""Seeded random graphs of matmuls, as Triton source.

A tile's axes are named by the constants that size them. A program holds M rows, a step of the loop walks N, and D and E
are depths. Values are about 1/8, a size that a matmul of depth 64 preserves, so no chain needs to be rescaled.
"""

import random
from dataclasses import dataclass, field

SIZES = dict(M=[64, 128, 128, 128], N=[32, 64, 64, 128], D=[64, 64, 128], E=[16, 32, 64, 128])
FEWEST_ROWS = 64
"""Of a matmul's result."""

UNARY = [
    "tl.sigmoid({x} * 8) * 0.25",
    "tl.maximum({x}, 0.0)",
    "{x} * tl.abs({x}) * 4",
    "tl.exp2(tl.minimum({x} * 4, 1.0)) * 0.125 - 0.125",
    "tl.where({keep}, {x}, 0.0)",
    "{x} - tl.sum({x}, 1)[:, None] * 0.125",
    "{x} * 0.75",
]
BINARY = ["{x} * {y} * 8", "{x} - {y}", "tl.maximum({x}, {y})"]
LOOPS = ["range(steps)", "range(steps)", "range(program, steps)", "range(tl.minimum(program + 1, steps))"]

SLABS = {"program": "program", "step": "step", "both": "program * steps + step"}
"""A tensor is a stack of tiles. These index it, for each thing that the tile may vary with."""

KERNEL = """
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))

def kernel({parameters}, steps,
           M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, E: tl.constexpr, HALF: tl.constexpr):
    program = tl.program_id(0)
{before}
    for step in {loop}:
{step}
{after}
"""


@dataclass
class Tile:
    """A value of the kernel. A loaded one has 16 bits, and any other is fp32."""

    name: str
    axes: tuple
    is_loaded: bool = False
    is_used: bool = False
    rounded: str | None = None
    """The name of its copy in 16 bits, which its matmuls share."""


@dataclass
class Tensor:
    """A parameter of the kernel."""

    name: str
    axes: tuple
    varies_with: str
    access: str
    """One of "2-D box", "3-D box" and "pointers"."""
    use: str
    """One of "load", "store" and "atomic_add"."""
    is_half: bool


@dataclass
class Graph:
    rng: random.Random
    sizes: dict
    tensors: list = field(default_factory=list)
    lines: dict = field(default_factory=lambda: dict(before=[], step=[], after=[]))
    place: str = "before"
    """Where the next statement goes."""
    tiles: list = field(default_factory=list)
    """Those that it can see."""
    states: list = field(default_factory=list)
    """The tiles that the loop carries, and that are stored after it."""
    names: int = 0

    # Statements

    def chance(self, probability):
        return self.rng.random() < probability

    def write(self, line, place=None):
        self.lines[place or self.place].append(line)

    def let(self, stem, expression, place=None):
        self.names += 1
        self.write(f"{stem}{self.names} = {expression}", place)
        return f"{stem}{self.names}"

    def define(self, stem, expression, axes):
        self.tiles.append(Tile(self.let(stem, expression), axes))
        return self.tiles[-1]

    def wide(self, tile):
        tile.is_used = True
        return f"{tile.name}.to(tl.float32)" if tile.is_loaded else tile.name

    def narrow(self, tile):
        tile.is_used = True
        if tile.is_loaded:
            return tile.name
        tile.rounded = tile.rounded or self.let("h", f"{tile.name}.to(HALF)")
        return tile.rounded

    def keep(self, axes):
        """A causal mask. It empties whole tiles if their axes are M and N."""
        starts = dict(M="program * M", N="step * N")
        rows, columns = (f"({starts.get(axis, 0)} + tl.arange(0, {axis}))" for axis in axes)
        return f"{rows}[:, None] {self.rng.choice(['>=', '<='])} {columns}[None, :]"

    # Memory

    def access(self, use, axes, varies_with, value=None, is_half=False):
        """Add a tensor to the parameters, and return the expression that uses one tile of it."""
        access = self.rng.choice(["2-D box", "2-D box", "3-D box", "3-D box", "pointers"])
        tensor = Tensor(f"T{len(self.tensors)}", axes, varies_with, access if axes[1:] else "pointers", use, is_half)
        self.tensors.append(tensor)
        slab, rows, columns = f"({SLABS[varies_with]})", axes[0], axes[-1]
        if tensor.access == "pointers":
            offsets = f"{slab} * {rows} + tl.arange(0, {rows})"
            if axes[1:]:
                offsets = f"({offsets})[:, None] * {columns} + tl.arange(0, {columns})[None, :]"
            rest = {"load": "", "store": f", {value}", "atomic_add": f', {value}, sem="relaxed"'}[use]
            return f"tl.{use}({tensor.name} + ({offsets}){rest})"
        if tensor.access == "2-D box":
            return f"{tensor.name}.{use}([{slab} * {rows}, 0]{f', {value}' if value else ''})"
        if use == "load":
            return f"{tensor.name}.load([{slab}, 0, 0]).reshape({rows}, {columns})"
        return f"{tensor.name}.{use}([{slab}, 0, 0], ({value}).reshape(1, {rows}, {columns}))"

    def load(self, axes):
        """A new input. One with an axis N is loaded in each step, and most others once, before the loop."""
        is_streamed = "N" in axes or (self.place == "step" and self.chance(0.15))
        varies_with = ("both" if "M" in axes else "step") if is_streamed else "program"
        place = "before" if self.place == "step" and not is_streamed else self.place
        name = self.let("x", self.access("load", axes, varies_with, is_half=True), place)
        self.tiles.append(Tile(name, axes, is_loaded=True))
        return self.tiles[-1]

    def store(self, tile):
        is_half = self.chance(0.5)
        value = self.narrow(tile) if is_half else self.wide(tile)
        self.write(self.access("store", tile.axes, "both" if self.place == "step" else "program", value, is_half))

    def add_to_memory(self, value, axes):
        """Every program adds to the same tile if it has an axis N, and otherwise every step does."""
        self.write(self.access("atomic_add", axes, "step" if "N" in axes else "program", value))

    # Operands

    def operand(self, axes, other):
        """A matmul's operand with these axes: often a tile that exists, perhaps transposed, but not the `other` one."""
        known = [tile for tile in self.tiles if tile is not other and set(tile.axes) == set(axes)]
        if known and self.chance(0.75):
            return self.rng.choice(known)
        if self.place == "step" and set(axes) == {"D", "E"} and self.chance(0.6):
            return self.state(self.oriented(axes))
        return self.load(self.oriented(axes))

    def oriented(self, axes):
        """Inputs mostly have their depth last, as attention's do."""
        return tuple(sorted(axes, key="MNDE".index, reverse=self.chance(0.15)))

    def along(self, tile, axes):
        return self.narrow(tile) + ("" if tile.axes == axes else ".T")

    def state(self, axes):
        """A new tile that the loop carries. Once it is an operand, it must not be all zeros in the first step."""
        zeros = f"tl.zeros([{', '.join(axes)}], tl.float32)"
        initial = zeros if self.chance(0.7) else self.access("load", axes, "program")
        self.states.append(Tile(self.let("state", initial, "before"), axes))
        self.tiles.append(self.states[-1])
        return self.states[-1]

    def latest(self):
        """The newest result that nothing uses yet."""
        unused = [tile for tile in self.tiles if not tile.is_used and not self.is_state(tile)]
        return unused[-1] if unused else None

    def is_state(self, tile):
        return any(tile is state for state in self.states)

    # Nodes

    def product(self, axes=None, source=None):
        """The operands of a matmul, as text, and the axes of its result. `source`, if given, is one of them."""
        usable = "MNDE" if self.place == "step" else "MDE"
        choices = [
            (rows, depth, columns)
            for rows in usable
            for depth in usable
            for columns in usable
            if len({rows, depth, columns}) == 3
            and self.sizes[rows] >= FEWEST_ROWS
            and axes in (None, (rows, columns))
            and (source is None or set(source.axes) in ({rows, depth}, {depth, columns}))
        ]
        if not choices:
            return self.product(axes)
        # Most matmuls are as attention's are: they keep the program's rows, and they involve the step's tile.
        weights = [(8 if choice[0] == "M" else 1) * (4 if "N" in choice else 1) for choice in choices]
        rows, depth, columns = self.rng.choices(choices, weights)[0]
        a = source if source and rows in source.axes else self.operand((rows, depth), source)
        b = source if source and columns in source.axes else self.operand((depth, columns), a)
        return f"{self.along(a, (rows, depth))}, {self.along(b, (depth, columns))}", (rows, columns)

    def matmul(self):
        source = self.latest() if self.chance(0.8) else None
        operands, axes = self.product(source=source)
        if self.place == "step" and "N" not in axes and self.chance(0.6):
            self.accumulate(operands, axes)
            return
        result = self.define("y", f"tl.dot({operands})", axes)
        while self.chance(0.2):
            result = self.define("y", f"tl.dot({self.product(axes)[0]}, {self.wide(result)})", axes)

    def accumulate(self, operands, axes):
        state = self.state_for(axes)
        forms = ["tl.dot({0}, {1})", "tl.dot({0}, {1})", "tl.dot({0}, {1} * 0.75)", "{1} + tl.dot({0})"]
        self.update(state, self.rng.choice(forms).format(operands, state.name))

    def state_for(self, axes):
        known = [state for state in self.states if state.axes == axes]
        return self.rng.choice(known) if known and self.chance(0.6) else self.state(axes)

    def update(self, state, expression):
        self.write(f"{state.name} = {expression}")
        state.rounded = None

    def elementwise(self, x):
        others = [tile for tile in self.tiles if tile is not x and tile.axes == x.axes]
        if others and self.chance(0.7):
            expression = self.rng.choice(BINARY).format(x=self.wide(x), y=self.wide(self.rng.choice(others)))
        else:
            expression = self.rng.choice(UNARY).format(x=self.wide(x), keep=self.keep(x.axes))
        self.define("z", expression, x.axes)

    def softmax(self, x):
        """Over the rows of one tile."""
        p = self.let("p", f"tl.exp(({self.wide(x)} - tl.max({x.name}, 1)[:, None]) * 8)")
        self.define("z", f"{p} / tl.sum({p}, 1)[:, None] * 4", x.axes)

    def online_softmax(self, x):
        """Over all the steps, with its weighted sum. The results are stored after the loop."""
        rows, depth = x.axes
        columns = self.rng.choice([axis for axis in "DE" if axis not in x.axes] or "M")
        values = self.along(self.operand((depth, columns), x), (depth, columns))
        peak = self.let("m", f"tl.full([{rows}], NEG_INF, tl.float32)", "before")
        total = self.let("l", f"tl.zeros([{rows}], tl.float32)", "before")
        acc = self.let("acc", f"tl.zeros([{rows}, {columns}], tl.float32)", "before")
        scores = f"{self.wide(x)} * 8"
        s = self.let("s", f"tl.where({self.keep(x.axes)}, {scores}, NEG_INF)" if self.chance(0.4) else scores)
        new = self.let("m", f"tl.maximum({peak}, tl.max({s}, 1))")
        safe = self.let("safe", f"tl.where({new} == NEG_INF, 0.0, {new})")
        p, alpha = self.let("p", f"tl.exp({s} - {safe}[:, None])"), self.let("alpha", f"tl.exp({peak} - {safe})")
        self.write(f"{acc} = tl.dot({p}.to(HALF), {values}, {acc} * {alpha}[:, None])")
        self.write(f"{peak}, {total} = {new}, {total} * {alpha} + tl.sum({p}, 1)")
        out = self.let("out", f"{acc} / tl.where({total} == 0, 1.0, {total})[:, None]", "after")
        self.write(self.access("store", (rows, columns), "program", out), "after")

    def total(self, x):
        """Sum the rows or the columns, into memory or into a vector that the loop carries."""
        summed = self.rng.randrange(2)
        sums, axes = f"tl.sum({self.wide(x)}, {summed})", (x.axes[1 - summed],)
        if "N" in axes or self.chance(0.3):
            self.add_to_memory(sums, axes)
        else:
            carried = self.let("sums", f"tl.zeros([{axes[0]}], tl.float32)", "before")
            self.write(f"{carried} += {sums}")
            self.write(self.access("store", axes, "program", carried), "after")

    def vector_work(self, x):
        in_loop = self.place == "step"
        if in_loop and x.axes[0] != "N" and self.sizes[x.axes[0]] >= FEWEST_ROWS and self.chance(0.3):
            self.online_softmax(x)
        elif self.chance(0.12):
            self.softmax(x)
        else:
            self.elementwise(x)

    def sink(self, x):
        """Make a step's result matter."""
        if self.chance(0.15):
            self.total(x)
        elif set(x.axes) == {"M", "N"} and self.chance(0.8):
            columns = self.rng.choice("DE")
            values = self.along(self.operand(("N", columns), x), ("N", columns))
            self.accumulate(f"{self.along(x, ('M', 'N'))}, {values}", ("M", columns))
        elif "N" not in x.axes and self.chance(0.7):
            state = self.state_for(x.axes)
            self.update(state, f"{state.name} * 0.5 + {self.wide(x)}")
        elif self.chance(0.75):
            self.add_to_memory(self.wide(x), x.axes)
        else:
            self.store(x)

    # The kernel

    def write_step(self):
        self.place = "step"
        for _ in range(self.rng.choice([1, 2, 2, 3, 3, 4, 5])):
            self.matmul()
            while (x := self.latest()) and self.chance(0.45):
                self.vector_work(x)
            if (x := self.latest()) and self.chance(0.08):
                self.total(x)
                x.is_used = False
            if (x := self.latest()) and self.chance(0.25):
                self.product_beside(x)
        while x := self.latest():
            self.sink(x)
        for state in self.states:
            is_updated = any(line.startswith(f"{state.name} = ") for line in self.lines["step"])
            if not is_updated and self.sizes[state.axes[0]] >= FEWEST_ROWS:
                self.update(state, f"tl.dot({self.product(state.axes)[0]}, {state.name})")

    def product_beside(self, x):
        """Accumulate a product of `x`, and leave `x` for a further matmul, as a backward pass does with P and dS."""
        operands, axes = self.product(source=x)
        if "N" in axes:
            self.add_to_memory(f"tl.dot({operands})", axes)
        else:
            self.accumulate(operands, axes)
        x.is_used = False

    def write_epilogue(self):
        self.place, self.tiles = "after", []
        for state in self.states:
            result = Tile(state.name, state.axes)
            if self.chance(0.2):
                operands, axes = self.product(source=result)
                self.store(self.define("y", f"tl.dot({operands})", axes))
            if not result.is_used:
                self.store(result)

    def source(self):
        if self.chance(0.15):
            self.matmul()
            self.narrow(self.latest())
        self.write_step()
        self.write_epilogue()
        indents = dict(before=4, step=8, after=4)
        blocks = {place: "\n".join(" " * n + line for line in self.lines[place]) for place, n in indents.items()}
        parameters = ", ".join(tensor.name for tensor in self.tensors)
        return KERNEL.format(parameters=parameters, loop=self.rng.choice(LOOPS), **blocks)
