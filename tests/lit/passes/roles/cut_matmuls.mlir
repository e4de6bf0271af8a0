// RUN: attncc-opt %s -p 'attn-assign-roles{consumers=3},attn-plan-pipeline,attn-expand-pipeline,attn-interleave-matmuls' \
// RUN:   --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// 192 rows go to three consumers, which take turns in a round.
// CHECK-LABEL: tile.kernel three
// CHECK:      pipe.role consumer0()
// CHECK:        hw.give_turn() <consumer = 1>
// CHECK:      pipe.role consumer1()
// CHECK:        hw.give_turn() <consumer = 2>
// CHECK:      pipe.role consumer2()
// CHECK-NEXT:   hw.give_turn() <consumer = 0>
// CHECK:        hw.await_turn() <consumer = 2>
// CHECK:        hw.give_turn() <consumer = 0>
// REMARK: 3 consumer(s) of 4 warps, each with 64 rows
!q = tensor<192x16xf16>
!k = tensor<16x16xf16>
!s = tensor<192x16xf32>
tile.kernel three() {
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
} loc("three":1:0)

// -----

// 128 rows cannot go to three consumers, so they go to two. Each adds its own share of a sum down the columns.
// CHECK-LABEL: tile.kernel shares
// CHECK:      pipe.role consumer0()
// CHECK:        %[[SUMS:.*]] = tile.reduce add({{.*}}) <axis = 0> : tensor<16xf32>
// CHECK:        tile.atomic add({{.*}}, %[[SUMS]]
// CHECK:      pipe.role consumer1()
// CHECK:        %[[OTHERS:.*]] = tile.reduce add({{.*}}) <axis = 0> : tensor<16xf32>
// CHECK:        tile.atomic add({{.*}}, %[[OTHERS]]
// REMARK: 2 consumer(s) of 4 warps, each with 64 rows
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel shares() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.ptr<f32>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  %sums = tile.reduce add(%s) <axis = 0> : tensor<16xf32>
  %columns = tile.range() : tensor<16xi32>
  %pointers = tile.map offset(%out, %columns) : tensor<16x!tile.ptr<f32>>
  %true = tile.constant 1 : i1
  %all = tile.broadcast(%true) : tensor<16xi1>
  %old = tile.atomic add(%pointers, %sums, %all) <ordering = "relaxed", scope = "gpu"> : tensor<16xf32>
} loc("shares":1:0)

// -----

// 64 rows are one instruction's, so the columns are shared.
// CHECK-LABEL: tile.kernel columns
// CHECK:      pipe.role consumer0()
// CHECK:        hw.mma({{.*}}) : !hw.future<tensor<64x64xf32>>
// CHECK:      pipe.role consumer1()
// CHECK:        hw.mma({{.*}}) : !hw.future<tensor<64x64xf32>>
// REMARK: the consumers share this matmul by columns
!q = tensor<64x16xf16>
!k = tensor<16x128xf16>
!s = tensor<64x128xf32>
tile.kernel columns() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("columns":1:0)

// -----

// A small matmul that cannot be cut is computed by each consumer.
// CHECK-LABEL: tile.kernel copy
// CHECK:      pipe.role consumer0()
// CHECK:        hw.mma({{.*}}) : !hw.future<tensor<64x16xf32>>
// CHECK:        hw.mma({{.*}}) <transpose_b> : !hw.future<tensor<128x64xf32>>
// CHECK:      pipe.role consumer1()
// CHECK:        hw.mma({{.*}}) : !hw.future<tensor<64x16xf32>>
// REMARK: each consumer computes all of this matmul
!q = tensor<256x16xf16>
!k = tensor<64x16xf16>
!w = tensor<16x16xf16>
!s = tensor<256x64xf32>
tile.kernel copy() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %ws: !tile.descriptor<!w>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %no_keys = tile.broadcast(%zero) : tensor<64x16xf32>
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %w = tile.load_box(%ws, %i, %i) : !w
  %projected = tile.dot(%k, %w, %no_keys) : tensor<64x16xf32>
  %keys = tile.map cast(%projected) : !k
  %s = tile.dot(%q, %keys, %zeros) <transpose_b> : !s
  tile.store_box(%out, %s, %i, %i)
} loc("copy":1:0)
