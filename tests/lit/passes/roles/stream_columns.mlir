// RUN: attncc-opt %s -p 'attn-chain-matmuls,attn-assign-roles{arch=sm100},attn-stream-columns' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Each piece is finished before the next is read, and only the 16-bit results are joined.
// CHECK-LABEL: tile.kernel streamed
// CHECK:      pipe.role consumer0()
// CHECK:        %[[S0:.*]] = pipe.read({{.*}}) <column = 0> : tensor<128x32xf32>
// CHECK-NEXT:   %[[P0:.*]] = tile.map exp2(%[[S0]])
// CHECK-NEXT:   %[[NARROW:.*]] = tile.map cast(%[[P0]]) : tensor<128x32xf16>
// CHECK-NEXT:   pipe.read({{.*}}) <column = 32>
// CHECK:        pipe.read({{.*}}) <column = 96>
// CHECK:        tile.concat(%[[NARROW]], {{.*}} : tensor<128x128xf16>
// CHECK:        %[[DP0:.*]] = pipe.read({{.*}}) <column = 0> : tensor<128x32xf32>
// CHECK-NEXT:   tile.map mul(%[[P0]], %[[DP0]])
// REMARK: attn-stream-columns: this is computed 32 columns at a time
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel streamed() {
^bb0(%ks: !tile.descriptor<!x>, %qs: !tile.descriptor<!x>, %dos: !tile.descriptor<!x>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %k = tile.load_box(%ks, %zero, %zero) : !x
  %dv_end, %dk_end = scf.for %j = %zero to %n step %one iter_args(%dv = %zeros, %dk = %zeros) -> (!s, !s) : i32 {
    %q = tile.load_box(%qs, %j, %zero) : !x
    %do = tile.load_box(%dos, %j, %zero) : !x
    %s = tile.dot(%k, %q, %zeros) <transpose_b> : !s
    %dp = tile.dot(%k, %do, %zeros) <transpose_b> : !s
    %p = tile.map exp2(%s) : !s
    %ds = tile.map mul(%p, %dp) : !s
    %narrow_ds = tile.map cast(%ds) : !x
    %dk_next = tile.dot(%narrow_ds, %q, %dk) : !s
    %narrow_p = tile.map cast(%p) : !x
    %dv_next = tile.dot(%narrow_p, %do, %dv) : !s
    scf.yield %dv_next, %dk_next : !s, !s
  }
  tile.store_box(%out, %dv_end, %zero, %zero)
  tile.store_box(%out, %dk_end, %one, %zero)
} loc("streamed":1:0)

// -----

// A kernel without chains holds one tile at a time.
// CHECK-LABEL: tile.kernel forward
// CHECK:      pipe.role consumer0()
// CHECK:        pipe.read({{.*}} : tensor<128x128xf32>
// REMARK-NOT: attn-stream-columns
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel forward() {
^bb0(%qs: !tile.descriptor<!x>, %ks: !tile.descriptor<!x>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !x
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !x
    %s = tile.dot(%q, %k, %zeros) <transpose_b> : !s
    %p = tile.map cast(%s) : !x
    %next = tile.dot(%p, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %o, %zero, %zero)
}
