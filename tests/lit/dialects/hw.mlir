// RUN: attncc-opt %s | filecheck %s
// RUN: attncc-opt %s --print-op-generic | attncc-opt | filecheck %s

// CHECK-LABEL: tile.kernel memory() {
// CHECK-NEXT: ^bb0(%d: !tile.descriptor<tensor<4x8xf16>>, %i: i32, %p: tensor<4x8x!tile.ptr<f16>>, %mask: tensor<4x8xi1>, %x: tensor<4x8xf16>):
// CHECK-NEXT: %ring = hw.buffer() <slots = 2> : !hw.buffer<tensor<4x8xf16>>
// CHECK-NEXT: %turned = hw.buffer() <column_major, slots = 1> : !hw.buffer<tensor<4x8xf16>>
// CHECK-NEXT: %slot = hw.slot(%ring, %i) : !pipe.slot<tensor<4x8xf16>>
tile.kernel memory() {
^bb0(%d: !tile.descriptor<tensor<4x8xf16>>, %i: i32, %p: tensor<4x8x!tile.ptr<f16>>, %mask: tensor<4x8xi1>, %x: tensor<4x8xf16>):
  %ring = hw.buffer() <slots = 2> : !hw.buffer<tensor<4x8xf16>>
  %turned = hw.buffer() <column_major, slots = 1> : !hw.buffer<tensor<4x8xf16>>
  %slot = hw.slot(%ring, %i) : !pipe.slot<tensor<4x8xf16>>

  // CHECK-NEXT: %full = hw.barriers() <arrivals = 1, slots = 2> : !hw.barriers
  // CHECK-NEXT: hw.wait(%full, %i, %i)
  // CHECK-NEXT: hw.arrive(%full, %i)
  // CHECK-NEXT: hw.arrive(%full, %i) <bytes = 64>
  %full = hw.barriers() <arrivals = 1, slots = 2> : !hw.barriers
  hw.wait(%full, %i, %i)
  hw.arrive(%full, %i)
  hw.arrive(%full, %i) <bytes = 64>

  // CHECK-NEXT: hw.copy_in(%full, %i, %slot, %d, %i, %i)
  // CHECK-NEXT: hw.gather_in(%full, %i, %slot, %p, %mask) <axis = 1, run = 8>
  // CHECK-NEXT: hw.write(%slot, %x)
  // CHECK-NEXT: hw.fence()
  // CHECK-NEXT: hw.copy_out(%slot, %d, %i, %i)
  // CHECK-NEXT: hw.copy_out add(%slot, %d, %i, %i)
  // CHECK-NEXT: hw.copy_out_wait()
  // CHECK-NEXT: }
  hw.copy_in(%full, %i, %slot, %d, %i, %i)
  hw.gather_in(%full, %i, %slot, %p, %mask) <axis = 1, run = 8>
  hw.write(%slot, %x)
  hw.fence()
  hw.copy_out(%slot, %d, %i, %i)
  hw.copy_out add(%slot, %d, %i, %i)
  hw.copy_out_wait()
}

// A matmul may add to a future, and a wait passes register operands through.
// CHECK-LABEL: tile.kernel matmuls() {
// CHECK-NEXT: ^bb0(%a: tensor<64x16xf16>, %b: !pipe.slot<tensor<16x16xf16>>, %acc: tensor<64x16xf32>):
// CHECK-NEXT: hw.await_turn() <consumer = 0>
// CHECK-NEXT: %first = hw.mma(%a, %b, %acc) : !hw.future<tensor<64x16xf32>>
// CHECK-NEXT: %second = hw.mma(%a, %b, %first) <transpose_b> : !hw.future<tensor<64x16xf32>>
// CHECK-NEXT: hw.give_turn() <consumer = 1>
// CHECK-NEXT: %sum, %kept = hw.mma_wait(%second, %a) <pending = 0> : tensor<64x16xf32>, tensor<64x16xf16>
// CHECK-NEXT: %pinned = hw.pin(%sum) : tensor<64x16xf32>
// CHECK-NEXT: hw.split_block()
// CHECK-NEXT: }
tile.kernel matmuls() {
^bb0(%a: tensor<64x16xf16>, %b: !pipe.slot<tensor<16x16xf16>>, %acc: tensor<64x16xf32>):
  hw.await_turn() <consumer = 0>
  %first = hw.mma(%a, %b, %acc) : !hw.future<tensor<64x16xf32>>
  %second = hw.mma(%a, %b, %first) <transpose_b> : !hw.future<tensor<64x16xf32>>
  hw.give_turn() <consumer = 1>
  %sum, %kept = hw.mma_wait(%second, %a) <pending = 0> : tensor<64x16xf32>, tensor<64x16xf16>
  %pinned = hw.pin(%sum) : tensor<64x16xf32>
  hw.split_block()
}
