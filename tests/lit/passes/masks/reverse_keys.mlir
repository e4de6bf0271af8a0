// RUN: attncc-opt %s -p attn-reverse-keys --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A sum of masked products may be taken in any order.
// CHECK-LABEL: tile.kernel masked_sum
// CHECK:      %[[LAST:.*]] = tile.map sub(%n, %one)
// CHECK-NEXT: scf.for %j = %zero to %n
// CHECK-NEXT:   %[[STEP:.*]] = tile.map sub(%[[LAST]], %j)
// CHECK-NEXT:   tile.load_box(%d, %[[STEP]], %zero)
// REMARK: attn-reverse-keys: keys are visited from last to first
!tile = tensor<8x8xf32>
tile.kernel masked_sum() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %keep: tensor<8x8xi1>, %fill: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.dot(%masked, %x, %acc) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// So may a softmax, with the sums that it rescales.
// CHECK-LABEL: tile.kernel softmax
// CHECK:      %[[LAST:.*]] = tile.map sub(%n, %one)
// CHECK-NEXT: scf.for %j = %zero to %n
// CHECK-NEXT:   %[[STEP:.*]] = tile.map sub(%[[LAST]], %j)
// CHECK-NEXT:   tile.load_box(%d, %[[STEP]], %zero)
!tile = tensor<8x8xf32>
!rows = tensor<8xf32>
tile.kernel softmax() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %floors: !rows, %k: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %max, %total = scf.for %j = %zero to %n step %one iter_args(%m = %floors, %acc = %init) -> (!rows, !tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %new, %p, %alpha = attn.softmax(%x, %k, %k, %m) : !rows, !tile, !rows
    %column = tile.expand(%alpha) <axis = 1> : tensor<8x1xf32>
    %kept = tile.map mul(%acc, %column) : !tile
    %next = tile.dot(%p, %x, %kept) : !tile
    scf.yield %new, %next : !rows, !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// With no mask and no softmax there is nothing to gain.
// CHECK-LABEL: tile.kernel plain_matmul
// CHECK:      scf.for %j
// CHECK-NEXT:   tile.load_box(%d, %j, %zero)
!tile = tensor<8x8xf32>
tile.kernel plain_matmul() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %next = tile.dot(%x, %x, %acc) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// A sum that decays weighs late keys more.
// CHECK-LABEL: tile.kernel decay
// CHECK:      scf.for %j
// CHECK-NEXT:   tile.load_box(%d, %j, %zero)
// REMARK-NEXT: declined: a carried value depends on the order of the keys, which is kept
!tile = tensor<8x8xf32>
tile.kernel decay() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %keep: tensor<8x8xi1>, %fill: f32, %rate: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %kept = tile.map mul(%acc, %rate) : !tile
    %next = tile.dot(%masked, %x, %kept) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// A sum whose terms are computed from it is a recurrence.
// CHECK-LABEL: tile.kernel feedback
// CHECK:      scf.for %j
// CHECK-NEXT:   tile.load_box(%d, %j, %zero)
// REMARK-NEXT: declined: a carried value depends on the order of the keys, which is kept
!tile = tensor<8x8xf32>
tile.kernel feedback() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %keep: tensor<8x8xi1>, %fill: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.dot(%masked, %acc, %acc) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
} loc("feedback":1:0)

// -----

// The last store wins.
// CHECK-LABEL: tile.kernel writes
// CHECK:      scf.for %j
// CHECK-NEXT:   tile.load_box(%d, %j, %zero)
// REMARK-NEXT: declined: the loop writes to memory, so its order is kept
!tile = tensor<8x8xf32>
tile.kernel writes() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %keep: tensor<8x8xi1>, %fill: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %masked = tile.map select(%keep, %x, %fill) : !tile
    tile.store_box(%d, %masked, %zero, %one)
    %next = tile.dot(%masked, %x, %acc) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// The last tile may have only one key, which would be a poor first maximum for every row.
// CHECK-LABEL: tile.kernel ragged_end
// CHECK:      scf.for %j
// CHECK-NEXT:   tile.load_box(%d, %j, %zero)
// REMARK: declined: the mask has no diagonal, so the order of the keys is kept
!tile = tensor<8x8xf32>
!rows = tensor<8xf32>
tile.kernel ragged_end() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %floors: !rows, %k: f32, %keep: tensor<1x8xi1>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %max, %total = scf.for %j = %zero to %n step %one iter_args(%m = %floors, %acc = %init) -> (!rows, !tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %s = tile.map select(%keep, %x, %k) : !tile
    %new, %p, %alpha = attn.softmax(%s, %k, %k, %m) : !rows, !tile, !rows
    %column = tile.expand(%alpha) <axis = 1> : tensor<8x1xf32>
    %kept = tile.map mul(%acc, %column) : !tile
    %next = tile.dot(%p, %x, %kept) : !tile
    scf.yield %new, %next : !rows, !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}
