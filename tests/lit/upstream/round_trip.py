"""Parse generic IR from standard input with upstream MLIR, verify it, and print it again."""

import sys

from mlir import ir

with ir.Context() as context:
    context.allow_unregistered_dialects = True
    module = ir.Module.parse(sys.stdin.read())
    module.operation.verify()
    print(module.operation.get_asm(print_generic_op_form=True))
