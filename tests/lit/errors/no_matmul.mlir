// RUN: not attncc-opt %s -p attn-assign-roles 2>&1 | filecheck %s

// There is nothing for consumers to do.
// CHECK:      the kernel has no matmul to schedule
// CHECK-NEXT: help: use @triton.jit
tile.kernel no_matmul() {
^bb0(%out: !tile.ptr<i32>, %i: i32):
  tile.store(%out, %i)
}
