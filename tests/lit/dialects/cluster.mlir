// RUN: attncc-opt %s | filecheck %s
// RUN: attncc-opt %s --print-op-generic | attncc-opt | filecheck %s

// CHECK-LABEL: tile.kernel pair() <cluster = 0>
// CHECK:      %rank = cluster.rank() : i32
// CHECK-NEXT: %both = cluster.swap(%x) : tensor<256x32xf16>
// CHECK-NEXT: cluster.scatter(%slot, %x)
// CHECK-NEXT: cluster.fence()
// CHECK-NEXT: %full = hw.barriers() <arrivals = 2, leader, slots = 1> : !hw.barriers
tile.kernel pair() <cluster = 0> {
^bb0(%x: tensor<128x64xf16>, %slot: !pipe.slot<tensor<256x32xf16>>):
  %rank = cluster.rank() : i32
  %both = cluster.swap(%x) : tensor<256x32xf16>
  cluster.scatter(%slot, %x)
  cluster.fence()
  %full = hw.barriers() <arrivals = 2, leader, slots = 1> : !hw.barriers
}
