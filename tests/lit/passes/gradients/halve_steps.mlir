// RUN: attncc-opt %s -p 'attn-halve-steps{inputs=0,1}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Tiles from a list cannot be exchanged with the grid, and these are large.
// CHECK-LABEL: tile.kernel listed(
// CHECK:      scf.for
// CHECK:        tile.map rem(%j,
// CHECK:        tile.load_box({{.*}} : tensor<64x128xbf16>
// CHECK:        tile.dot({{.*}} : tensor<128x64xf32>
// REMARK: each step of 128 becomes two of 64
!q = tensor<128x128xbf16>
!k = tensor<128x128xbf16>
!s = tensor<128x128xf32>
!o = tensor<128x128xf32>
tile.kernel listed() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32, %list: !tile.ptr<i32>, %true: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %height = tile.constant 128 : i32
  %width = tile.constant 128 : i32
  %nought = tile.constant 0.0 : f32
  %no_s = tile.broadcast(%nought) : !s
  %no_o = tile.broadcast(%nought) : !o
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %height) : i32
  %q = tile.load_box(%Q, %row, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %no_o) -> (!o) : i32 {
    %place = tile.map offset(%list, %i) : !tile.ptr<i32>
    %entry = tile.map offset(%place, %j) : !tile.ptr<i32>
    %key = tile.load(%entry, %true, %zero) : i32
    %k = tile.load_box(%K, %key, %zero) : !k
    %s = tile.dot(%q, %k, %no_s) <transpose_b> : !s
    %p = tile.map mul(%s, %s) : !s
    %rounded = tile.map cast(%p) : tensor<128x128xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}

// -----

// This loop will be exchanged.
// CHECK-LABEL: tile.kernel regular(
// CHECK-NOT:  tensor<64x
!q = tensor<128x128xbf16>
!k = tensor<128x128xbf16>
!s = tensor<128x128xf32>
!o = tensor<128x128xf32>
tile.kernel regular() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %height = tile.constant 128 : i32
  %width = tile.constant 128 : i32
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
    %rounded = tile.map cast(%p) : tensor<128x128xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}
