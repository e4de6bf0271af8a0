"""Public attention kernels with `triton.jit` swapped for `attncc.jit`, beside stock Triton. Timing needs an H100.

The kernels are imported from checkouts that you make in one folder. Each project's own launcher is called, and each
kernel with a matmul is caught on its way out and timed alone. Both sides get the same few configurations: the project's
own, and some other block sizes and launch options. "ratio" compares each side's best, in bursts with a cold L2, and
"as publ." each side's best among the project's own. "differs" is the largest difference from stock Triton's output,
over the largest output.
"""

import sys
from pathlib import Path

from public import flash_attention, gpt_oss, linear_attention, triton_tutorial, vllm_ops
from swap.main import main, parser_for

PROJECTS = (triton_tutorial, flash_attention, gpt_oss, vllm_ops, linear_attention)

if __name__ == "__main__":
    parser = parser_for(__doc__, __file__)
    parser.add_argument("--sources", type=Path, required=True, metavar="DIR", help="the folder of checkouts")
    parser.epilog = "checkouts, and the versions that the cases were written for:\n" + "\n".join(
        f"  DIR/{project.FOLDER:24}github.com/{project.REPOSITORY} at {project.VERSION}" for project in PROJECTS
    )
    options = parser.parse_args()
    roots = {project: options.sources.resolve() / project.FOLDER for project in PROJECTS}
    for project, root in roots.items():
        if not root.is_dir():
            print(f"{project.REPOSITORY} is left out: there is no {root}", file=sys.stderr)
    cases = [case for project, root in roots.items() if root.is_dir() for case in project.cases(root)]
    sys.exit(main(parser, options, cases, {"written_for": {x.REPOSITORY: x.VERSION for x in PROJECTS}}))
