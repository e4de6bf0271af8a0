// RUN: not attncc-opt %s -p attn-assign-roles 2>&1 | filecheck %s

// An asynchronous matmul has at least 8 columns.
// CHECK:      the tensor cores cannot compute a result of shape (64, 4) asynchronously
// CHECK-NEXT: help: multiply matrices into a result of at least 8 columns
!q = tensor<64x16xf16>
!k = tensor<16x4xf16>
!s = tensor<64x4xf32>
tile.kernel matmul_shape() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
}
