// RUN: attncc-opt %s -p attn-find-softmax --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A maximum that is held down is no softmax's.
// CHECK-LABEL: tile.kernel ceiling
// CHECK-NOT:  attn.softmax
// REMARK: declined: the running maximum is not just the larger of itself and the largest score of each row
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel ceiling() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %held = tile.map min(%peak, %zero) : !rows
    %new = tile.map max(%m, %held) : !rows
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

// Four columns cannot be folded.
// CHECK-LABEL: tile.kernel narrow
// CHECK-NOT:  attn.softmax
// REMARK-NEXT: declined: this softmax is not along the rows of a matrix of 8 columns or more
!tile = tensor<4x4xf32>
!rows = tensor<4xf32>
tile.kernel narrow() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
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
    scf.yield %new, %next : !rows, !rows
  }
  %log = tile.map log2(%total) : !rows
  %lse = tile.map add(%max, %log) : !rows
  tile.store(%out, %lse)
}

// -----

// The op is for float32.
// CHECK-LABEL: tile.kernel halves
// CHECK-NOT:  attn.softmax
// REMARK-NEXT: declined: this softmax does not keep its scores and their maximum in float32
!tile = tensor<4x8xf16>
!rows = tensor<4xf16>
tile.kernel halves() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f16>>):
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f16
  %floors = tile.broadcast(%floor) : !rows
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %new = tile.map max(%m, %peak) : !rows
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf16>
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
