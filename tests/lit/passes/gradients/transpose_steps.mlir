// RUN: attncc-opt %s -p 'attn-recall-state{inputs=0,1 outputs=2 axes=0},attn-differentiate{inputs=0,1},attn-keep-records,attn-exchange-loops,attn-transpose-steps' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The scores have a row for each key, so the sums of the keys take them as they are.
// CHECK-LABEL: tile.kernel exchanged({{.*}}grad.job = "exchanged"
// CHECK:      scf.for
// CHECK:        tile.dot(%k, %q, {{.*}} <transpose_b> : tensor<128x64xf32>
// CHECK:        tile.dot(%{{\w+}}, %q, %{{\w+}}) : tensor<128x64xf32>
// REMARK: this tile is computed transposed
!q = tensor<64x64xbf16>
!k = tensor<128x64xbf16>
!s = tensor<64x128xf32>
!o = tensor<64x64xf32>
tile.kernel exchanged() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %height = tile.constant 64 : i32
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
    %rounded = tile.map cast(%p) : tensor<64x128xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}

// -----

// A program that keeps its queries keeps its scores as they are.
// CHECK-LABEL: tile.kernel listed({{.*}}grad.job = "forward"
// CHECK-LABEL: tile.kernel listed(
// CHECK:        tile.dot(%q, %k, {{.*}} <transpose_b> : tensor<64x128xf32>
!q = tensor<64x64xbf16>
!k = tensor<128x64xbf16>
!s = tensor<64x128xf32>
!o = tensor<64x64xf32>
tile.kernel listed() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32, %list: !tile.ptr<i32>, %true: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %height = tile.constant 64 : i32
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
    %rounded = tile.map cast(%p) : tensor<64x128xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}
