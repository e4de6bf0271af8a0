// RUN: attncc-opt %s -p attn-defer-scales --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The sum is converted to each step's unit, the matmul adds to it, and the last unit is applied after the loop.
// CHECK-LABEL: tile.kernel in_units
// CHECK:      scf.for {{.*}} iter_args(%acc = %zeros, %[[OLD:unit[_0-9]*]] = %{{.*}}, %reach
// CHECK:        tile.reduce max
// CHECK:        %[[WANTED:.*]] = tile.map select(%adds, %s, %[[OLD]])
// CHECK:        %[[NEW:unit[_0-9]*]] = tile.map select(%{{.*}}, %{{.*}}, %[[WANTED]])
// CHECK:        tile.map div(%[[OLD]], %[[NEW]])
// CHECK:        %[[CONVERTED:.*]] = tile.map mul(%acc,
// CHECK-NEXT:   %[[SUM:.*]] = tile.dot(%x, %x, %[[CONVERTED]])
// CHECK-NEXT:   scf.yield %[[SUM]], %[[NEW]], %reach
// CHECK:      %[[OUT:.*]] = tile.map mul_rn(%total,
// CHECK-NEXT: tile.store_box(%out, %[[OUT]],
// REMARK: this sum is kept in units of its latest scale
!sum = tensor<32x32xf32>
!x = tensor<32x32xf8E4M3FN>
tile.kernel in_units() {
^bb0(%in: !tile.descriptor<!x>, %out: !tile.descriptor<!sum>, %lo: i32, %hi: i32, %by: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !sum
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %zeros) -> (!sum) : i32 {
    %x = tile.load_box(%in, %j, %j) : !x
    %s = tile.map cast(%j) : f32
    %product = tile.dot(%x, %x, %zeros) : !sum
    %scaled = tile.map mul(%product, %s) : !sum
    %next = tile.map add(%acc, %scaled) : !sum
    scf.yield %next : !sum
  }
  tile.store_box(%out, %total, %lo, %lo)
} loc("in_units":1:0)

// -----

// A softmax's scores tell which rows have weights, so the conversion does not wait for the exponentials.
// CHECK-LABEL: tile.kernel softmax
// CHECK:      attn.fold max(%scores)
// CHECK-NOT:  (%p)
// CHECK:      %conversion =
// CHECK:      %[[CONVERTED:.*]] = tile.map mul(%acc,
// CHECK-NEXT: tile.dot(%p, %x, %[[CONVERTED]])
// REMARK-NEXT: this sum is kept in units of its latest scale
!sum = tensor<32x32xf32>
!x = tensor<32x32xf8E4M3FN>
tile.kernel softmax() {
^bb0(%in: !tile.descriptor<!x>, %out: !tile.descriptor<!sum>, %lo: i32, %hi: i32, %by: i32, %k: f32, %floors: tensor<32xf32>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !sum
  %total, %maximum = scf.for %j = %lo to %hi step %by iter_args(%acc = %zeros, %m = %floors) -> (!sum, tensor<32xf32>) : i32 {
    %x = tile.load_box(%in, %j, %j) : !x
    %s = tile.map cast(%j) : f32
    %scores = tile.dot(%x, %x, %zeros) : !sum
    %raised, %weights, %alpha = attn.softmax(%scores, %k, %k, %m) <stale> : tensor<32xf32>, !sum, tensor<32xf32>
    %p = tile.map cast(%weights) : !x
    %column = tile.expand(%alpha) <axis = 1> : tensor<32x1xf32>
    %kept = tile.map mul(%acc, %column) : !sum
    %product = tile.dot(%p, %x, %zeros) : !sum
    %scaled = tile.map mul(%product, %s) : !sum
    %next = tile.map add(%kept, %scaled) : !sum
    scf.yield %next, %raised : !sum, tensor<32xf32>
  }
  tile.store_box(%out, %total, %lo, %lo)
} loc("softmax":1:0)

// -----

// In a small unit the start could overflow.
// CHECK-LABEL: tile.kernel other_start
// CHECK:      %scaled = tile.map mul(%product, %s)
// REMARK-NEXT: declined: this product is scaled in every step: its sum does not start at 0
!sum = tensor<32x32xf32>
!x = tensor<32x32xf8E4M3FN>
tile.kernel other_start() {
^bb0(%in: !tile.descriptor<!x>, %out: !tile.descriptor<!sum>, %lo: i32, %hi: i32, %by: i32, %start: !sum):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !sum
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %start) -> (!sum) : i32 {
    %x = tile.load_box(%in, %j, %j) : !x
    %s = tile.map cast(%j) : f32
    %product = tile.dot(%x, %x, %zeros) : !sum
    %scaled = tile.map mul(%product, %s) : !sum
    %next = tile.map add(%acc, %scaled) : !sum
    scf.yield %next : !sum
  }
  tile.store_box(%out, %total, %lo, %lo)
} loc("other_start":1:0)

// -----

// A unit serves a whole row.
// CHECK-LABEL: tile.kernel by_column
// CHECK:      %scaled = tile.map mul(%product, %s)
// REMARK-NEXT: declined: this product is scaled in every step: a factor differs within a row
!sum = tensor<32x32xf32>
!x = tensor<32x32xf8E4M3FN>
tile.kernel by_column() {
^bb0(%in: !tile.descriptor<!x>, %out: !tile.descriptor<!sum>, %lo: i32, %hi: i32, %by: i32, %s: tensor<1x32xf32>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !sum
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %zeros) -> (!sum) : i32 {
    %x = tile.load_box(%in, %j, %j) : !x
    %product = tile.dot(%x, %x, %zeros) : !sum
    %scaled = tile.map mul(%product, %s) : !sum
    %next = tile.map add(%acc, %scaled) : !sum
    scf.yield %next : !sum
  }
  tile.store_box(%out, %total, %lo, %lo)
} loc("by_column":1:0)

// -----

// Nothing bounds another term.
// CHECK-LABEL: tile.kernel other_terms
// CHECK:      %scaled = tile.map mul(%product, %s)
// REMARK-NEXT: declined: this product is scaled in every step: its sum has other terms
!sum = tensor<32x32xf32>
!x = tensor<32x32xf8E4M3FN>
tile.kernel other_terms() {
^bb0(%in: !tile.descriptor<!x>, %out: !tile.descriptor<!sum>, %lo: i32, %hi: i32, %by: i32, %term: !sum):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !sum
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %zeros) -> (!sum) : i32 {
    %x = tile.load_box(%in, %j, %j) : !x
    %s = tile.map cast(%j) : f32
    %product = tile.dot(%x, %x, %zeros) : !sum
    %scaled = tile.map mul(%product, %s) : !sum
    %some = tile.map add(%acc, %scaled) : !sum
    %next = tile.map add(%some, %term) : !sum
    scf.yield %next : !sum
  }
  tile.store_box(%out, %total, %lo, %lo)
} loc("other_terms":1:0)

// -----

// The product would have to be computed twice.
// CHECK-LABEL: tile.kernel also_stored
// CHECK:      %scaled = tile.map mul(%product, %s)
// REMARK-NEXT: declined: this product is scaled in every step: it is also used by itself
!sum = tensor<32x32xf32>
!x = tensor<32x32xf8E4M3FN>
tile.kernel also_stored() {
^bb0(%in: !tile.descriptor<!x>, %out: !tile.descriptor<!sum>, %lo: i32, %hi: i32, %by: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !sum
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %zeros) -> (!sum) : i32 {
    %x = tile.load_box(%in, %j, %j) : !x
    %s = tile.map cast(%j) : f32
    %product = tile.dot(%x, %x, %zeros) : !sum
    tile.store_box(%out, %product, %j, %j)
    %scaled = tile.map mul(%product, %s) : !sum
    %next = tile.map add(%acc, %scaled) : !sum
    scf.yield %next : !sum
  }
  tile.store_box(%out, %total, %lo, %lo)
} loc("also_stored":1:0)

// -----

// A product of bf16 has the range of float32, which leaves none for a unit.
// CHECK-LABEL: tile.kernel sixteen_bits
// CHECK:      %scaled = tile.map mul(%product, %s)
!sum = tensor<32x32xf32>
!x = tensor<32x32xbf16>
tile.kernel sixteen_bits() {
^bb0(%in: !tile.descriptor<!x>, %out: !tile.descriptor<!sum>, %lo: i32, %hi: i32, %by: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !sum
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %zeros) -> (!sum) : i32 {
    %x = tile.load_box(%in, %j, %j) : !x
    %s = tile.map cast(%j) : f32
    %product = tile.dot(%x, %x, %zeros) : !sum
    %scaled = tile.map mul(%product, %s) : !sum
    %next = tile.map add(%acc, %scaled) : !sum
    scf.yield %next : !sum
  }
  tile.store_box(%out, %total, %lo, %lo)
} loc("sixteen_bits":1:0)
