// RUN: attncc-opt %s -p attn-find-softmax --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The maximum cancels in the log-sum-exp, so it may go stale.
// CHECK-LABEL: tile.kernel log_sum_exp
// CHECK:      %[[ONE:.*]] = tile.constant 1.0 : f32
// CHECK:      %s = tile.load_box
// CHECK-NEXT: %new, %p, %alpha = attn.softmax(%s, %[[ONE]], %[[ONE]], %m) <stale>
// CHECK-NEXT: %sum = tile.reduce add(%p)
// CHECK-NEXT: %kept = tile.map mul(%l, %alpha)
// REMARK: attn-find-softmax: an online softmax, whose maximum may go stale
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel log_sum_exp() {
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

// A scale on the scores becomes the gain, and the kernel's own guard for rows at -inf goes.
// CHECK-LABEL: tile.kernel scaled_and_guarded
// CHECK:      %s = tile.load_box
// CHECK-NEXT: attn.softmax(%s, %scale, %{{.*}}, %m) <stale>
// CHECK-NOT:  select
// CHECK:      scf.yield
// REMARK-NEXT: an online softmax, whose maximum may go stale
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel scaled_and_guarded() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>, %scale: f32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %scaled = tile.map mul(%s, %scale) : !tile
    %peak = tile.reduce max(%scaled) <axis = 1> : !rows
    %new = tile.map max(%m, %peak) : !rows
    %empty = tile.map eq(%new, %floor) : tensor<4xi1>
    %safe = tile.map select(%empty, %zero, %new) : !rows
    %column = tile.expand(%safe) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%scaled, %column) : !tile
    %p = tile.map exp2(%shifted) : !tile
    %drop = tile.map sub(%m, %safe) : !rows
    %alpha = tile.map exp2(%drop) : !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    scf.yield %new, %next : !rows, !rows
  }
  %log = tile.map log2(%total) : !rows
  %lse = tile.map add(%max, %log) : !rows
  tile.store(%out, %lse)
} loc("scaled_and_guarded":1:0)

// -----

// A sink raises the maximum after the loop, and both maxima cancel.
// CHECK-LABEL: tile.kernel sink
// CHECK:      attn.softmax({{.*}}, %m) <stale>
// REMARK-NEXT: an online softmax, whose maximum may go stale
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel sink() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>, %sink: !rows):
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
  %top = tile.map max(%max, %sink) : !rows
  %fall = tile.map sub(%max, %top) : !rows
  %beta = tile.map exp2(%fall) : !rows
  %mass = tile.map mul(%total, %beta) : !rows
  %below = tile.map sub(%sink, %top) : !rows
  %weight = tile.map exp2(%below) : !rows
  %all = tile.map add(%mass, %weight) : !rows
  %share = tile.map div(%mass, %all) : !rows
  tile.store(%out, %share)
} loc("sink":1:0)

// -----

// A maximum that is written must be the true one.
// CHECK-LABEL: tile.kernel stored_maximum
// CHECK:      attn.softmax({{.*}}, %m) : tensor
// REMARK-NEXT: declined: the maximum, or a sum that is relative to it, is needed as it is
// REMARK-NEXT: an online softmax, whose maximum must be exact
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel stored_maximum() {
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
  tile.store(%out, %max)
  tile.store(%out, %total)
}

// -----

// The weights are powers of 2, so the maximum does not cancel against a natural logarithm.
// CHECK-LABEL: tile.kernel wrong_base
// CHECK:      attn.softmax({{.*}}, %m) : tensor
// REMARK-NEXT: declined: this `add` would give another result from another maximum
// REMARK-NEXT: an online softmax, whose maximum must be exact
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel wrong_base() {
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
  %log = tile.map log(%total) : !rows
  %lse = tile.map add(%max, %log) : !rows
  tile.store(%out, %lse)
} loc("wrong_base":1:0)

// -----

// A branch that replaces the maximum but keeps the sum leaves nothing to cancel.
// CHECK-LABEL: tile.kernel torn_apart
// CHECK:      attn.softmax({{.*}}, %m) : tensor
// REMARK-NEXT: declined: the maximum and the sums do not stay together
// REMARK-NEXT: an online softmax, whose maximum must be exact
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel torn_apart() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>, %reset: i1):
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
  %top, %mass = scf.if %reset -> (!rows, !rows) {
    scf.yield %zeros, %total : !rows, !rows
  } else {
    scf.yield %max, %total : !rows, !rows
  }
  %log = tile.map log2(%mass) : !rows
  %lse = tile.map add(%top, %log) : !rows
  tile.store(%out, %lse)
} loc("torn_apart":1:0)

// -----

// Weights that are relative to the previous maximum are something else.
// CHECK-LABEL: tile.kernel lagging_weights
// CHECK-NOT:  attn.softmax
// CHECK:      %p = tile.map
// REMARK-NEXT: declined: the weights and the rescaling are not both exponentials relative to this maximum
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel lagging_weights() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %floor = tile.constant -inf : f32
  %floors = tile.broadcast(%floor) : !rows
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %new = tile.map max(%m, %peak) : !rows
    %column = tile.expand(%m) <axis = 1> : tensor<4x1xf32>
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

// From a finite maximum, a negative scale inside the exponentials would be well defined, and no softmax.
// CHECK-LABEL: tile.kernel unknown_sign
// CHECK-NOT:  attn.softmax
// CHECK:      %p = tile.map
// REMARK-NEXT: declined: the scale inside the exponentials may not be positive, or changes between steps
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel unknown_sign() {
^bb0(%d: !tile.descriptor<!tile>, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>, %unit: f32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !rows
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %zeros, %l = %zeros) -> (!rows, !rows) : i32 {
    %s = tile.load_box(%d, %j, %j) : !tile
    %peak = tile.reduce max(%s) <axis = 1> : !rows
    %new = tile.map max(%m, %peak) : !rows
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf32>
    %shifted = tile.map sub(%s, %column) : !tile
    %exponent = tile.map mul(%shifted, %unit) : !tile
    %p = tile.map exp2(%exponent) : !tile
    %drop = tile.map sub(%m, %new) : !rows
    %fall = tile.map mul(%drop, %unit) : !rows
    %alpha = tile.map exp2(%fall) : !rows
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

// Weights that are written show the maximum of each step.
// CHECK-LABEL: tile.kernel stored_weights
// CHECK-NOT:  attn.softmax
// CHECK:      %p = tile.map
// REMARK-NEXT: declined: a value that depends on the running maximum is written inside the loop
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel stored_weights() {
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
    tile.store_box(%d, %p, %j, %j)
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

// A sum of squares does not scale as the weights do.
// CHECK-LABEL: tile.kernel squared_weights
// CHECK-NOT:  attn.softmax
// CHECK:      %p = tile.map
// REMARK-NEXT: declined: a carried value is not a rescaled sum that is linear in the weights
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel squared_weights() {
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
    %squares = tile.map mul(%p, %p) : !tile
    %sum = tile.reduce add(%squares) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    scf.yield %new, %next : !rows, !rows
  }
  %log = tile.map log2(%total) : !rows
  %lse = tile.map add(%max, %log) : !rows
  tile.store(%out, %lse)
}
