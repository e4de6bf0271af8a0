"""The IR: the dialects, from the user's tiles down to the chip's barriers, and the tools to build and walk it."""

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.scf import Scf

from attncc.dialects.attn import Attn
from attncc.dialects.cluster import Cluster
from attncc.dialects.grad import Grad
from attncc.dialects.hw import Hw
from attncc.dialects.layout import Layouts
from attncc.dialects.pipe import Pipe
from attncc.dialects.tile import Tile
from attncc.dialects.tmem import Tmem

DIALECTS = (Builtin, Scf, Tile, Attn, Grad, Pipe, Layouts, Hw, Tmem, Cluster)


def make_context() -> Context:
    context = Context()
    for dialect in DIALECTS:
        context.load_dialect(dialect)
    return context
