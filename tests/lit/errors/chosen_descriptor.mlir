// RUN: not attncc-opt %s -p attn-hoist-descriptors 2>&1 | filecheck %s

// A descriptor that leaves a branch cannot be followed to its accesses.
// CHECK:      a loop or a branch chooses between descriptors
// CHECK-NEXT: help: make the descriptor outside the loop or branch
!box = !tile.descriptor<tensor<64xf16>>
tile.kernel chosen_descriptor() {
^bb0(%p: !tile.ptr<f16>, %given: !box, %which: i1, %n: i32, %stride: i64, %x: tensor<1x64xf16>):
  %d = scf.if %which -> (!box) {
    %made = tile.describe(%p, %n, %stride) : !box
    scf.yield %made : !box
  } else {
    scf.yield %given : !box
  }
  tile.store_box(%d, %x, %n)
}
