// RUN: attncc-opt %s -p attn-assign-roles,attn-plan-pipeline,attn-expand-pipeline,attn-interleave-matmuls \
// RUN:   --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p attn-assign-roles,attn-interleave-matmuls --split-input-file | filecheck %s --check-prefix=PLAIN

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

// Without a plan, each matmul is waited for where it stands.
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
// REMARK: attn-interleave-matmuls: the consumers take turns to issue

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

// A product that is only rounded on its way to the next matmul is packed at once.
// CHECK-LABEL: tile.kernel rounded
// CHECK:      %[[FIRST:.*]] = hw.mma_wait(
// CHECK-NEXT: pipe.release(%q_channel,
// CHECK-NEXT: %[[ROUNDED:.*]] = tile.map cast(%[[FIRST]])
// CHECK-NEXT: %[[PACKED:.*]] = hw.pin(%[[ROUNDED]])
// CHECK:      hw.mma(%[[PACKED]],
!q = tensor<128x64xf16>
!k = tensor<64x64xf16>
!s = tensor<128x64xf32>
tile.kernel rounded() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>):
  %zero = tile.constant 0 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %k = tile.load_box(%ks, %zero, %zero) : !k
  %first = tile.dot(%q, %k, %zeros) : !s
  %rounded = tile.map cast(%first) : !q
  %second = tile.dot(%rounded, %k, %zeros) : !s
  tile.store_box(%out, %second, %zero, %zero)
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
