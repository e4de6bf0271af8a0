// RUN: attncc-opt %s -p attn-keep-in-units --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// An ordinary scale becomes the unit, and leaves the product a factor of 1. The unit is applied after the loop.
// CHECK-LABEL: tile.kernel scaled
// CHECK:      scf.for {{.*}} %[[OLD:unit\w*]] = %one, %[[ALL:ordinary\w*]] =
// CHECK:      %[[ORDINARY:ordinary\w*]] = tile.map and(%[[ALL]],
// CHECK:      %[[NEW:unit\w*]] = tile.map select(%[[ORDINARY]], %scale, %one)
// CHECK:      %rest = tile.map select(%[[ORDINARY]], %one, %scale)
// CHECK:      tile.map rcp(%[[NEW]])
// CHECK:      %conversion = tile.map mul(%alpha,
// CHECK:      tile.map mul(%product, %rest)
// CHECK:      %[[TOTAL:.*]] = tile.map mul(%total,
// CHECK-NEXT: tile.store_box(%out, %[[TOTAL]],
// REMARK: this sum is kept in units of its latest scale
!s = tensor<4x16xf32>
!acc = tensor<4x128xf32>
!rows = tensor<4xf32>
tile.kernel scaled() {
^bb0(%d: !tile.descriptor<!s>, %out: !tile.descriptor<!acc>, %v: tensor<16x128xf8E4M3FN>, %floors: !rows, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !acc
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %zeros) -> (!rows, !acc) : i32 {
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
} loc("scaled":1:0)

// -----

// Nothing bounds a sum that does not start at 0, so it could overflow in smaller units.
// CHECK-LABEL: tile.kernel continued
// CHECK-NOT:  %unit
// CHECK:      tile.map mul(%product, %scale)
!s = tensor<4x16xf32>
!acc = tensor<4x128xf32>
!rows = tensor<4xf32>
tile.kernel continued() {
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
}
