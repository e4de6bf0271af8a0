// RUN: attncc-opt %s -p 'attn-chain-matmuls' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// dV needs only the scores, so it does not wait for dP.
// CHECK-LABEL: tile.kernel two_chains
// CHECK:      %s = tile.dot({{.*}}chain = 0
// CHECK:      %dv_next = tile.dot({{.*}}chain = 0
// CHECK:      %dp = tile.dot({{.*}}chain = 1
// CHECK:      %dk_next = tile.dot({{.*}}chain = 1
// REMARK: attn-chain-matmuls: the matmuls of a step make 2 chain(s)
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel two_chains() {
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
} loc("two_chains":1:0)

// -----

// Matmuls that add straight to one another are one product.
// CHECK-LABEL: tile.kernel summed_scores
// CHECK:      %rotary = tile.dot({{.*}}chain = 0
// CHECK:      %s = tile.dot({{.*}}chain = 0
// CHECK:      %dv_next = tile.dot({{.*}}chain = 0
// CHECK:      %dp = tile.dot({{.*}}chain = 1
// REMARK-NEXT: the matmuls of a step make 2 chain(s)
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel summed_scores() {
^bb0(%ks: !tile.descriptor<!x>, %qs: !tile.descriptor<!x>, %dos: !tile.descriptor<!x>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %k = tile.load_box(%ks, %zero, %zero) : !x
  %dv_end, %dk_end = scf.for %j = %zero to %n step %one iter_args(%dv = %zeros, %dk = %zeros) -> (!s, !s) : i32 {
    %q = tile.load_box(%qs, %j, %zero) : !x
    %do = tile.load_box(%dos, %j, %zero) : !x
    %rotary = tile.dot(%k, %do, %zeros) <transpose_b> : !s
    %s = tile.dot(%k, %q, %rotary) <transpose_b> : !s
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
} loc("summed_scores":1:0)

// -----

// The second chain needs the scores as well as the weights, and a thread cannot keep both.
// CHECK-LABEL: tile.kernel held
// CHECK:      %s = tile.dot({{.*}}chain = 0
// CHECK:      %dp = tile.dot({{.*}}chain = 0
// CHECK:      %dv_next = tile.dot({{.*}}chain = 0
// CHECK:      %dk_next = tile.dot({{.*}}chain = 0
// REMARK-NEXT: declined: a second chain would keep 256 registers of each thread
// REMARK-NEXT: the matmuls of a step make 1 chain(s)
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel held() {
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
    %ds = tile.map fma(%p, %dp, %s) : !s
    %narrow_ds = tile.map cast(%ds) : !x
    %dk_next = tile.dot(%narrow_ds, %q, %dk) : !s
    %narrow_p = tile.map cast(%p) : !x
    %dv_next = tile.dot(%narrow_p, %do, %dv) : !s
    scf.yield %dv_next, %dk_next : !s, !s
  }
  tile.store_box(%out, %dv_end, %zero, %zero)
  tile.store_box(%out, %dk_end, %one, %zero)
} loc("held":1:0)

// -----

// CHECK-LABEL: tile.kernel rereads
// CHECK-NOT:  chain =
// REMARK-NEXT: declined: the loop may read what it writes, so its order is kept
!x = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel rereads() {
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
    tile.store_box(%qs, %narrow_p, %j, %zero)
    scf.yield %dv_next, %dk_next : !s, !s
  }
  tile.store_box(%out, %dv_end, %zero, %zero)
  tile.store_box(%out, %dk_end, %one, %zero)
} loc("rereads":1:0)

// -----

// No matmul needs two products.
// CHECK-LABEL: tile.kernel forward
// CHECK-NOT:  chain =
// REMARK-NOT: attn-chain-matmuls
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
