// RUN: attncc-opt %s -p attn-cluster-programs --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Each CTA loads half of the queries, and adds half of the rows of dQ, summed over the keys of both.
// CHECK-LABEL: tile.kernel shared() <cluster = 0
// CHECK:      %rank = cluster.rank()
// CHECK:      scf.for
// CHECK:        %[[Q:.*]] = tile.load_box({{.*}} : tensor<64x128xf16>
// CHECK:        tile.dot(%{{.*}}, %[[Q]], %{{.*}}) <halved, transpose_b> : tensor<128x128xf32>
// CHECK:        %[[BOTH:.*]] = cluster.swap({{.*}} : tensor<256x64xf16>
// CHECK:        %dq = tile.dot(%[[BOTH]], {{.*}} <halved, transpose_a> : tensor<64x128xf32>
// CHECK:        tile.store_box add(%{{.*}}, %dq,
// REMARK: attn-cluster-programs: two CTAs along grid axis 0 share their matmuls, and halve their additions
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel shared() {
^bb0(%ks: !tile.descriptor<!x>, %qs: !tile.descriptor<!x>, %dqs: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %stride = tile.constant 128 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %start = tile.map mul(%m, %stride) : i32
  %k = tile.load_box(%ks, %start, %zero) : !x
  scf.for %j = %zero to %n step %one : i32 {
    %q = tile.load_box(%qs, %j, %zero) : !x
    %s = tile.dot(%k, %q, %zeros) <transpose_b> : !s
    %ds = tile.map cast(%s) : !x
    %dq = tile.dot(%ds, %k, %zeros) <transpose_a> : !s
    tile.store_box add(%dqs, %dq, %j, %zero)
  }
} loc("shared":1:0)

// -----

// One box cannot hold the keys of both.
// CHECK-LABEL: tile.kernel apart
// CHECK-NOT:  cluster.
// REMARK-NEXT: declined: two CTAs can sum over both of these tiles only if one follows the other
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel apart() {
^bb0(%ks: !tile.descriptor<!x>, %qs: !tile.descriptor<!x>, %dqs: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %stride = tile.constant 256 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %start = tile.map mul(%m, %stride) : i32
  %k = tile.load_box(%ks, %start, %zero) : !x
  scf.for %j = %zero to %n step %one : i32 {
    %q = tile.load_box(%qs, %j, %zero) : !x
    %s = tile.dot(%k, %q, %zeros) <transpose_b> : !s
    %ds = tile.map cast(%s) : !x
    %dq = tile.dot(%ds, %k, %zeros) <transpose_a> : !s
    tile.store_box add(%dqs, %dq, %j, %zero)
  }
} loc("apart":1:0)

// -----

// CHECK-LABEL: tile.kernel overwrites
// CHECK-NOT:  cluster.
// REMARK-NEXT: declined: other accesses must keep their order with this, so two CTAs cannot share it
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel overwrites() {
^bb0(%ks: !tile.descriptor<!x>, %qs: !tile.descriptor<!x>, %dqs: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %stride = tile.constant 128 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %start = tile.map mul(%m, %stride) : i32
  %k = tile.load_box(%ks, %start, %zero) : !x
  scf.for %j = %zero to %n step %one : i32 {
    %q = tile.load_box(%qs, %j, %zero) : !x
    %s = tile.dot(%k, %q, %zeros) <transpose_b> : !s
    %ds = tile.map cast(%s) : !x
    %dq = tile.dot(%ds, %k, %zeros) <transpose_a> : !s
    tile.store_box add(%dqs, %dq, %j, %zero)
  }
  tile.store_box(%dqs, %zeros, %start, %zero)
} loc("overwrites":1:0)

// -----

// CHECK-LABEL: tile.kernel stores
// CHECK-NOT:  cluster.
// REMARK-NEXT: declined: each CTA works alone, since no loop adds a box to memory that two could halve
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel stores() {
^bb0(%ks: !tile.descriptor<!x>, %qs: !tile.descriptor<!x>, %dqs: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %stride = tile.constant 128 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %start = tile.map mul(%m, %stride) : i32
  %k = tile.load_box(%ks, %start, %zero) : !x
  scf.for %j = %zero to %n step %one : i32 {
    %q = tile.load_box(%qs, %j, %zero) : !x
    %s = tile.dot(%k, %q, %zeros) <transpose_b> : !s
    %ds = tile.map cast(%s) : !x
    tile.store_box(%dqs, %s, %start, %j)
  }
} loc("stores":1:0)
