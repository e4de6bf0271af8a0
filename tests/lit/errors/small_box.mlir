// RUN: not attncc-opt %s -p attn-assign-roles 2>&1 | filecheck %s

// A slot must be a multiple of 128 bytes.
// CHECK:      a descriptor's box of shape (1, 16) is too small
// CHECK-NEXT: help: use a box of a multiple of 128 bytes
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel small_box() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32, %biases: !tile.descriptor<tensor<1x16xf32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %bias = tile.load_box(%biases, %i, %i) : tensor<1x16xf32>
  %start = tile.map add(%zeros, %bias) : !s
  %s = tile.dot(%q, %k, %start) : !s
  tile.store_box(%out, %s, %i, %i)
}
