// RUN: attncc-opt %s | filecheck %s
// RUN: attncc-opt %s --print-op-generic | attncc-opt | filecheck %s

// CHECK-LABEL: tile.kernel tensor_memory
// CHECK:      %memory = tmem.allocate() <columns = 64> : !tmem.memory
// CHECK-NEXT: %full = hw.barriers() <arrivals = 1, slots = 1, tensor_memory> : !hw.barriers
// CHECK-NEXT: %s = tmem.view(%memory) <column = 0> : !tmem.view<tensor<128x32xf32>>
// CHECK-NEXT: %p = tmem.view(%memory) <column = 32> : !tmem.view<tensor<128x16xf16>>
// CHECK-NEXT: tmem.store(%p, %x)
// CHECK-NEXT: tmem.fence before()
// CHECK-NEXT: tmem.mma(%p, %k, %s, %adds) <offset = 16, transpose_b>
// CHECK-NEXT: tmem.commit(%full, %i)
// CHECK-NEXT: %y = tmem.load(%s) : tensor<128x32xf32>
tile.kernel tensor_memory() {
^bb0(%x: tensor<128x16xf16>, %k: !pipe.slot<tensor<32x32xf16>>, %adds: i1, %i: i32):
  %memory = tmem.allocate() <columns = 64> : !tmem.memory
  %full = hw.barriers() <arrivals = 1, slots = 1, tensor_memory> : !hw.barriers
  %s = tmem.view(%memory) <column = 0> : !tmem.view<tensor<128x32xf32>>
  %p = tmem.view(%memory) <column = 32> : !tmem.view<tensor<128x16xf16>>
  tmem.store(%p, %x)
  tmem.fence before()
  tmem.mma(%p, %k, %s, %adds) <offset = 16, transpose_b>
  tmem.commit(%full, %i)
  %y = tmem.load(%s) : tensor<128x32xf32>
}
