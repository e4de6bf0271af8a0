// RUN: attncc-opt %s -p attn-retype-matmuls --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A sum in fp16 is rounded once, after both matmuls, and not at all for a user that widens it.
// CHECK-LABEL: tile.kernel half_sums
// CHECK:      %[[START:.*]] = tile.map cast(%acc) : tensor<64x64xf32>
// CHECK-NEXT: %[[FIRST:.*]] = tile.dot(%a, %b, %[[START]]) : tensor<64x64xf32>
// CHECK-NEXT: %[[SUM:.*]] = tile.dot(%b, %a, %[[FIRST]]) : tensor<64x64xf32>
// CHECK-NEXT: %[[HALF:.*]] = tile.map cast(%[[SUM]]) : tensor<64x64xf16>
// CHECK-NEXT: tile.store_box(%halves, %[[HALF]]
// CHECK-NEXT: tile.store_box(%out, %[[SUM]]
// REMARK: this matmul adds in float32
!h = tensor<64x64xf16>
!s = tensor<64x64xf32>
tile.kernel half_sums() {
^bb0(%a: !h, %b: !h, %acc: !h, %halves: !tile.descriptor<!h>, %out: !tile.descriptor<!s>, %i: i32):
  %first = tile.dot(%a, %b, %acc) : !h
  %sum = tile.dot(%b, %a, %first) : !h
  %wide = tile.map cast(%sum) : !s
  tile.store_box(%halves, %sum, %i, %i)
  tile.store_box(%out, %wide, %i, %i)
} loc("half_sums":1:0)

// -----

// Both operands must come from the same type, and the user must allow the tensor cores' sums.
// CHECK-LABEL: tile.kernel widened
// CHECK:      %same = tile.dot(%a, %a, %acc)
// CHECK-NEXT: %mixed = tile.dot(%x, %y, %same)
// CHECK-NEXT: %one = tile.dot(%x, %acc, %mixed)
// CHECK-NEXT: %precise = tile.dot(%x, %x, %one) <precise>
// REMARK: both operands are widened from f16, and are multiplied as that
!s = tensor<64x64xf32>
tile.kernel widened() {
^bb0(%a: tensor<64x64xf16>, %b: tensor<64x64xbf16>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %x = tile.map cast(%a) : !s
  %y = tile.map cast(%b) : !s
  %same = tile.dot(%x, %x, %acc) : !s
  %mixed = tile.dot(%x, %y, %same) : !s
  %one = tile.dot(%x, %acc, %mixed) : !s
  %precise = tile.dot(%x, %x, %one) <precise> : !s
  tile.store_box(%out, %precise, %i, %i)
} loc("widened":1:0)
