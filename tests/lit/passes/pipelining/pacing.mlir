// RUN: attncc-opt %s -p attn-assign-roles,attn-plan-pipeline,attn-expand-pipeline,attn-interleave-matmuls \
// RUN:   --split-input-file | filecheck %s

// At head dim 64 the exponentials bound a step, so a consumer keeps its turn through a quarter of them.
// CHECK-LABEL: tile.kernel narrow
// CHECK:      hw.await_turn
// CHECK-NOT:  hw.give_turn
// CHECK:      tile.map exp2({{.*}}) : tensor<64x32xf32>
// CHECK:      hw.split_block
// CHECK-NEXT: hw.give_turn
// CHECK-NEXT: tile.map exp2({{.*}}) : tensor<64x128xf32>
!q = tensor<128x64xf16>
!k = tensor<128x64xf16>
!s = tensor<128x128xf32>
!acc = tensor<128x64xf32>
tile.kernel narrow() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!acc>, %n: i32, %c: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %blank = tile.broadcast(%nothing) : !s
  %zeros = tile.broadcast(%nothing) : !acc
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!acc) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %blank) <transpose_b> : !s
    %e = tile.map exp2(%s) : !s
    %p = tile.map cast(%e) : tensor<128x128xf16>
    %v = tile.load_box(%ks, %j, %one) : !k
    %next = tile.dot(%p, %v, %acc) : !acc
    scf.yield %next : !acc
  }
  tile.store_box(%out, %total, %zero, %zero)
}

// -----

// At 128 the matmuls do, so the next consumer issues at once. Half of the exponentials come before the wait.
// CHECK-LABEL: tile.kernel wide
// CHECK:      hw.await_turn
// CHECK:      hw.give_turn
// CHECK-NEXT: hw.mma_wait({{.*}}) <pending = 1>
// CHECK:      tile.map exp2({{.*}}) : tensor<64x64xf32>
// CHECK:      hw.split_block
!q = tensor<128x128xf16>
!k = tensor<128x128xf16>
!s = tensor<128x128xf32>
!acc = tensor<128x128xf32>
tile.kernel wide() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!acc>, %n: i32, %c: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %blank = tile.broadcast(%nothing) : !s
  %zeros = tile.broadcast(%nothing) : !acc
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!acc) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %blank) <transpose_b> : !s
    %e = tile.map exp2(%s) : !s
    %p = tile.map cast(%e) : tensor<128x128xf16>
    %v = tile.load_box(%ks, %j, %one) : !k
    %next = tile.dot(%p, %v, %acc) : !acc
    scf.yield %next : !acc
  }
  tile.store_box(%out, %total, %zero, %zero)
}

// -----

// A sum is rescaled a step late, with its matmul, so that this passes under the one before.
// CHECK-LABEL: tile.kernel rescaled
// CHECK:      hw.await_turn
// CHECK-NEXT: hw.mma(
// CHECK:      %[[KEPT:.*]] = tile.map mul(
// CHECK:      hw.mma({{.*}}, %[[KEPT]])
// CHECK-NEXT: hw.give_turn
!q = tensor<128x128xf16>
!k = tensor<128x128xf16>
!s = tensor<128x128xf32>
!acc = tensor<128x128xf32>
tile.kernel rescaled() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!acc>, %n: i32, %c: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %blank = tile.broadcast(%nothing) : !s
  %zeros = tile.broadcast(%nothing) : !acc
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!acc) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %blank) <transpose_b> : !s
    %e = tile.map exp2(%s) : !s
    %top = tile.reduce max(%s) <axis = 1> : tensor<128xf32>
    %alpha = tile.expand(%top) <axis = 1> : tensor<128x1xf32>
    %kept = tile.map mul(%acc, %alpha) : !acc
    %p = tile.map cast(%e) : tensor<128x128xf16>
    %v = tile.load_box(%ks, %j, %one) : !k
    %next = tile.dot(%p, %v, %kept) : !acc
    scf.yield %next : !acc
  }
  tile.store_box(%out, %total, %zero, %zero)
}
