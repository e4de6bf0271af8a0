// RUN: attncc-opt %s -p attn-clean-up,attn-respell-softmax --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// An empty tile's stand-in becomes a guard, inside the loop and after it.
// CHECK-LABEL: tile.kernel stand_in
// CHECK:      %raised = tile.map max(%m, %peak)
// CHECK:      tile.map select(%{{.*}}, %raised, %{{.*}})
// CHECK:      scf.yield %raised, %next
// CHECK:      tile.map select(%{{.*}}, %max, %{{.*}})
// REMARK: an empty tile leaves the running maximum as it is
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel stand_in() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %low = tile.constant -1.0e20 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %filled = tile.map ne(%peak, %floor) : tensor<4xi1>
    %clamped = tile.map select(%filled, %peak, %low) : !rows
    %new = tile.map max(%m, %clamped) : !rows
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%s, %column) : !tile
    %p = tile.map exp2(%shifted) : !tile
    %drop = tile.map sub(%m, %new) : !rows
    %alpha = tile.map exp2(%drop) : !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    scf.yield %new, %next : !rows, !rows
  }
  %log = tile.map log2(%total) : !rows
  %lse = tile.map add(%max, %log) : !rows
  tile.store(%out, %lse)
}

// -----

// A maximum that is written shows the stand-in.
// CHECK-LABEL: tile.kernel stored_stand_in
// CHECK:      %new = tile.map max(%m, %clamped)
// REMARK-NEXT: declined: the textbook's softmax would end at another maximum than this kernel's
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel stored_stand_in() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %low = tile.constant -1.0e20 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %filled = tile.map ne(%peak, %floor) : tensor<4xi1>
    %clamped = tile.map select(%filled, %peak, %low) : !rows
    %new = tile.map max(%m, %clamped) : !rows
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%s, %column) : !tile
    %p = tile.map exp2(%shifted) : !tile
    %drop = tile.map sub(%m, %new) : !rows
    %alpha = tile.map exp2(%drop) : !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    scf.yield %new, %next : !rows, !rows
  }
  tile.store(%out, %max)
  tile.store(%out, %total)
}

// -----

// A floor is where the maximum starts. That is exact, so the maximum may be written.
// CHECK-LABEL: tile.kernel floor
// CHECK:      tile.map select(%{{.*}}, %{{.*}}, %floor)
// CHECK:      %new = tile.map max(%m, %peak)
// REMARK-NEXT: the floor of the running maximum is applied once, before the loop
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel floor() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %low = tile.constant -1.0e20 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %clamped = tile.map max(%peak, %low) : !rows
    %new = tile.map max(%m, %clamped) : !rows
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%s, %column) : !tile
    %p = tile.map exp2(%shifted) : !tile
    %drop = tile.map sub(%m, %new) : !rows
    %alpha = tile.map exp2(%drop) : !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    scf.yield %new, %next : !rows, !rows
  }
  tile.store(%out, %max)
  tile.store(%out, %total)
}

// -----

// The tile's own maximum cancels between the weights and their factor.
// CHECK-LABEL: tile.kernel own_maximum
// CHECK:      %[[SHIFT:.*]] = tile.map select(%{{.*}}, %new, %zero)
// CHECK-NEXT: %column = tile.expand(%[[SHIFT]])
// CHECK:      %next = tile.map add(%kept, %sum)
// REMARK-NEXT: the weights become relative to the running maximum
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel own_maximum() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %new = tile.map max(%m, %peak) : !rows
    %column = tile.expand(%peak) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%s, %column) : !tile
    %p = tile.map exp2(%shifted) : !tile
    %drop = tile.map sub(%m, %new) : !rows
    %alpha = tile.map exp2(%drop) : !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %below = tile.map sub(%peak, %new) : !rows
    %beta = tile.map exp2(%below) : !rows
    %added = tile.map mul(%sum, %beta) : !rows
    %next = tile.map add(%kept, %added) : !rows
    scf.yield %new, %next : !rows, !rows
  }
  %log = tile.map log2(%total) : !rows
  %lse = tile.map add(%max, %log) : !rows
  tile.store(%out, %lse)
}

// -----

// Without that factor it does not.
// CHECK-LABEL: tile.kernel no_factor
// CHECK:      %column = tile.expand(%peak)
// REMARK-NEXT: declined: the weights are relative to each tile's own maximum, which does not cancel
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel no_factor() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %new = tile.map max(%m, %peak) : !rows
    %column = tile.expand(%peak) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%s, %column) : !tile
    %p = tile.map exp2(%shifted) : !tile
    %drop = tile.map sub(%m, %new) : !rows
    %alpha = tile.map exp2(%drop) : !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    scf.yield %new, %next : !rows, !rows
  }
  %log = tile.map log2(%total) : !rows
  %lse = tile.map add(%max, %log) : !rows
  tile.store(%out, %lse)
}

// -----

// A running LSE takes its logarithm once.
// CHECK-LABEL: tile.kernel running_lse
// CHECK-NOT:  log2
// CHECK:      scf.yield
// CHECK:      tile.map log2
// REMARK-NEXT: the running LSE becomes a maximum and a sum
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel running_lse() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %lse = scf.for %j = %lo to %hi step %by iter_args(%m = %floors) -> (!rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %new = tile.map max(%m, %peak) : !rows
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%s, %column) : !tile
    %p = tile.map exp2(%shifted) : !tile
    %drop = tile.map sub(%m, %new) : !rows
    %alpha = tile.map exp2(%drop) : !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %next = tile.map add(%alpha, %sum) : !rows
    %log = tile.map log2(%next) : !rows
    %later = tile.map add(%new, %log) : !rows
    scf.yield %later : !rows
  }
  tile.store(%out, %lse)
}

// -----

// An average is divided after the loop.
// CHECK-LABEL: tile.kernel division
// CHECK-NOT:  tile.map div
// CHECK:      scf.yield
// CHECK:      tile.map div(%{{.*}}, %total)
// REMARK-NEXT: the division of this sum moves out of the loop
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel division() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %none = tile.broadcast(%zero) : !tile
  %max, %total, %mean = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros, %acc = %none)
      -> (!rows, !rows, !tile) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %new = tile.map max(%m, %peak) : !rows
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%s, %column) : !tile
    %p = tile.map exp2(%shifted) : !tile
    %drop = tile.map sub(%m, %new) : !rows
    %alpha = tile.map exp2(%drop) : !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    %old = tile.expand(%kept) <axis = 1> : tensor<4x1xf32>
    %earlier = tile.map mul(%acc, %old) : !tile
    %both = tile.map add(%earlier, %p) : !tile
    %all = tile.expand(%next) <axis = 1> : tensor<4x1xf32>
    %average = tile.map div(%both, %all) : !tile
    scf.yield %new, %next, %average : !rows, !rows, !tile
  }
  tile.store_box(%d, %mean, %lo, %lo)
}

// -----

// Here the next step does not undo the division.
// CHECK-LABEL: tile.kernel divided_again
// CHECK:      tile.map div
// CHECK:      scf.yield
// REMARK-NEXT: declined: each step divides this sum, by a denominator that does not cancel
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel divided_again() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %none = tile.broadcast(%zero) : !tile
  %max, %total, %mean = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros, %acc = %none)
      -> (!rows, !rows, !tile) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %new = tile.map max(%m, %peak) : !rows
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%s, %column) : !tile
    %p = tile.map exp2(%shifted) : !tile
    %drop = tile.map sub(%m, %new) : !rows
    %alpha = tile.map exp2(%drop) : !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    %old = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %earlier = tile.map mul(%acc, %old) : !tile
    %both = tile.map add(%earlier, %p) : !tile
    %all = tile.expand(%next) <axis = 1> : tensor<4x1xf32>
    %average = tile.map div(%both, %all) : !tile
    scf.yield %new, %next, %average : !rows, !rows, !tile
  }
  tile.store_box(%d, %mean, %lo, %lo)
}
