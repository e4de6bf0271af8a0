// RUN: attncc-opt %s -p attn-rescale-seldom --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Only a branch multiplies the sum. What is still owed is paid after the loop.
// CHECK-LABEL: tile.kernel wide
// CHECK:      %due = tile.map mul(%owed{{.*}}, %alpha)
// CHECK:      scf.if %pays
// CHECK:        tile.map mul(%acc,
// CHECK:      %product = tile.dot
// CHECK-NOT:  tile.map mul({{.*}}) : tensor<4x256xf32>
// CHECK:      tile.map fma(%product,
// CHECK:      %[[PAID:.*]] = tile.map mul(%total,
// CHECK-NEXT: tile.store_box(%out, %[[PAID]],
// REMARK: this sum is rescaled only once its maximum has moved far
!s = tensor<4x16xf32>
!acc = tensor<4x256xf32>
!rows = tensor<4xf32>
tile.kernel wide() {
^bb0(%d: !tile.descriptor<!s>, %out: !tile.descriptor<!acc>, %v: tensor<16x256xf8E4M3FN>, %floors: !rows, %init: !acc, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !acc
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !acc) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xf8E4M3FN>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !acc
    %product = tile.dot(%narrow, %v, %zeros) : !acc
    %scale = tile.map cast(%j) : f32
    %scaled = tile.map mul(%product, %scale) : !acc
    %next = tile.map add(%kept, %scaled) : !acc
    scf.yield %new, %next : !rows, !acc
  }
  tile.store_box(%out, %total, %lo, %lo)
} loc("wide":1:0)

// -----

// CHECK-LABEL: tile.kernel narrow
// CHECK-NOT:  %owed
// CHECK:      tile.map mul(%acc, %column)
!s = tensor<4x16xf32>
!acc = tensor<4x128xf32>
!rows = tensor<4xf32>
tile.kernel narrow() {
^bb0(%d: !tile.descriptor<!s>, %out: !tile.descriptor<!acc>, %v: tensor<16x128xf8E4M3FN>, %floors: !rows, %init: !acc, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !acc
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !acc) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xf8E4M3FN>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !acc
    %product = tile.dot(%narrow, %v, %zeros) : !acc
    %scale = tile.map cast(%j) : f32
    %scaled = tile.map mul(%product, %scale) : !acc
    %next = tile.map add(%kept, %scaled) : !acc
    scf.yield %new, %next : !rows, !acc
  }
  tile.store_box(%out, %total, %lo, %lo)
} loc("narrow":1:0)
