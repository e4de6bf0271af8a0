// RUN: attncc-opt %s -p 'attn-pair-programs' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Neighbours stream the same keys. The last pair of an odd grid has one program.
// CHECK-LABEL: tile.kernel same_keys
// CHECK:      %first = tile.map mul(
// CHECK:      %[[COUNT:.*]] = tile.map min(
// CHECK:      scf.for %part = %{{.*}} to %[[COUNT]]
// CHECK:        %[[OWN:.*]] = tile.map add(%first, %part)
// CHECK:        tile.load_box(%qs, %[[OWN]],
// CHECK:      tile.pair = 0
// REMARK: attn-pair-programs: a CTA runs two programs along grid axis 0, which share 2048 bytes a step
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel same_keys() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %next = tile.dot(%q, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("same_keys":1:0)

// -----

// Each program counts down from its own diagonal. Once the steps are shifted, the address depends on the step alone.
// CHECK-LABEL: tile.kernel shifted
// CHECK:      scf.for %part
// CHECK:        scf.for %[[STEP:.*]] = %shift to
// CHECK-NEXT:     %[[ROW:.*]] = tile.map mul(%[[STEP]],
// CHECK-NEXT:     tile.load_box(%ks, %[[ROW]],
// REMARK-NEXT: a CTA runs two programs along grid axis 0
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel shifted() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %m step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %row = tile.map sub(%m, %j) : i32
    %k = tile.load_box(%ks, %row, %zero) : !k
    %next = tile.dot(%q, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("shifted":1:0)

// -----

// CHECK-LABEL: tile.kernel many_rows
// CHECK:      scf.for %part
// CHECK:        tile.dot({{.*}}) : tensor<128x32xf32>
// CHECK:      tile.pair = -1
// REMARK-NEXT: the rows are cut into a pair of programs
!q = tensor<256x32xf16>
!k = tensor<32x32xf16>
!s = tensor<256x32xf32>
tile.kernel many_rows() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %next = tile.dot(%q, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("many_rows":1:0)

// -----

// CHECK-LABEL: tile.kernel own_keys
// CHECK-NOT:  tile.pair
// REMARK-NEXT: declined: a CTA runs one program, since no two are known to stream the same tiles
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel own_keys() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %m) : !k
    %next = tile.dot(%q, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("own_keys":1:0)

// -----

// CHECK-LABEL: tile.kernel few_rows
// CHECK-NOT:  tile.pair
// REMARK-NEXT: declined: a CTA runs one program, since not all matmuls have 128 rows
!q = tensor<64x32xf16>
!k = tensor<32x32xf16>
!s = tensor<64x32xf32>
tile.kernel few_rows() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %next = tile.dot(%q, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("few_rows":1:0)

// -----

// CHECK-LABEL: tile.kernel strided
// CHECK-NOT:  tile.pair
// REMARK-NEXT: declined: two programs cannot take this loop in lockstep
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel strided() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32, %by: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %by iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %next = tile.dot(%q, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("strided":1:0)
