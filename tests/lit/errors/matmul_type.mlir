// RUN: not attncc-opt %s -p attn-assign-roles 2>&1 | filecheck %s

// Only 16-bit operands are supported.
// CHECK:      a matmul of f32 into f32 is not supported
// CHECK-NEXT: help: cast the operands
!q = tensor<128x16xf32>
!k = tensor<16x16xf32>
!s = tensor<128x16xf32>
tile.kernel matmul_type() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
}
