// RUN: attncc-opt %s -p 'attn-assign-roles{arch=sm100}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The scores, the weights and the accumulator pass through tensor memory. A flag says whether a matmul has written
// the accumulator yet, and the correction role touches it only if a factor is not 1.
// CHECK-LABEL: tile.kernel attention
// CHECK:      %s_channel = pipe.channel() <held = 1, readers = 1, tensor_memory>
// CHECK-NEXT: %next_channel = pipe.channel() <held = 1, kept, readers = 1, tensor_memory>
// CHECK:      pipe.role consumer0() <warps = 4>
// CHECK:        pipe.get(%s_channel)
// CHECK:        pipe.put(%factors_channel, %factor)
// CHECK:        pipe.put(%operand_channel, %p)
// CHECK:      pipe.role correction() <warps = 4>
// CHECK:        %moved = attn.any_above({{.*}}) <together>
// CHECK:        scf.if %moved
// CHECK:          pipe.update(
// CHECK:        pipe.put(%output_channel,
// CHECK:      pipe.role mma() <warps = 1>
// CHECK:        iter_args(%[[STARTED:\w+]] = {{.*}}) -> (i1)
// CHECK:          pipe.acquire(%s_channel)
// CHECK-NEXT:     pipe.multiply(%q, %k, %s_channel,
// CHECK-NEXT:     pipe.publish(%s_channel)
// CHECK:          pipe.multiply(%operand, %v, %next_channel, %[[STARTED]])
// CHECK:      pipe.role epilogue() <warps = 1>
// CHECK:        pipe.send(%output, %os,
// CHECK:      pipe.role producer()
// REMARK: the roles are consumer0, correction, mma, epilogue, producer
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel attention() {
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
} loc("attention":1:0)

// -----

// A deep left operand is handed over in pieces, of which the last is the smallest.
// CHECK-LABEL: tile.kernel pieces
// CHECK:      pipe.role consumer0()
// CHECK:        tile.map cast({{.*}}) : tensor<128x64xf16>
// CHECK-NEXT:   pipe.put(
// CHECK:        hw.split_block()
// CHECK:      pipe.role mma()
// CHECK:        %next_channel, {{.*}}) <offset = 0>
// CHECK:        %next_channel, {{.*}}) <offset = 64>
// CHECK:        %next_channel, {{.*}}) <offset = 96>
!q = tensor<128x128xf16>
!k = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel pieces() {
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
} loc("pieces":1:0)

// -----

// An accumulator that is never rescaled stays with the MMA role until the loop ends.
// CHECK-LABEL: tile.kernel only_sums
// CHECK-NOT:  pipe.update
// CHECK:      pipe.role mma()
// CHECK:        scf.for
// CHECK:          pipe.multiply
// CHECK-NOT:      pipe.publish
// CHECK:          scf.yield
// CHECK:        pipe.publish(%next_channel)
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel only_sums() {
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
} loc("only_sums":1:0)

// -----

// CHECK-LABEL: tile.kernel watched
// CHECK-NOT:  kept
// CHECK:      pipe.role consumer0()
// CHECK:        pipe.read(
// CHECK:        tile.map add(%acc,
// REMARK: declined: the sum of this matmul is also used on the way, so it is kept in registers
!q = tensor<128x32xf16>
!k = tensor<32x32xf16>
!s = tensor<128x32xf32>
tile.kernel watched() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    tile.store_box(%os, %acc, %j, %zero)
    %next = tile.dot(%q, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("watched":1:0)
