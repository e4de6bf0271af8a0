// RUN: attncc-opt %s -p 'attn-widen-steps{inputs=0,1}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The number of steps is an argument, so the host must check that it is even.
// CHECK:      grad.even = {{\[\[}}"arg", 3 : i64]]
// CHECK-LABEL: tile.kernel narrow(
// CHECK:      %[[HALF:.*]] = tile.map shr(%n, %one)
// CHECK:      scf.for %j = %zero to %[[HALF]]
// CHECK:        tile.load_box({{.*}} : tensor<128x64xbf16>
// CHECK:        tile.dot({{.*}} : tensor<64x128xf32>
// REMARK: two steps of 64 become one of 128
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel narrow() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %height = tile.constant 64 : i32
  %width = tile.constant 64 : i32
  %nought = tile.constant 0.0 : f32
  %no_s = tile.broadcast(%nought) : !s
  %no_o = tile.broadcast(%nought) : !o
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %height) : i32
  %q = tile.load_box(%Q, %row, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %no_o) -> (!o) : i32 {
    %key = tile.map mul(%j, %width) : i32
    %k = tile.load_box(%K, %key, %zero) : !k
    %s = tile.dot(%q, %k, %no_s) <transpose_b> : !s
    %p = tile.map mul(%s, %s) : !s
    %rounded = tile.map cast(%p) : tensor<64x64xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}

// -----

// These steps leave gaps.
// CHECK-LABEL: tile.kernel strided(
// CHECK-NOT:  tensor<128x
// REMARK: declined: the next step's tile does not continue this one
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel strided() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %height = tile.constant 64 : i32
  %width = tile.constant 64 : i32
  %nought = tile.constant 0.0 : f32
  %no_s = tile.broadcast(%nought) : !s
  %no_o = tile.broadcast(%nought) : !o
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %height) : i32
  %stride = tile.constant 96 : i32
  %q = tile.load_box(%Q, %row, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %no_o) -> (!o) : i32 {
    %key = tile.map mul(%j, %stride) : i32
    %k = tile.load_box(%K, %key, %zero) : !k
    %s = tile.dot(%q, %k, %no_s) <transpose_b> : !s
    %p = tile.map mul(%s, %s) : !s
    %rounded = tile.map cast(%p) : tensor<64x64xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}

// -----

// Every other program takes an odd number.
// CHECK-LABEL: tile.kernel odd(
// CHECK-NOT:  tensor<128x
// REMARK: declined: the steps are not known to come in pairs
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel odd() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %height = tile.constant 64 : i32
  %width = tile.constant 64 : i32
  %nought = tile.constant 0.0 : f32
  %no_s = tile.broadcast(%nought) : !s
  %no_o = tile.broadcast(%nought) : !o
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %height) : i32
  %q = tile.load_box(%Q, %row, %zero) : !q
  %o = scf.for %j = %zero to %i step %one iter_args(%acc = %no_o) -> (!o) : i32 {
    %key = tile.map mul(%j, %width) : i32
    %k = tile.load_box(%K, %key, %zero) : !k
    %s = tile.dot(%q, %k, %no_s) <transpose_b> : !s
    %p = tile.map mul(%s, %s) : !s
    %rounded = tile.map cast(%p) : tensor<64x64xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}
