// RUN: attncc-opt %s -p attn-find-interleaving --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The kernel undoes the order in which V is stored.
// CHECK-LABEL: tile.kernel undone
// CHECK-NOT:  tile.permute
// CHECK:      tile.dot(%p, %stored, %acc) <thread_order, transpose_b>
// REMARK: the right operand is stored in the order in which threads hold the left one
!s = tensor<64x32xf32>
tile.kernel undone() {
^bb0(%p: tensor<64x64xf8E4M3FN>, %stored: tensor<32x64xf8E4M3FN>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %v_split = tile.reshape(%stored) : tensor<32x4x4x2x2xf8E4M3FN>
  %v_moved = tile.permute(%v_split) <order = [1, 3, 2, 4, 0]> : tensor<4x2x4x2x32xf8E4M3FN>
  %v = tile.reshape(%v_moved) : tensor<64x32xf8E4M3FN>
  %sum = tile.dot(%p, %v, %acc) : !s
  tile.store_box(%out, %sum, %i, %i)
} loc("undone":1:0)

// -----

// The kernel gives the weights that order, before it rounds them.
// CHECK-LABEL: tile.kernel applied
// CHECK-NOT:  tile.permute
// CHECK:      %[[P:.*]] = tile.map cast(%p)
// CHECK-NEXT: tile.dot(%[[P]], %stored, %acc) <thread_order, transpose_b>
!s = tensor<64x32xf32>
tile.kernel applied() {
^bb0(%p: tensor<64x64xf32>, %stored: tensor<32x64xf8E4M3FN>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %a_split = tile.reshape(%p) : tensor<64x4x2x4x2xf32>
  %a_moved = tile.permute(%a_split) <order = [0, 1, 3, 2, 4]> : tensor<64x4x4x2x2xf32>
  %a = tile.reshape(%a_moved) : tensor<64x64xf32>
  %narrow = tile.map cast(%a) : tensor<64x64xf8E4M3FN>
  %sum = tile.dot(%narrow, %stored, %acc) <transpose_b> : !s
  tile.store_box(%out, %sum, %i, %i)
} loc("applied":1:0)

// -----

// On both operands, it cancels.
// CHECK-LABEL: tile.kernel both
// CHECK-NOT:  tile.permute
// CHECK:      tile.dot(%p, %v, %acc) : tensor
!s = tensor<64x32xf32>
tile.kernel both() {
^bb0(%p: tensor<64x64xf8E4M3FN>, %v: tensor<64x32xf8E4M3FN>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %a_split = tile.reshape(%p) : tensor<64x4x2x4x2xf8E4M3FN>
  %a_moved = tile.permute(%a_split) <order = [0, 1, 3, 2, 4]> : tensor<64x4x4x2x2xf8E4M3FN>
  %a = tile.reshape(%a_moved) : tensor<64x64xf8E4M3FN>
  %b_split = tile.reshape(%v) : tensor<4x2x4x2x32xf8E4M3FN>
  %b_moved = tile.permute(%b_split) <order = [0, 2, 1, 3, 4]> : tensor<4x4x2x2x32xf8E4M3FN>
  %b = tile.reshape(%b_moved) : tensor<64x32xf8E4M3FN>
  %sum = tile.dot(%a, %b, %acc) : !s
  tile.store_box(%out, %sum, %i, %i)
} loc("both":1:0)

// -----

// Another order stays as it is written.
// CHECK-LABEL: tile.kernel other_order
// CHECK:      tile.permute
// CHECK:      tile.dot(%p, %v, %acc) : tensor
!s = tensor<64x32xf32>
tile.kernel other_order() {
^bb0(%p: tensor<64x64xf8E4M3FN>, %stored: tensor<32x64xf8E4M3FN>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %v_split = tile.reshape(%stored) : tensor<32x4x2x4x2xf8E4M3FN>
  %v_moved = tile.permute(%v_split) <order = [1, 3, 2, 4, 0]> : tensor<4x4x2x2x32xf8E4M3FN>
  %v = tile.reshape(%v_moved) : tensor<64x32xf8E4M3FN>
  %sum = tile.dot(%p, %v, %acc) : !s
  tile.store_box(%out, %sum, %i, %i)
} loc("other_order":1:0)
