// RUN: attncc-opt %s -p 'attn-assign-roles{consumers=1},attn-plan-pipeline' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Nothing in a step needs its second matmul, so that is issued late, with the first of the next step.
// CHECK-LABEL: tile.kernel late
// CHECK:      %s = tile.dot({{.*}}) <batch = 0> :
// CHECK:      %next = tile.dot({{.*}}) <batch = 0, late> :
// REMARK: attn-plan-pipeline: this matmul runs under the next step's vector work
// REMARK-NEXT: a step issues [line 1, line 1 of the step before]
!q = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<64x16xf32>
tile.kernel late() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %e = tile.map exp2(%s) : !s
    %p = tile.map cast(%e) : !q
    %v = tile.load_box(%ks, %j, %one) : !k
    %next = tile.dot(%p, %v, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("late":1:0)

// -----

// Two steps' tiles would not fit in registers, so each matmul is a batch of its own step.
// CHECK-LABEL: tile.kernel tight
// CHECK:      %s = tile.dot({{.*}}) <batch = 0> :
// CHECK:      %next = tile.dot({{.*}}) <batch = 1> :
// REMARK: declined: this matmul stays in its own step, since two steps would take 320 registers, and there are 224
// REMARK-NEXT: a step issues [line 1], then [line 1]
!q = tensor<64x256xf16>
!k = tensor<256x256xf16>
!s = tensor<64x256xf32>
tile.kernel tight() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %e = tile.map exp2(%s) : !s
    %p = tile.map cast(%e) : !q
    %v = tile.load_box(%ks, %j, %one) : !k
    %next = tile.dot(%p, %v, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("tight":1:0)

// -----

// Nothing but the next step reads the sum, so no step waits for its own matmul.
// CHECK-LABEL: tile.kernel accumulates
// CHECK:      %next = tile.dot({{.*}}) <batch = 0, overhangs> :
// REMARK: each step's matmuls run while the next step's are issued
!q = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<64x16xf32>
tile.kernel accumulates() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %next = tile.dot(%q, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("accumulates":1:0)

// -----

// The first matmul needs the previous step's second.
// CHECK-LABEL: tile.kernel recurrent
// CHECK-NOT:  late
// CHECK:      pipe.role producer()
// REMARK: attn-plan-pipeline: declined: no matmul of a step can start before those of the previous step have finished
!q = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<64x16xf32>
tile.kernel recurrent() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %acc) : !s
    %e = tile.map exp2(%s) : !s
    %p = tile.map cast(%e) : !q
    %v = tile.load_box(%ks, %j, %one) : !k
    %next = tile.dot(%p, %v, %zeros) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("recurrent":1:0)

// -----

// Expansion relies on `attn-count-loops`.
// CHECK-LABEL: tile.kernel uncounted
// CHECK-NOT:  late
// CHECK:      pipe.role producer()
// REMARK: attn-plan-pipeline: declined: the loop does not count from 0 in steps of 1
!q = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<64x16xf32>
tile.kernel uncounted() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %one to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %e = tile.map exp2(%s) : !s
    %p = tile.map cast(%e) : !q
    %v = tile.load_box(%ks, %j, %one) : !k
    %next = tile.dot(%p, %v, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("uncounted":1:0)

// -----

// A matmul that may not run cannot be delayed.
// CHECK-LABEL: tile.kernel branch
// CHECK-NOT:  late
// CHECK:      pipe.role producer()
// REMARK: attn-plan-pipeline: declined: the loop holds another loop, or a branch that loads or multiplies
!q = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<64x16xf32>
tile.kernel branch() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32, %wanted: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %e = tile.map exp2(%s) : !s
    %p = tile.map cast(%e) : !q
    %next = scf.if %wanted -> (!s) {
      %more = tile.dot(%p, %k, %acc) : !s
      scf.yield %more : !s
    } else {
      scf.yield %s : !s
    }
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("branch":1:0)

// -----

// A step reads what the previous one stored after its last matmul.
// CHECK-LABEL: tile.kernel through_memory
// CHECK-NOT:  late
// CHECK:      pipe.role producer()
// REMARK: attn-plan-pipeline: declined: the loop writes what it reads, so its steps do not overlap
!q = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<64x16xf32>
tile.kernel through_memory() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32, %state: !tile.ptr<f32>, %mask: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %shift = tile.load(%state, %mask, %nothing) : f32
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %shifted = tile.map add(%s, %shift) : !s
    %e = tile.map exp2(%shifted) : !s
    %p = tile.map cast(%e) : !q
    %v = tile.load_box(%ks, %j, %one) : !k
    %next = tile.dot(%p, %v, %acc) : !s
    %sums = tile.reduce add(%next) <axis = 1> : tensor<64xf32>
    %sum = tile.reduce add(%sums) <axis = 0> : f32
    tile.store(%state, %sum)
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("through_memory":1:0)

// -----

// A consumer that waited for the other in the middle of a step could hold the turn that the other needs.
// CHECK-LABEL: tile.kernel meeting
// CHECK-NOT:  late
// CHECK:      pipe.role producer()
// REMARK: attn-plan-pipeline: declined: the consumers wait for each other here, so the steps do not overlap
!q = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<64x16xf32>
tile.kernel meeting() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %e = tile.map exp2(%s) : !s
    pipe.meet() <consumers = 1>
    %p = tile.map cast(%e) : !q
    %next = tile.dot(%p, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("meeting":1:0)
