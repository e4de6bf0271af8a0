// RUN: attncc-opt %s -p attn-store-directly --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The queries, two tiles of the cache and the weights fit, but not with the output too.
// CHECK-LABEL: tile.kernel no_room
// CHECK:      ["base", 3]
// CHECK-NOT:  tile.store_box
// CHECK:      tile.store(
// REMARK: this is stored from the registers
!q = tensor<64x512xf16>
!r = tensor<64x64xf16>
!s = tensor<64x64xf32>
!o = tensor<64x512xf32>
!v = tensor<64x512xf16>
tile.kernel no_room() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!q>, %vs: !tile.descriptor<!v>, %out: !tile.descriptor<!v>, %n: i32, %ropes: !tile.descriptor<!r>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %no_scores = tile.broadcast(%nothing) : !s
  %start = tile.broadcast(%nothing) : !o
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %rope = tile.load_box(%ropes, %zero, %zero) : !r
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %start) -> (!o) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !q
    %r = tile.load_box(%ropes, %j, %zero) : !r
    %first = tile.dot(%rope, %r, %no_scores) <transpose_b> : !s
    %s = tile.dot(%q, %k, %first) <transpose_b> : !s
    %p = tile.map cast(%s) : tensor<64x64xf16>
    %peaks = tile.reduce max(%s) <axis = 1> : tensor<64xf32>
    %factors = tile.expand(%peaks) <axis = 1> : tensor<64x1xf32>
    %scaled = tile.map mul(%acc, %factors) : !o
    %sum = tile.dot(%p, %k, %scaled) : !o
    scf.yield %sum : !o
  }
  %rounded = tile.map cast(%total) : !v
  tile.store_box(%out, %rounded, %zero, %zero)
} loc("no_room":1:0)

// -----

// CHECK-LABEL: tile.kernel room
// CHECK:      tile.store_box
!q = tensor<64x64xf16>
!s = tensor<64x64xf32>
!o = tensor<64x512xf32>
!v = tensor<64x512xf16>
tile.kernel room() {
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
} loc("room":1:0)
