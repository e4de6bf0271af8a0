// RUN: attncc-opt %s -p attn-assign-roles --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p attn-assign-roles,attn-plan-pipeline,attn-expand-pipeline,attn-interleave-matmuls --split-input-file | filecheck %s --check-prefix=STEP
// RUN: attncc-opt %s -p attn-assign-roles,attn-plan-pipeline,attn-expand-pipeline,attn-interleave-matmuls,attn-assign-layouts,attn-insert-barriers \
// RUN:   --split-input-file | filecheck %s --check-prefix=RING
// RUN: attncc-opt %s -p 'attn-assign-roles,attn-plan-pipeline,attn-expand-pipeline,attn-interleave-matmuls{ping_pong=false},attn-assign-layouts,attn-insert-barriers' \
// RUN:   --split-input-file | filecheck %s --check-prefix=NO-TURNS

// dQ has too few rows to split, so it is cut by columns, and needs the dS of both consumers. k is cut both ways, and
// loaded once. The epilogue role adds dQ to memory.
// CHECK-LABEL: tile.kernel backward
// CHECK:      %k_channel = pipe.channel() <held = 1, readers = 2> : !pipe.channel<tensor<128x128xf16>>
// CHECK:      %ds_channel = pipe.channel() <held = 1, readers = 2> : !pipe.channel<tensor<128x64xf16>>
// CHECK:      pipe.role consumer1()
// CHECK:        tile.dot(%[[K:k_\d+]], {{.*}}) <part = 1, transpose_b> : tensor<64x64xf32>
// CHECK:        pipe.put(%ds_channel, {{.*}}) <part = 1>
// CHECK:        %[[DS:.*]] = pipe.get(%ds_channel)
// CHECK-NEXT:   %[[DQ:.*]] = tile.dot(%[[DS]], %[[K]], {{.*}}) <part = 1, transpose_a> : tensor<64x64xf32>
// CHECK:        pipe.put(%dq_channel_1, %[[DQ]])
// CHECK:      pipe.role epilogue() <warps = 1>
// CHECK:        %[[FIRST:.*]] = pipe.get(%dq_channel)
// CHECK-NEXT:   pipe.send add(%[[FIRST]],
// CHECK:        %[[SECOND:.*]] = pipe.get(%dq_channel_1)
// CHECK-NEXT:   pipe.send add(%[[SECOND]],
// REMARK:     the epilogue role adds this to memory
// REMARK:     the consumers hand each other their parts of an operand

// The matmuls go in two batches, a turn each, and nothing blocks during a turn. Consumer 0's dQ is the previous step's,
// so its first step and its last dQ are peeled. dQ comes first, and is put while dK runs.
// STEP-LABEL: tile.kernel backward
// STEP:       %ds_channel = pipe.channel() <held = 2, in_turn, readers = 2>
// STEP:       hw.give_turn() <consumer = 1>
// STEP:       pipe.put(%ds_channel,
// STEP:       hw.give_turn() <consumer = 1>
// STEP:       scf.for
// STEP:         hw.await_turn() <consumer = 0>
// STEP-NEXT:    hw.mma({{.*}}) <part = 0, transpose_b>
// STEP-NEXT:    hw.give_turn() <consumer = 1>
// STEP:         %[[OLD:.*]] = pipe.get(%ds_channel)
// STEP:         pipe.put(%ds_channel, %[[NEW:.*]]) <part = 0>
// STEP-NEXT:    hw.await_turn() <consumer = 0>
// STEP-NEXT:    %[[DQ:.*]] = hw.mma(%[[OLD]],
// STEP-NEXT:    %[[DK:.*]] = hw.mma(%[[NEW]],
// STEP-NEXT:    hw.give_turn() <consumer = 1>
// STEP-NEXT:    %[[SENT:.*]] = hw.mma_wait(%[[DQ]]) <pending = 1>
// STEP-NEXT:    pipe.release(%ds_channel,
// STEP-NEXT:    pipe.put(%dq_channel, %[[SENT]])
// STEP-NEXT:    hw.mma_wait(%[[DK]], %[[NEW]]) <pending = 0>
// STEP-NEXT:    pipe.release(%q_channel,
// STEP:       pipe.get(%ds_channel)
// STEP-NEXT:  hw.await_turn() <consumer = 0>

// Consumer 1 issues its dQ on time, and passes the turn for consumer 0's last.
// STEP:       pipe.role consumer1()
// STEP:         pipe.put(%ds_channel, {{.*}}) <part = 1>
// STEP-NEXT:    %[[OWN:.*]] = pipe.get(%ds_channel)
// STEP-NEXT:    hw.await_turn() <consumer = 1>
// STEP-NEXT:    hw.mma(%[[OWN]],
// STEP:       scf.if
// STEP-NEXT:    hw.await_turn() <consumer = 1>
// STEP-NEXT:    hw.give_turn() <consumer = 0>

// The turns order dS, which needs only a fence.
// RING-LABEL: tile.kernel backward
// RING-NOT:   %ds_full
// RING:       hw.write({{.*}}) <part = 0>
// RING-NEXT:  hw.fence()
// RING-NEXT:  hw.await_turn()

// Without turns, a tile is full once both consumers have written their parts.
// NO-TURNS-LABEL: tile.kernel backward
// NO-TURNS:       %ds_full = hw.barriers() <arrivals = 2, slots = 2>
// NO-TURNS:       hw.write({{.*}}) <part = 0>
// NO-TURNS-NEXT:  hw.fence()
// NO-TURNS-NEXT:  hw.arrive(%ds_full,
!k = tensor<128x128xf16>
!q = tensor<64x128xf16>
!s = tensor<128x64xf32>
!dk = tensor<128x128xf32>
!dq = tensor<64x128xf32>
tile.kernel backward() {
^bb0(%ks: !tile.descriptor<!k>, %qs: !tile.descriptor<!q>, %dks: !tile.descriptor<!dk>, %dqs: !tile.descriptor<!dq>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %no_s = tile.broadcast(%nothing) : !s
  %no_dk = tile.broadcast(%nothing) : !dk
  %no_dq = tile.broadcast(%nothing) : !dq
  %k = tile.load_box(%ks, %zero, %zero) : !k
  %total = scf.for %j = %zero to %n step %one iter_args(%dk = %no_dk) -> (!dk) : i32 {
    %q = tile.load_box(%qs, %j, %zero) : !q
    %s = tile.dot(%k, %q, %no_s) <transpose_b> : !s
    %ds = tile.map cast(%s) : tensor<128x64xf16>
    %next = tile.dot(%ds, %q, %dk) : !dk
    %dq = tile.dot(%ds, %k, %no_dq) <transpose_a> : !dq
    tile.store_box add(%dqs, %dq, %j, %zero)
    scf.yield %next : !dk
  }
  tile.store_box(%dks, %total, %zero, %zero)
} loc("backward":1:0)

// -----

// Nothing is handed over where it costs less to cut the second matmul by columns too.
// A later store may overwrite the sum, so no other role may add to it.
// CHECK-LABEL: tile.kernel narrow
// CHECK-NOT:  <part =
// CHECK:      tile.dot({{.*}}) <transpose_a> : tensor<64x32xf32>
// CHECK:      tile.dot({{.*}}) : tensor<128x32xf32>
// CHECK:      tile.store_box add(
// CHECK-NOT:  pipe.role epilogue
// REMARK:     the consumers share this matmul by columns
// REMARK:     declined: the consumer adds this to memory itself: other accesses must keep their order with it
!x = tensor<128x64xf16>
!y = tensor<128x64xf32>
tile.kernel narrow() {
^bb0(%xs: !tile.descriptor<!x>, %out: !tile.descriptor<!y>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %no_gram = tile.broadcast(%nothing) : tensor<64x64xf32>
  %no_y = tile.broadcast(%nothing) : !y
  scf.for %j = %zero to %n step %one : i32 {
    %x = tile.load_box(%xs, %j, %zero) : !x
    %gram = tile.dot(%x, %x, %no_gram) <transpose_a> : tensor<64x64xf32>
    %half = tile.map cast(%gram) : tensor<64x64xf16>
    %y = tile.dot(%x, %half, %no_y) : !y
    tile.store_box add(%out, %y, %zero, %zero)
  }
  tile.store_box(%out, %no_y, %one, %zero)
} loc("narrow":1:0)

// -----

// Halves of 32 columns would cut the swizzle, so the weights are handed over transposed. Shared memory has no room
// for two steps, so no matmul is late.
// CHECK-LABEL: tile.kernel wide
// CHECK:      %p_channel = pipe.channel() <column_major, held = 1, readers = 2> : !pipe.channel<tensor<64x64xf16>>
// CHECK:      pipe.role consumer1()
// CHECK:        pipe.put(%p_channel, {{.*}}) <part = 1>
// CHECK:        %[[P:.*]] = pipe.get(%p_channel)
// CHECK-NEXT:   tile.dot(%[[P]], {{.*}}) <part = 1> : tensor<64x128xf32>
// STEP-LABEL: tile.kernel wide
// STEP:       %p_channel = pipe.channel() <column_major, held = 1,
// STEP:       scf.for
// STEP:         pipe.put(%p_channel,
// STEP-NEXT:    pipe.get(%p_channel)
// RING-LABEL: tile.kernel wide
// RING:       %p_ring = hw.buffer() <column_major,
!x = tensor<64x256xf16>
!s = tensor<64x64xf32>
!y = tensor<64x256xf32>
tile.kernel wide() {
^bb0(%ks: !tile.descriptor<!x>, %us: !tile.descriptor<!x>, %qs: !tile.descriptor<!x>, %vs: !tile.descriptor<!x>, %out: !tile.descriptor<!y>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %no_s = tile.broadcast(%nothing) : !s
  %no_y = tile.broadcast(%nothing) : !y
  %k = tile.load_box(%ks, %zero, %zero) : !x
  %u = tile.load_box(%us, %zero, %zero) : !x
  %w = tile.load_box(%us, %one, %zero) : !x
  %total = scf.for %j = %zero to %n step %one iter_args(%sum = %no_y) -> (!y) : i32 {
    %q = tile.load_box(%qs, %j, %zero) : !x
    %v = tile.load_box(%vs, %j, %zero) : !x
    %first = tile.dot(%k, %q, %no_s) <transpose_b> : !s
    %second = tile.dot(%u, %v, %first) <transpose_b> : !s
    %s = tile.dot(%w, %v, %second) <transpose_b> : !s
    %p = tile.map cast(%s) : tensor<64x64xf16>
    %half = tile.dot(%p, %q, %sum) : !y
    %next = tile.dot(%p, %v, %half) : !y
    scf.yield %next : !y
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("wide":1:0)

// -----

// There is no room for two steps here either. The product that needs only the first scores has a batch of its own, and
// runs while the consumers work out the other's operand.
// STEP-LABEL: tile.kernel two_sums
// STEP:       scf.for
// STEP:         %[[P:.*]] = pipe.get(%p_channel)
// STEP:         hw.mma(%[[P]],
// STEP-NEXT:    hw.give_turn()
// STEP-NEXT:    hw.mma_wait({{.*}}) <pending = 1>
// STEP:         %[[DS:.*]] = pipe.get(%ds_channel)
// STEP:         hw.mma(%[[DS]],
!x = tensor<64x256xf16>
!s = tensor<64x64xf32>
!y = tensor<64x256xf32>
tile.kernel two_sums() {
^bb0(%ks: !tile.descriptor<!x>, %qs: !tile.descriptor<!x>, %os: !tile.descriptor<!x>, %out: !tile.descriptor<!y>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %no_s = tile.broadcast(%nothing) : !s
  %no_y = tile.broadcast(%nothing) : !y
  %k = tile.load_box(%ks, %zero, %zero) : !x
  %v = tile.load_box(%ks, %one, %zero) : !x
  %dv, %dk = scf.for %j = %zero to %n step %one iter_args(%v_sum = %no_y, %k_sum = %no_y) -> (!y, !y) : i32 {
    %q = tile.load_box(%qs, %j, %zero) : !x
    %o = tile.load_box(%os, %j, %zero) : !x
    %s = tile.dot(%k, %q, %no_s) <transpose_b> : !s
    %dp = tile.dot(%v, %o, %no_s) <transpose_b> : !s
    %p = tile.map cast(%s) : tensor<64x64xf16>
    %product = tile.map mul(%s, %dp) : !s
    %ds = tile.map cast(%product) : tensor<64x64xf16>
    %v_next = tile.dot(%p, %o, %v_sum) : !y
    %k_next = tile.dot(%ds, %q, %k_sum) : !y
    scf.yield %v_next, %k_next : !y, !y
  }
  tile.store_box(%out, %dv, %zero, %zero)
  tile.store_box(%out, %dk, %one, %zero)
} loc("two_sums":1:0)
