// RUN: attncc-opt %s -p 'attn-recall-state{inputs=0,1 outputs=2 axes=0},attn-differentiate{inputs=0,1},attn-keep-records,attn-exchange-loops' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Program i took the steps below i. Now program j searches for the first that took it, and holds its keys.
// CHECK-LABEL: tile.kernel causal({{.*}}grad.job = "exchanged"
// CHECK:      %held = tile.program_id()
// CHECK:      %first, {{.*}} = scf.while
// CHECK:      %k = tile.load_box(%K,
// CHECK:      scf.for
// CHECK:        %q = tile.load_box(%Q,
// CHECK:        tile.store_box add(%sums0_,
// CHECK:        scf.yield
// CHECK:      tile.store_box add(%gradient_of_K,
// CHECK-LABEL: tile.kernel causal(
// CHECK-NOT:  scf.for
// CHECK:      tile.store_box add(%gradient_of_Q,
// REMARK: a program holds one step's tiles, and goes along grid axis 0
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel causal() {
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

// -----

// Each program has a list of its own.
// CHECK-NOT:  "exchanged"
// CHECK-LABEL: tile.kernel listed({{.*}}grad.job = "forward"
// CHECK-NOT:  "exchanged"
// CHECK:      tile.store_box add(%gradient_of_K,
// CHECK:      scf.yield
// REMARK: declined: along no axis of the grid
!q = tensor<64x64xbf16>
!k = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!o = tensor<64x64xf32>
tile.kernel listed() {
^bb0(%Q: !tile.descriptor<!q>, %K: !tile.descriptor<!k>, %O: !tile.descriptor<!o>, %n: i32, %list: !tile.ptr<i32>, %true: i1):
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
    %place = tile.map offset(%list, %i) : !tile.ptr<i32>
    %entry = tile.map offset(%place, %j) : !tile.ptr<i32>
    %key = tile.load(%entry, %true, %zero) : i32
    %k = tile.load_box(%K, %key, %zero) : !k
    %s = tile.dot(%q, %k, %no_s) <transpose_b> : !s
    %p = tile.map mul(%s, %s) : !s
    %rounded = tile.map cast(%p) : tensor<64x64xbf16>
    %next = tile.dot(%rounded, %k, %acc) : !o
    scf.yield %next : !o
  }
  tile.store_box(%O, %o, %row, %zero)
}
