// RUN: attncc-opt %s -p attn-assign-roles,attn-interleave-matmuls --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p 'attn-assign-roles,attn-interleave-matmuls{rotate=false}' --split-input-file \
// RUN:   | filecheck %s --check-prefix=PLAIN

// A step's first matmul is issued with the previous step's second, which then runs under the exponentials.
// The producer sends each v a step late to match. A single consumer has nobody to take turns with.
// CHECK-LABEL: tile.kernel rotated
// CHECK:      pipe.role consumer0()
// CHECK:        scf.if
// CHECK:          hw.mma(%q,
// CHECK:          tile.map exp2
// CHECK:          scf.for
// CHECK-NOT:        hw.await_turn
// CHECK:            %[[K:.*]] = pipe.get(%k_channel)
// CHECK-NEXT:       %[[S:.*]] = hw.mma(%q, %[[K]],
// CHECK-NEXT:       %[[V:.*]] = pipe.get(%v_channel)
// CHECK-NEXT:       %[[ACC:.*]] = hw.mma(%[[P:.*]], %[[V]],
// CHECK-NEXT:       hw.mma_wait(%[[S]]) <pending = 1>
// CHECK-NEXT:       pipe.release(%k_channel, %[[K]])
// CHECK:            tile.map exp2
// CHECK:            hw.mma_wait(%[[ACC]], %[[P]]) <pending = 0>
// CHECK-NEXT:       pipe.release(%v_channel, %[[V]])
// CHECK-NEXT:       hw.pin
// CHECK:          }
// CHECK-NEXT:     pipe.get(%v_channel)
// CHECK-NEXT:     hw.mma(
// CHECK:      pipe.role producer()
// CHECK:        pipe.put_box(%k_channel,
// CHECK:        scf.for %[[J:\w+]] =
// CHECK-NEXT:     %[[BEFORE:.*]] = tile.map sub(%[[J]],
// CHECK-NEXT:     pipe.put_box(%k_channel, %ks, %[[J]],
// CHECK-NEXT:     pipe.put_box(%v_channel, %ks, %[[BEFORE]],
// CHECK-NEXT:   }
// CHECK:        pipe.put_box(%v_channel,
// REMARK: attn-interleave-matmuls: this matmul runs under the next step's vector work{{$}}

// PLAIN-LABEL: tile.kernel rotated
// PLAIN-NOT:   {{scf.if|<pending = 1>}}
// PLAIN:       hw.mma_wait({{.*}}) <pending = 0>
// PLAIN-NOT:   {{scf.if|<pending = 1>}}
// PLAIN:       pipe.role producer()
!q = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<64x16xf32>
tile.kernel rotated() {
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
} loc("rotated":1:0)

// -----

// Two consumers issue in turn. The second gives the first turn, and the first takes the one that is left over.
// CHECK-LABEL: tile.kernel turns
// CHECK:      pipe.role consumer0()
// CHECK:          hw.await_turn() <consumer = 0>
// CHECK-NEXT:     hw.mma(
// CHECK:          hw.mma(
// CHECK-NEXT:     hw.give_turn() <consumer = 1>
// CHECK-NEXT:     hw.mma_wait({{.*}}) <pending = 1>
// CHECK:        tile.store_box
// CHECK-NEXT:   hw.await_turn() <consumer = 0>
// CHECK:      pipe.role consumer1()
// CHECK-NEXT:   hw.give_turn() <consumer = 0>
// CHECK:          hw.await_turn() <consumer = 1>
// CHECK:          hw.give_turn() <consumer = 0>
// REMARK: this matmul runs under the next step's vector work, and the consumers take turns

// PLAIN-LABEL: tile.kernel turns
// PLAIN-NOT:   _turn
// PLAIN:       pipe.role producer()
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel turns() {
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
} loc("turns":1:0)

// -----

// A piece of a wide tile is exponentiated in a block of its own, so that the wait cannot be hoisted above it.
// CHECK-LABEL: tile.kernel wide
// CHECK:      %[[S:.*]] = hw.mma_wait({{.*}}) <pending = 1>
// CHECK:      %[[PIECE:.*]] = tile.piece(%[[S]]) <index = 0>
// CHECK-NEXT: %[[STARTED:.*]] = tile.map exp2(%[[PIECE]])
// CHECK-NEXT: hw.pin(%[[STARTED]])
// CHECK:      hw.split_block()
// CHECK:      hw.mma_wait({{.*}}) <pending = 0>
!q = tensor<64x64xf16>
!k = tensor<64x64xf16>
!s = tensor<64x64xf32>
tile.kernel wide() {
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
}

// -----

// A loop that only accumulates carries a future, and holds each tile until the next matmul has been issued.
// CHECK-LABEL: tile.kernel accumulates
// CHECK:      %k_channel = pipe.channel() <held = 2,
// CHECK:      scf.for {{.*}}!hw.future
// CHECK-NEXT:   %[[K:.*]] = pipe.get(%k_channel)
// CHECK-NEXT:   %[[ACC:.*]] = hw.mma(%q, %[[K]],
// CHECK-NEXT:   hw.mma_wait(%[[ACC]]) <pending = 1> : !hw.future
// CHECK-NEXT:   pipe.release(%k_channel,
// CHECK:      hw.mma_wait({{.*}}) <pending = 0> : tensor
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
// CHECK:      pipe.role consumer0()
// CHECK-NOT:    <pending = 1>
// CHECK:        %s = hw.mma(
// CHECK-NEXT:   hw.mma_wait(%s{{.*}}) <pending = 0>
// CHECK-NOT:    <pending = 1>
// CHECK:      pipe.role producer()
// REMARK: attn-interleave-matmuls: declined: no matmul of a step can start before those of the previous step have finished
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

// Rotation relies on `attn-count-loops`.
// CHECK-LABEL: tile.kernel uncounted
// CHECK:      pipe.role consumer0()
// CHECK-NOT:    <pending = 1>
// CHECK:        %s = hw.mma(
// CHECK-NEXT:   hw.mma_wait(%s{{.*}}) <pending = 0>
// CHECK-NOT:    <pending = 1>
// CHECK:      pipe.role producer()
// REMARK: attn-interleave-matmuls: declined: the loop does not count from 0 in steps of 1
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
// CHECK:      pipe.role consumer0()
// CHECK-NOT:    <pending = 1>
// CHECK:        %s = hw.mma(
// CHECK-NEXT:   hw.mma_wait(%s{{.*}}) <pending = 0>
// CHECK-NOT:    <pending = 1>
// CHECK:      pipe.role producer()
// REMARK: attn-interleave-matmuls: declined: the loop holds another loop, or a branch that loads or multiplies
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
// CHECK:      pipe.role consumer0()
// CHECK-NOT:    <pending = 1>
// CHECK:        %s = hw.mma(
// CHECK-NEXT:   hw.mma_wait(%s{{.*}}) <pending = 0>
// CHECK-NOT:    <pending = 1>
// CHECK:      pipe.role producer()
// REMARK: attn-interleave-matmuls: declined: the loop writes what it reads, so its steps do not overlap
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
