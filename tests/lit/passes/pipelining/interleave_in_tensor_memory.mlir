// RUN: attncc-opt %s -p 'attn-pair-programs,attn-assign-roles{arch=sm100},attn-plan-pipeline{arch=sm100},attn-expand-pipeline,attn-interleave-matmuls' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Two programs' scores and accumulators fill tensor memory, so each takes its weights before it makes new scores.
// CHECK-LABEL: tile.kernel in_turn
// CHECK-NOT:  ahead
// CHECK:      pipe.role mma()
// CHECK:        pipe.publish(%s_channel)
// CHECK:        pipe.publish(%s_channel_1)
// CHECK:        scf.for
// CHECK:          pipe.publish(%next_channel)
// CHECK:          pipe.publish(%s_channel)
// CHECK:          pipe.publish(%next_channel_1)
// CHECK:          pipe.publish(%s_channel_1)
// CHECK:          scf.yield
// CHECK:        pipe.publish(%next_channel)
// CHECK:      pipe.role epilogue()
// REMARK: attn-plan-pipeline: this matmul is issued a step late, and the chains take turns
!q = tensor<128x128xf16>
!k = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel in_turn() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %vs: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %factor = tile.reduce max(%s) <axis = 1> : tensor<128xf32>
    %alpha = tile.expand(%factor) <axis = 1> : tensor<128x1xf32>
    %p = tile.map cast(%s) : !q
    %v = tile.load_box(%vs, %j, %zero) : !k
    %scaled = tile.map mul(%acc, %alpha) : !s
    %next = tile.dot(%p, %v, %scaled) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("in_turn":1:0)

// -----

// With room for both, the scores go ahead.
// CHECK-LABEL: tile.kernel ahead
// CHECK:      %s_channel = pipe.channel() <ahead,
// CHECK:      pipe.role mma()
// CHECK:        scf.for
// CHECK:          pipe.publish(%s_channel)
// CHECK:          pipe.publish(%next_channel)
// CHECK:          pipe.publish(%s_channel_1)
// CHECK:          pipe.publish(%next_channel_1)
// CHECK:          scf.yield
// REMARK: attn-plan-pipeline: this matmul runs under the next step's vector work
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel ahead() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %vs: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %factor = tile.reduce max(%s) <axis = 1> : tensor<128xf32>
    %alpha = tile.expand(%factor) <axis = 1> : tensor<128x1xf32>
    %p = tile.map cast(%s) : !q
    %v = tile.load_box(%vs, %j, %zero) : !k
    %scaled = tile.map mul(%acc, %alpha) : !s
    %next = tile.dot(%p, %v, %scaled) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("ahead":1:0)

// -----

// Both matmuls read one slot, which is held until the late one has been issued.
// CHECK-LABEL: tile.kernel same_tile
// CHECK:      %k_channel = pipe.channel() <held = 2,
// CHECK:      pipe.role mma()
// CHECK:        pipe.multiply
// CHECK:        scf.for
// CHECK:          pipe.publish(%s_channel)
// CHECK:          pipe.publish(%next_channel)
// CHECK:          scf.yield
// REMARK: attn-plan-pipeline: this matmul runs under the next step's vector work
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel same_tile() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %vs: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %factor = tile.reduce max(%s) <axis = 1> : tensor<128xf32>
    %alpha = tile.expand(%factor) <axis = 1> : tensor<128x1xf32>
    %p = tile.map cast(%s) : !q
    %scaled = tile.map mul(%acc, %alpha) : !s
    %next = tile.dot(%p, %k, %scaled) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("same_tile":1:0)

// -----

// With one step no loop is left, but its scores were planned to go ahead, and so still share no columns.
// CHECK-LABEL: tile.kernel one_step
// CHECK:      %s_channel = pipe.channel() <ahead,
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel one_step() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %vs: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %one step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %factor = tile.reduce max(%s) <axis = 1> : tensor<128xf32>
    %alpha = tile.expand(%factor) <axis = 1> : tensor<128x1xf32>
    %p = tile.map cast(%s) : !q
    %v = tile.load_box(%vs, %j, %zero) : !k
    %scaled = tile.map mul(%acc, %alpha) : !s
    %next = tile.dot(%p, %v, %scaled) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("one_step":1:0)

