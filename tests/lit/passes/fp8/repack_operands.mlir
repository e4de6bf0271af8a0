// RUN: attncc-opt %s -p attn-repack-operands --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p 'attn-repack-operands{arch=sm100}' --split-input-file | filecheck %s --check-prefix=SM100

// K has its depth contiguous. V is transposed, and put in the order in which threads hold the weights.
// CHECK-LABEL: tile.kernel row_major
// CHECK:      %[[V:.*]] = layout.repack(%v) <axis = 0, thread_order>
// CHECK:      tile.dot(%q, %k, %acc) <transpose_b>
// CHECK:      tile.dot(%p, %[[V]], %acc) <thread_order, transpose_b>
// REMARK: the right operand is repacked, since its depth is not stored contiguous and in thread order
// SM100-LABEL: tile.kernel row_major
// SM100-NOT:  layout.repack
// SM100:      tile.dot(%p, %v, %acc) : tensor
!s = tensor<64x32xf32>
tile.kernel row_major() {
^bb0(%q: tensor<64x32xf8E4M3FN>, %k: tensor<32x32xf8E4M3FN>, %v: tensor<32x32xf8E4M3FN>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %s = tile.dot(%q, %k, %acc) <transpose_b> : !s
  %p = tile.map cast(%s) : tensor<64x32xf8E4M3FN>
  %sum = tile.dot(%p, %v, %acc) : !s
  tile.store_box(%out, %sum, %i, %i)
} loc("row_major":1:0)

// -----

// A V that is laid out needs nothing on sm90. With tensor memory, each thread reorders its row of weights.
// CHECK-LABEL: tile.kernel laid_out
// CHECK-NOT:  layout.repack
// CHECK:      tile.dot(%p, %v, %acc) <thread_order, transpose_b>
// SM100-LABEL: tile.kernel laid_out
// SM100:      %[[P:.*]] = layout.repack(%p) <axis = 1, thread_order>
// SM100-NEXT: tile.dot(%[[P]], %v, %acc) <transpose_b>
!s = tensor<64x32xf32>
tile.kernel laid_out() {
^bb0(%q: tensor<64x32xf8E4M3FN>, %k: tensor<32x32xf8E4M3FN>, %v: tensor<32x32xf8E4M3FN>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %s = tile.dot(%q, %k, %acc) <transpose_b> : !s
  %p = tile.map cast(%s) : tensor<64x32xf8E4M3FN>
  %sum = tile.dot(%p, %v, %acc) <thread_order, transpose_b> : !s
  tile.store_box(%out, %sum, %i, %i)
} loc("laid_out":1:0)

// -----

// Operands that come from no accumulator are only transposed.
// CHECK-LABEL: tile.kernel loaded
// CHECK-DAG:  %[[A:.*]] = layout.repack(%a) <axis = 0> : tensor<64x32xf8E4M3FN>
// CHECK-DAG:  %[[B:.*]] = layout.repack(%b) <axis = 0> : tensor<32x32xf8E4M3FN>
// CHECK:      tile.dot(%[[A]], %[[B]], %acc) <transpose_b>
!s = tensor<64x32xf32>
tile.kernel loaded() {
^bb0(%a: tensor<32x64xf8E4M3FN>, %b: tensor<32x32xf8E4M3FN>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %sum = tile.dot(%a, %b, %acc) <transpose_a> : !s
  tile.store_box(%out, %sum, %i, %i)
} loc("loaded":1:0)
