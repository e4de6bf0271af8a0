// RUN: attncc-opt %s -p attn-sum-rounded-weights --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p 'attn-sum-rounded-weights{arch=sm100}' --split-input-file | filecheck %s --check-prefix=SM100

// A matmul with a constant takes the place of the threads' sums, ahead of the one with the values.
// CHECK-LABEL: tile.kernel instead
// CHECK:      tile.constant 0.25 : f8E4M3FN
// CHECK:      scf.for
// CHECK-NOT:    attn.fold
// CHECK:        tile.dot(%narrow, %shares, {{.*}} : tensor<4x8xf32>
// CHECK:        tile.dot(%narrow, %v,
// CHECK-NOT:    attn.fold
// CHECK:      tile.store_box
// REMARK: the denominator sums the weights as they are rounded
// SM100-LABEL: tile.kernel instead
// SM100:        %[[WIDE:.*]] = tile.map cast(%narrow) : tensor<4x16xf32>
// SM100-NEXT:   attn.fold add(%[[WIDE]])
!s = tensor<4x16xf32>
!own = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel instead() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf8E4M3FN>, %floors: !rows, %init: !s, %none: !own, %lo: i32, %hi: i32, %by: i32, %keep: tensor<4x16xi1>):
  %one = tile.constant 1.0 : f32
  %max, %total, %folded = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init, %l = %none) -> (!rows, !s, !own) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xf8E4M3FN>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    %own = attn.fold add(%p) : !own
    %less = tile.map mul(%l, %column) : !own
    %more = tile.map add(%less, %own) : !own
    scf.yield %new, %next, %more : !rows, !s, !own
  }
  %sum = tile.reduce add(%folded) <axis = 1> : !rows
  %divisor = tile.expand(%sum) <axis = 1> : tensor<4x1xf32>
  %out = tile.map div(%total, %divisor) : !s
  tile.store_box(%d, %out, %lo, %lo)
} loc("instead":1:0)

// -----

// A stored denominator stays exact, and the accumulator is corrected after the loop.
// CHECK-LABEL: tile.kernel beside
// CHECK:      scf.for {{.*}} %rounded
// CHECK:        tile.dot(%narrow, %shares,
// CHECK:        attn.fold add(%p)
// CHECK:      %[[EXACT:.*]] = tile.reduce add(%folded)
// CHECK:      tile.map div(%[[EXACT]],
// REMARK: the denominator has another use, so the rounded weights are summed beside it
!s = tensor<4x16xf32>
!own = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel beside() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf8E4M3FN>, %floors: !rows, %init: !s, %none: !own, %lo: i32, %hi: i32, %by: i32, %keep: tensor<4x16xi1>):
  %one = tile.constant 1.0 : f32
  %max, %total, %folded = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init, %l = %none) -> (!rows, !s, !own) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xf8E4M3FN>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    %own = attn.fold add(%p) : !own
    %less = tile.map mul(%l, %column) : !own
    %more = tile.map add(%less, %own) : !own
    scf.yield %new, %next, %more : !rows, !s, !own
  }
  %sum = tile.reduce add(%folded) <axis = 1> : !rows
  %divisor = tile.expand(%sum) <axis = 1> : tensor<4x1xf32>
  %out = tile.map div(%total, %divisor) : !s
  tile.store_box(%d, %out, %lo, %lo)
  %spread = tile.broadcast(%divisor) : !s
  tile.store_box(%d, %spread, %hi, %lo)
} loc("beside":1:0)

// -----

// CHECK-LABEL: tile.kernel dropped
// CHECK-NOT:  %shares
// REMARK: declined: the denominator sums other weights than are rounded
!s = tensor<4x16xf32>
!own = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel dropped() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf8E4M3FN>, %floors: !rows, %init: !s, %none: !own, %lo: i32, %hi: i32, %by: i32, %keep: tensor<4x16xi1>):
  %one = tile.constant 1.0 : f32
  %max, %total, %folded = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init, %l = %none) -> (!rows, !s, !own) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %zero = tile.constant 0.0 : f32
    %some = tile.map select(%keep, %p, %zero) : !s
    %narrow = tile.map cast(%some) : tensor<4x16xf8E4M3FN>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    %own = attn.fold add(%p) : !own
    %less = tile.map mul(%l, %column) : !own
    %more = tile.map add(%less, %own) : !own
    scf.yield %new, %next, %more : !rows, !s, !own
  }
  %sum = tile.reduce add(%folded) <axis = 1> : !rows
  %divisor = tile.expand(%sum) <axis = 1> : tensor<4x1xf32>
  %out = tile.map div(%total, %divisor) : !s
  tile.store_box(%d, %out, %lo, %lo)
} loc("dropped":1:0)

// -----

// CHECK-LABEL: tile.kernel squared
// CHECK-NOT:  %shares
// REMARK: declined: the rounded weights are not just multiplied and summed
!s = tensor<4x16xf32>
!own = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel squared() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf8E4M3FN>, %floors: !rows, %init: !s, %none: !own, %lo: i32, %hi: i32, %by: i32, %keep: tensor<4x16xi1>):
  %one = tile.constant 1.0 : f32
  %max, %total, %folded = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init, %l = %none) -> (!rows, !s, !own) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xf8E4M3FN>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %product = tile.dot(%narrow, %v, %init) : !s
    %square = tile.map mul(%product, %product) : !s
    %next = tile.map add(%kept, %square) : !s
    %own = attn.fold add(%p) : !own
    %less = tile.map mul(%l, %column) : !own
    %more = tile.map add(%less, %own) : !own
    scf.yield %new, %next, %more : !rows, !s, !own
  }
  %sum = tile.reduce add(%folded) <axis = 1> : !rows
  %divisor = tile.expand(%sum) <axis = 1> : tensor<4x1xf32>
  %out = tile.map div(%total, %divisor) : !s
  tile.store_box(%d, %out, %lo, %lo)
} loc("squared":1:0)
