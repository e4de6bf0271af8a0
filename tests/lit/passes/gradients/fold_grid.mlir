// RUN: attncc-opt %s -p 'attn-fold-grid' --split-input-file > %t
// RUN: filecheck %s < %t

// There is no matmul.
// CHECK-LABEL: tile.kernel plain({{.*}}grad.grid = {{\[\[}}"mul",
// CHECK:      tile.map remu(
// CHECK-NOT:  <axis = 1>
!t = tensor<4x8xf32>
tile.kernel plain() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %head = tile.program_id() <axis = 1> : i32
  %x = tile.load_box(%X, %row, %head) : !t
  tile.store_box(%Y, %x, %row, %head)
}

// -----

// This kernel will have a queue.
// CHECK-LABEL: tile.kernel scheduled(
// CHECK-NOT:  remu
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel scheduled() {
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
