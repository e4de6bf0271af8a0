"""`attncc-opt`: run passes on textual IR."""

import argparse
import sys

from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.xdsl_opt_main import xDSLOptMain

from attncc.dialects import DIALECTS
from attncc.errors import AttnccError
from attncc.passes.base import collect_remarks
from attncc.passes.gradients import pipeline as gradients
from attncc.passes.pipeline import PASSES


class AttnccOpt(xDSLOptMain):
    def register_all_dialects(self) -> None:
        for dialect in DIALECTS:
            self.ctx.load_dialect(dialect)

    def register_all_passes(self) -> None:
        for name, cls in (PASSES | gradients.PASSES).items():
            self.register_pass(name, lambda cls=cls: cls)

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        super().register_all_arguments(arg_parser)
        arg_parser.add_argument("--remarks", action="store_true", help="end with what each pass did or declined to do")


def main() -> int:
    try:
        with collect_remarks() as remarks:
            driver = AttnccOpt("Run attncc's passes on textual IR")
            driver.run()
    except (AttnccError, ParseError, VerifyException, OSError, ValueError) as error:
        print(f"attncc-opt: {error}", file=sys.stderr)
        return 1
    for remark in remarks if driver.args.remarks else ():
        print(f"// remark: {remark}")
    return 0
