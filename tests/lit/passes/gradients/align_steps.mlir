// RUN: attncc-opt %s -p 'attn-align-steps' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A window starts at a multiple of the stride.
// CHECK-LABEL: tile.kernel window(
// CHECK:      scf.for %j = %i to %end
// CHECK-NEXT:   %key = tile.map mul(%j,
// REMARK: the steps are numbered from the start of the tensor
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel window() {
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
  %three = tile.constant 3 : i32
  %q = tile.load_box(%Q, %row, %zero) : !q
  %o = scf.for %j = %zero to %three step %one iter_args(%acc = %no_o) -> (!o) : i32 {
    %own = tile.map mul(%j, %width) : i32
    %key = tile.map add(%own, %row) : i32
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

// This one may start anywhere.
// CHECK-LABEL: tile.kernel unaligned(
// CHECK:      scf.for %j = %zero to %three
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel unaligned() {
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
  %three = tile.constant 3 : i32
  %q = tile.load_box(%Q, %row, %zero) : !q
  %o = scf.for %j = %zero to %three step %one iter_args(%acc = %no_o) -> (!o) : i32 {
    %own = tile.map mul(%j, %width) : i32
    %key = tile.map add(%own, %i) : i32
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

// A loop of sums that goes down from the diagonal is turned round.
// CHECK-LABEL: tile.kernel descending(
// CHECK:      scf.for %j
// CHECK-NEXT:   %key = tile.map mul(%j,
// REMARK: they are taken in rising order
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel descending() {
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
  %steps = tile.map add(%i, %one) : i32
  %q = tile.load_box(%Q, %row, %zero) : !q
  %o = scf.for %j = %zero to %steps step %one iter_args(%acc = %no_o) -> (!o) : i32 {
    %back = tile.map mul(%j, %width) : i32
    %key = tile.map sub(%row, %back) : i32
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

// The program cancels.
// CHECK-LABEL: tile.kernel cancelled(
// CHECK:      scf.for %j
// CHECK-NEXT:   %key = tile.map mul(%j,
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel cancelled() {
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
    %back = tile.map sub(%j, %i) : i32
    %own = tile.map mul(%back, %width) : i32
    %key = tile.map add(%own, %row) : i32
    %k = tile.load_box(%K, %key, %zero) : !k
    %s = tile.dot(%q, %k, %no_s) <transpose_b> : !s
    %p = tile.map mul(%s, %s) : !s
    %rounded = tile.map cast(%p) : tensor<64x64xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}
