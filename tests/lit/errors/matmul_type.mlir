// RUN: not attncc-opt %s -p attn-assign-roles 2>&1 | filecheck %s

// The tensor cores cut float32 operands to tf32.
// CHECK:      a matmul of f32 that is more precise than tf32 is not supported
// CHECK-NEXT: help: pass input_precision="tf32"
!q = tensor<128x16xf32>
!k = tensor<16x16xf32>
!s = tensor<128x16xf32>
tile.kernel matmul_type() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) <precise> : !s
  tile.store_box(%out, %s, %i, %i)
}
