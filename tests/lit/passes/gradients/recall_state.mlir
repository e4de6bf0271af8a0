// RUN: attncc-opt %s -p 'attn-recall-state{inputs=0 outputs=1 axes=0}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The forward kernel notes how a sum ends. Its steps need nothing.
// CHECK-LABEL: tile.kernel sum({{.*}}grad.job = "forward"
// CHECK:      %y = scf.for
// CHECK:      grad.note(%y,
// CHECK-NOT:  "record"
// CHECK-LABEL: tile.kernel sum(
// CHECK:      %y = scf.for
// CHECK:      %[[END:.*]] = grad.recall(
// CHECK-NEXT: grad.stand_in(%[[END]], %y)
!t = tensor<4x8xf32>
tile.kernel sum() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %start = tile.load_box(%X, %row, %zero) : !t
  %y = scf.for %j = %zero to %n step %one iter_args(%state = %start) -> (!t) : i32 {
    %x = tile.load_box(%X, %j, %zero) : !t
    %next = tile.map add(%state, %x) : !t
    scf.yield %next : !t
  }
  %z = tile.map mul(%y, %y) : !t
  tile.store_box(%Y, %z, %row, %zero)
}

// -----

// Anything else that a loop carries is noted at each step.
// CHECK-LABEL: tile.kernel product({{.*}}grad.job = "record"
// CHECK:      scf.for
// CHECK:        grad.note(%state,
// CHECK-LABEL: tile.kernel product(
// CHECK:      scf.for
// CHECK:        %[[STATE:.*]] = grad.recall(
// CHECK-NEXT:   grad.stand_in(%[[STATE]], %state)
// REMARK: this loop carries more than sums
!t = tensor<4x8xf32>
tile.kernel product() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %start = tile.load_box(%X, %row, %zero) : !t
  %y = scf.for %j = %zero to %n step %one iter_args(%state = %start) -> (!t) : i32 {
    %x = tile.load_box(%X, %j, %zero) : !t
    %next = tile.map mul(%state, %x) : !t
    scf.yield %next : !t
  }
  %z = tile.map mul(%y, %y) : !t
  tile.store_box(%Y, %z, %row, %zero)
}

// -----

// The LSE does not depend on the maximum, so the loop is left with a plain sum.
// CHECK-LABEL: tile.kernel lse({{.*}}grad.job = "forward"
// CHECK:      grad.note(%lse,
// CHECK-NOT:  "search"
// CHECK-LABEL: tile.kernel lse(
// CHECK:      %lse = grad.recall(
// CHECK:      scf.for {{.*}} -> (tensor<4xf32>)
// CHECK-NOT:    tile.reduce max
// CHECK:        scf.yield %total :
// REMARK: the running maximum is replaced by its final value
!t = tensor<4x8xf32>
tile.kernel lse() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %nought = tile.constant 0.0 : f32
  %lowest = tile.constant -inf : f32
  %none = tile.broadcast(%nought) : tensor<4xf32>
  %least = tile.broadcast(%lowest) : tensor<4xf32>
  %m, %l = scf.for %j = %zero to %n step %one iter_args(%old = %least, %sum = %none) -> (tensor<4xf32>, tensor<4xf32>) : i32 {
    %s = tile.load_box(%X, %row, %j) : !t
    %peak = tile.reduce max(%s) <axis = 1> : tensor<4xf32>
    %new = tile.map max(%old, %peak) : tensor<4xf32>
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf32>
    %below = tile.map sub(%s, %column) : !t
    %p = tile.map exp2(%below) : !t
    %fall = tile.map sub(%old, %new) : tensor<4xf32>
    %alpha = tile.map exp2(%fall) : tensor<4xf32>
    %kept = tile.map mul(%sum, %alpha) : tensor<4xf32>
    %term = tile.reduce add(%p) <axis = 1> : tensor<4xf32>
    %total = tile.map add(%kept, %term) : tensor<4xf32>
    scf.yield %new, %total : tensor<4xf32>, tensor<4xf32>
  }
  %log = tile.map log2(%l) : tensor<4xf32>
  %y = tile.map add(%m, %log) : tensor<4xf32>
  %y_column = tile.expand(%y) <axis = 1> : tensor<4x1xf32>
  %y_tile = tile.broadcast(%y_column) : !t
  tile.store_box(%Y, %y_tile, %row, %zero)
}

// -----

// This output does. Another kernel finds the score that gets the maximum's cotangent.
// CHECK-LABEL: tile.kernel peak({{.*}}grad.job = "search"
// CHECK:      grad.note(%position
// CHECK-LABEL: tile.kernel peak(
// CHECK:      %position = grad.recall(
// CHECK:      %largest = scf.for
!t = tensor<4x8xf32>
tile.kernel peak() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %nought = tile.constant 0.0 : f32
  %lowest = tile.constant -inf : f32
  %none = tile.broadcast(%nought) : tensor<4xf32>
  %least = tile.broadcast(%lowest) : tensor<4xf32>
  %m, %l = scf.for %j = %zero to %n step %one iter_args(%old = %least, %sum = %none) -> (tensor<4xf32>, tensor<4xf32>) : i32 {
    %s = tile.load_box(%X, %row, %j) : !t
    %peak = tile.reduce max(%s) <axis = 1> : tensor<4xf32>
    %new = tile.map max(%old, %peak) : tensor<4xf32>
    %column = tile.expand(%new) <axis = 1> : tensor<4x1xf32>
    %below = tile.map sub(%s, %column) : !t
    %p = tile.map exp2(%below) : !t
    %fall = tile.map sub(%old, %new) : tensor<4xf32>
    %alpha = tile.map exp2(%fall) : tensor<4xf32>
    %kept = tile.map mul(%sum, %alpha) : tensor<4xf32>
    %term = tile.reduce add(%p) <axis = 1> : tensor<4xf32>
    %total = tile.map add(%kept, %term) : tensor<4xf32>
    scf.yield %new, %total : tensor<4xf32>, tensor<4xf32>
  }
  %log = tile.map log2(%l) : tensor<4xf32>
  %y = tile.map mul(%m, %log) : tensor<4xf32>
  %y_column = tile.expand(%y) <axis = 1> : tensor<4x1xf32>
  %y_tile = tile.broadcast(%y_column) : !t
  tile.store_box(%Y, %y_tile, %row, %zero)
}
