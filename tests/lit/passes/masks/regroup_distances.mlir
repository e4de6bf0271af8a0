// RUN: attncc-opt %s -p attn-regroup-distances --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p 'attn-regroup-distances{arch="sm100"}' --split-input-file | filecheck %s --check-prefix=SM100

// The step goes into the base, and the conversion comes before the constants are added.
// CHECK-LABEL: tile.kernel bias
// CHECK:      scf.for %j
// CHECK:        %base = tile.map sub_wrap(
// CHECK-NEXT:   %[[OWN:.*]] = tile.map cast(%base) : tensor<64x16xf32>
// CHECK-NEXT:   %[[CONSTANTS:.*]] = tile.map cast(
// CHECK-NEXT:   %[[SUM:.*]] = tile.map add(%[[OWN]], %[[CONSTANTS]])
// CHECK-NEXT:   %[[FAR:.*]] = tile.map abs(%[[SUM]])
// CHECK-NEXT:   %bias = tile.map mul(%[[FAR]], %slope) attributes {attn.diagonal}
// REMARK: attn-regroup-distances: this distance is one number for each thread, plus constants
// Where a thread has a single row, its elements share no diagonal.
// SM100: %bias = tile.map mul(%float, %slope) : tensor
!tile = tensor<64x16xf32>
tile.kernel bias() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %slope: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %down = tile.range() : tensor<64xi32>
  %rows = tile.expand(%down) <axis = 1> : tensor<64x1xi32>
  %along = tile.range() : tensor<16xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %keys = tile.map add(%along, %j) : tensor<16xi32>
    %columns = tile.expand(%keys) <axis = 0> : tensor<1x16xi32>
    %distance = tile.map sub(%columns, %rows) : tensor<64x16xi32>
    %size = tile.map abs(%distance) : tensor<64x16xi32>
    %float = tile.map cast(%size) : !tile
    %bias = tile.map mul(%float, %slope) : !tile
    %next = tile.map add(%acc, %bias) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// A distance that may wrap around is regrouped in integers. With rows that could be anything, it has no diagonals.
// CHECK-LABEL: tile.kernel wrapping
// CHECK:      %[[SUM:.*]] = tile.map add_wrap(%base,
// CHECK-NEXT: %float = tile.map cast(%[[SUM]]) : tensor<64x16xf32>
!tile = tensor<64x16xf32>
tile.kernel wrapping() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %rows: tensor<64x1xi32>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %along = tile.range() : tensor<16xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %keys = tile.map add_wrap(%along, %j) : tensor<16xi32>
    %columns = tile.expand(%keys) <axis = 0> : tensor<1x16xi32>
    %distance = tile.map sub_wrap(%rows, %columns) : tensor<64x16xi32>
    %float = tile.map cast(%distance) : !tile
    %next = tile.map add(%acc, %float) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// A sum of rows and columns may be an address, whose form other passes read.
// CHECK-LABEL: tile.kernel sum
// CHECK-NOT:  %base
// CHECK:      %offsets = tile.map add(%rows, %columns)
!tile = tensor<64x16xf32>
tile.kernel sum() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %rows: tensor<64x1xi32>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %along = tile.range() : tensor<16xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %keys = tile.map add(%along, %j) : tensor<16xi32>
    %columns = tile.expand(%keys) <axis = 0> : tensor<1x16xi32>
    %offsets = tile.map add(%rows, %columns) : tensor<64x16xi32>
    %float = tile.map cast(%offsets) : !tile
    %next = tile.map add(%acc, %float) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}
