// RUN: attncc-opt %s -p attn-assign-roles,attn-plan-pipeline --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// One tile is both the keys and the values. Only the leader gets the queries, and it hands on weights and factors.
// CHECK-LABEL: tile.kernel one_cache
// CHECK:      %q_channel = pipe.channel() <held = 1, readers = 1>
// CHECK:      %k_channel = pipe.channel() <held = 1, readers = 2>
// CHECK:      pipe.role consumer0() <leads, warps = 4>
// CHECK:        tile.dot({{.*}}) <batch = 0, transpose_b> : tensor<64x64xf32>
// CHECK:        pipe.put(%p_channel
// CHECK:        pipe.put(%peaks_channel
// CHECK:        tile.dot({{.*}}) <batch = 1, part = 0> : tensor<64x256xf32>
// CHECK:      pipe.role consumer1() <warps = 4>
// CHECK-NOT:    transpose_b
// CHECK:        pipe.get(%peaks_channel)
// CHECK:        attn.any_above
// CHECK:        pipe.get(%p_channel)
// CHECK:        tile.dot({{.*}}) <batch = 0, part = 1> : tensor<64x256xf32>
// CHECK:      pipe.role producer()
// CHECK:        scf.for
// CHECK-NEXT:     pipe.put_box(%k_channel
// CHECK-NEXT:   }
// REMARK: declined: this matmul stays in its own step, since shared memory would have no room for the next step's tiles
!q = tensor<64x512xf16>
!s = tensor<64x64xf32>
!o = tensor<64x512xf32>
!v = tensor<64x512xf16>
tile.kernel one_cache() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!q>, %vs: !tile.descriptor<!v>, %out: !tile.descriptor<!v>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %no_scores = tile.broadcast(%nothing) : !s
  %start = tile.broadcast(%nothing) : !o
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %start) -> (!o) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !q
    %s = tile.dot(%q, %k, %no_scores) <transpose_b> : !s
    %p = tile.map cast(%s) : tensor<64x64xf16>
    %peaks = tile.reduce max(%s) <axis = 1> : tensor<64xf32>
    %factors = tile.expand(%peaks) <axis = 1> : tensor<64x1xf32>
    %scaled = tile.map mul(%acc, %factors) : !o
    %sum = tile.dot(%p, %k, %scaled) : !o
    scf.yield %sum : !o
  }
  %rounded = tile.map cast(%total) : !v
  tile.store_box(%out, %rounded, %zero, %zero)
} loc("one_cache":1:0)

// -----

// Each consumer gets its own half of the values. Narrow keys leave room for the leader's sum to be late.
// CHECK-LABEL: tile.kernel wide_values
// CHECK:      pipe.role consumer0() <leads, warps = 4>
// CHECK:        pipe.get(%{{.*}}) : !pipe.slot<tensor<64x256xf16>>
// CHECK:        tile.dot({{.*}}) <batch = 0, late> : tensor<64x256xf32>
// CHECK:      pipe.role consumer1() <warps = 4>
// CHECK-NOT:    %k_channel
// CHECK:      pipe.role producer()
!q = tensor<64x64xf16>
!s = tensor<64x64xf32>
!o = tensor<64x512xf32>
!v = tensor<64x512xf16>
tile.kernel wide_values() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!q>, %vs: !tile.descriptor<!v>, %out: !tile.descriptor<!v>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %no_scores = tile.broadcast(%nothing) : !s
  %start = tile.broadcast(%nothing) : !o
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %start) -> (!o) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !q
    %s = tile.dot(%q, %k, %no_scores) <transpose_b> : !s
    %p = tile.map cast(%s) : tensor<64x64xf16>
    %v = tile.load_box(%vs, %j, %zero) : !v
    %sum = tile.dot(%p, %v, %acc) : !o
    scf.yield %sum : !o
  }
  %rounded = tile.map cast(%total) : !v
  tile.store_box(%out, %rounded, %zero, %zero)
} loc("wide_values":1:0)
