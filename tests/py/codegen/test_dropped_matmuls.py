"""ptxas may drop a group of matmuls only if nothing reads their results."""

import pytest
from support.common import problem

from attncc.emitter.dropped_matmuls import EMPTIED_GROUP, drops_used_matmuls

MATMUL = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r1,%r2}, %rd1, %rd2, %p1, 1, 1, 0, 0;"
GROUP = ["mov.b32 %r1, 0;", MATMUL, MATMUL, "wgmma.commit_group.sync.aligned;", "// wait for regs: %r1,%r2"]


@pytest.mark.parametrize(
    ("after", "emptied", "is_fault"),
    [
        ([], 1, False),
        ([], 2, True),
        (["mul.f32 %r3, %r2, %r12;"], 1, True),
        (["mul.f32 %r3, %r2, %r12;"], 0, False),
        (["mov.b32 %r3, %r1;"], 1, True),
        (GROUP[1:], 1, True),
    ],
)
def test_only_unused_groups_may_be_emptied(after, emptied, is_fault):
    assert drops_used_matmuls("\n".join(GROUP + after), EMPTIED_GROUP * emptied) == is_fault


def test_a_product_that_a_mask_hides_at_length_1_is_no_fault():
    made = problem("window_softcap", length=1)
    assert made.kernel.compile(*made.args, **made.constants).report.specialised
