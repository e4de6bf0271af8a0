"""A folder of small kernels with `triton.jit` swapped for `attncc.jit`, beside stock Triton. Timing needs an H100.

Each file has a `kernel`, and a `launch(rn)` that launches it once or more, on tensors from
`rn(*shape, dtype=torch.bfloat16)`. Each launch is a case, named after the file and its place there, and is timed as it
is written. The table is that of public_kernels.py.
"""

import sys
from pathlib import Path

from swap.main import main, parser_for
from swap.small_files import cases_in

if __name__ == "__main__":
    parser = parser_for(__doc__, __file__, can_check=False)
    parser.add_argument("--kernels", type=Path, required=True, metavar="DIR", help="the folder of kernel files")
    options = parser.parse_args()
    cases = [case for path in sorted(options.kernels.resolve().glob("*.py")) for case in cases_in(path)]
    sys.exit(main(parser, options, cases, {}))
