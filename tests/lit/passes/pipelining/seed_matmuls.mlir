// RUN: attncc-opt %s -p attn-seed-matmuls --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A row that is subtracted from a chain of matmuls is negated, and starts the first.
// CHECK-LABEL: tile.kernel from_a_box
// CHECK:      %[[MINUS:.*]] = tile.map mul(%delta,
// CHECK-NEXT: %[[START:.*]] = tile.broadcast(%[[MINUS]]) : tensor<64x32xf32>
// CHECK-NEXT: %[[FIRST:.*]] = tile.dot(%a, %b, %[[START]])
// CHECK-NEXT: %[[SECOND:.*]] = tile.dot(%c, %b, %[[FIRST]])
// CHECK-NEXT: tile.store_box(%out, %[[SECOND]],
// REMARK: attn-seed-matmuls: this matmul starts from the term that is added to it
!a = tensor<64x16xf16>
!s = tensor<64x32xf32>
!row = tensor<1x32xf32>
tile.kernel from_a_box() {
^bb0(%a: !a, %c: !a, %b: tensor<16x32xf16>, %deltas: !tile.descriptor<!row>, %out: !tile.descriptor<!s>, %lo: i32, %hi: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  scf.for %j = %lo to %hi step %hi : i32 {
    %first = tile.dot(%a, %b, %zeros) : !s
    %second = tile.dot(%c, %b, %first) : !s
    %delta = tile.load_box(%deltas, %j, %lo) : !row
    %x = tile.map sub(%second, %delta) : !s
    tile.store_box(%out, %x, %j, %lo)
  }
}

// -----

// The matmul would have to wait for a load of the consumer's own. And what is subtracted from the term is no term.
// CHECK-LABEL: tile.kernel left_alone
// CHECK:      %s = tile.dot(%a, %b, %zeros)
// CHECK:      tile.map add(%s, %loaded)
// CHECK:      %t = tile.dot(%c, %b, %zeros)
// CHECK:      tile.map sub(%delta, %t)
// REMARK-NOT: attn-seed-matmuls
!a = tensor<64x16xf16>
!s = tensor<64x32xf32>
!row = tensor<1x32xf32>
tile.kernel left_alone() {
^bb0(%a: !a, %c: !a, %b: tensor<16x32xf16>, %deltas: !tile.descriptor<!row>, %pointers: tensor<1x32x!tile.ptr<f32>>, %mask: tensor<1x32xi1>, %other: !row, %out: !tile.descriptor<!s>, %lo: i32, %hi: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  scf.for %j = %lo to %hi step %hi : i32 {
    %s = tile.dot(%a, %b, %zeros) : !s
    %loaded = tile.load(%pointers, %mask, %other) : !row
    %x = tile.map add(%s, %loaded) : !s
    tile.store_box(%out, %x, %j, %lo)
    %t = tile.dot(%c, %b, %zeros) : !s
    %delta = tile.load_box(%deltas, %j, %lo) : !row
    %y = tile.map sub(%delta, %t) : !s
    tile.store_box(%out, %y, %j, %hi)
  }
}
