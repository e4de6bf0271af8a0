// RUN: attncc-opt %s -p 'attn-split-programs{inputs=0,1 rows=64}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The grid doubles.
// CHECK-LABEL: tile.kernel tall({{.*}}grad.grid = {{\[\[}}"mul", ["arg", 4 : i64], ["constant", 2 : i64]]
// CHECK:      tile.load_box({{.*}} : tensor<64x64xbf16>
// CHECK:      scf.for {{.*}} -> (tensor<64x64xf32>)
// REMARK: each program is cut into 2, of 64 rows
!q = tensor<128x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<128x64xf32>
!o = tensor<128x64xf32>
tile.kernel tall() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %height = tile.constant 128 : i32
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
    %rounded = tile.map cast(%p) : tensor<128x64xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}

// -----

// These programs will keep their loop.
// CHECK-LABEL: tile.kernel listed(
// CHECK:      scf.for {{.*}} -> (tensor<128x64xf32>)
!q = tensor<128x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<128x64xf32>
!o = tensor<128x64xf32>
tile.kernel listed() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32, %list: !tile.ptr<i32>, %true: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %height = tile.constant 128 : i32
  %width = tile.constant 64 : i32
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
    %rounded = tile.map cast(%p) : tensor<128x64xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}
