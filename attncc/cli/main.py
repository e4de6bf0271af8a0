"""`attncc`: the command line."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from attncc.errors import AttnccError, StepDownWarning
from attncc.simulator.settings import Settings
from attncc.target import TARGETS


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(_positive, text.replace("x", ",").split(",")))


def _shape(text: str) -> tuple[int, ...]:
    if len(sizes := _sizes(text)) != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not BATCH,HEADS,LENGTH")
    return sizes


def _add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=("bf16", "fp16"), default="bf16")
    parser.add_argument("--schedule", action="append", default=[], metavar="FIELD=VALUE", help="as in softmax=lazy")
    parser.add_argument("--backward", action="store_true", help="work on the backward pass")
    inputs = "with --backward: the inputs that get a gradient, as in q,k,v (default: all that are floats)"
    parser.add_argument("--wrt", type=lambda text: text.split(","), metavar="NAMES", help=inputs)


def _add_kernel(parser: argparse.ArgumentParser, heads: int, length: int) -> None:
    parser.add_argument("file", metavar="FILE[:NAME]", help="a file shaped like the examples, or one kernel in a file")
    parser.add_argument("--arch", choices=TARGETS, help="default: that of the GPU, or else sm90")
    parser.add_argument("--strict", action="store_true", help="fail rather than step down to stock Triton")
    for name, default in (("batch", 1), ("heads", heads), ("length", length)):
        parser.add_argument(f"--{name}", type=_positive, default=default, help="for make_inputs (default %(default)s)")
    _add_common(parser)
    bare = parser.add_argument_group("for a bare kernel")
    kinds = "i32, fp32, a number, *fp32 or tensordesc<bf16[1,128,64]>; to run, follow the last two by a [shape]"
    bare.add_argument("--arg", action="append", default=[], metavar="NAME=TYPE", help=kinds)
    bare.add_argument("--const", action="append", default=[], metavar="NAME=VALUE", help="a constexpr")
    bare.add_argument("--grid", type=_sizes, metavar="X,Y,Z")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attncc", description="Compile plain Triton attention into fast kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(function=function)
        return subparser

    compile_ = command("compile", "compile_", "write a kernel's PTX, cubin and bundle, and print a report")
    _add_kernel(compile_, heads=2, length=512)
    stages = "ttir, import, the name of a pass, gluon, ptx, cubin or sass; may be repeated"
    compile_.add_argument("--emit", action="append", metavar="STAGE", help=stages)
    compile_.add_argument("-o", "--output", default="out", metavar="DIR", help="or - for standard output (default out)")

    run = command("run", "run", "run a kernel against its reference, on the GPU or else in the simulator")
    _add_kernel(run, heads=2, length=512)
    run.add_argument("--device", choices=("cuda", "cpu"), help="cpu is the simulator")
    run.add_argument("--sms", type=_positive, default=Settings.sms, help="SMs in the simulator (default %(default)s)")
    run.add_argument("--seed", type=int, default=Settings.seed, help="for the simulator's order of events")

    explain = command("explain", "explain", "say what each line costs, what spills, what is not prefetched and why")
    _add_kernel(explain, heads=1, length=1024)
    explain.add_argument("-o", "--output", default="out", metavar="DIR", help="for the picture (default out)")

    bench = command("bench", "bench_", "time kernels beside FlashAttention, cuDNN and stock Triton")
    bench.add_argument("files", nargs="*", default=["examples/causal.py"], metavar="FILE")
    bench.add_argument(
        "--shape", action="append", type=_shape, metavar="B,H,L", help="default 2,32,8192; may be repeated"
    )
    bench.add_argument("--q-scale", type=float, default=1.0, help="multiply the queries, for larger logits")
    bench.add_argument("--rounds", type=_positive, default=5)
    bench.add_argument("-o", "--output", default="out/bench.json", metavar="JSON")
    _add_common(bench)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = (parser := _parser()).parse_args(argv)
    if options.wrt and not options.backward:
        parser.error("--wrt needs --backward")
    commands = importlib.import_module("attncc.cli.commands")  # after parsing, so that --help need not load PyTorch
    try:
        return getattr(commands, options.function)(options)
    except (AttnccError, StepDownWarning, OSError) as error:
        print(error if getattr(error, "where", None) else f"attncc: error: {error}", file=sys.stderr)
        return 1
