// RUN: attncc-opt %s -p attn-join-loops --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The second loop's mask is kept, and holds everywhere in the steps of the first.
// CHECK-LABEL: tile.kernel one_masked
// CHECK:      scf.for %step = {{.*}} iter_args(%{{\w+}} = %init)
// CHECK-NEXT:   %in_first = tile.map lt(%step,
// CHECK:        %[[ROW:.*]] = tile.map select(%in_first, %step,
// CHECK-NEXT:   %[[X:.*]] = tile.load_box(%d, %[[ROW]], %zero)
// CHECK-NEXT:   %[[KEEP:.*]] = tile.map or(%keep, %in_first)
// CHECK-NEXT:   tile.map select(%[[KEEP]], %[[X]], %fill)
// CHECK-NOT:  scf.for
// REMARK: attn-join-loops: this loop is joined to the one before it
!tile = tensor<4x8xf32>
tile.kernel one_masked() {
^bb0(%d: !tile.descriptor<!tile>, %a: i32, %b: i32, %init: !tile, %keep: tensor<4x8xi1>, %fill: f32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %half = scf.for %i = %zero to %a step %one iter_args(%u = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %i, %zero) : !tile
    %next = tile.map add(%u, %x) : !tile
    scf.yield %next : !tile
  }
  %all = scf.for %j = %zero to %b step %one iter_args(%v = %half) -> (!tile) : i32 {
    %row = tile.map add(%j, %a) : i32
    %y = tile.load_box(%d, %row, %zero) : !tile
    %masked = tile.map select(%keep, %y, %fill) : !tile
    %next = tile.map add(%v, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %all, %zero, %zero)
}

// -----

// Arithmetic that the loops do not share is chosen by a branch, after one load.
// CHECK-LABEL: tile.kernel different_arithmetic
// CHECK:      scf.for %step
// CHECK:        %[[X:.*]] = tile.load_box
// CHECK-NEXT:   scf.if %in_first
// CHECK-NEXT:     tile.map add(%[[CARRIED:.*]], %[[X]])
// CHECK:        } else {
// CHECK-NEXT:     tile.map mul(%[[CARRIED]], %[[X]])
// CHECK-NOT:  scf.for
!tile = tensor<4x8xf32>
tile.kernel different_arithmetic() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %half = scf.for %i = %zero to %n step %one iter_args(%u = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %i, %zero) : !tile
    %next = tile.map add(%u, %x) : !tile
    scf.yield %next : !tile
  }
  %all = scf.for %j = %zero to %n step %one iter_args(%v = %half) -> (!tile) : i32 {
    %y = tile.load_box(%d, %j, %zero) : !tile
    %next = tile.map mul(%v, %y) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %all, %zero, %zero)
}

// -----

// The joined maximum may go stale only if it may in both loops.
// CHECK-LABEL: tile.kernel one_stale
// CHECK:      scf.for %step
// CHECK:        attn.softmax({{.*}}) : tensor
// CHECK-NOT:  scf.for
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel one_stale() {
^bb0(%s: !tile, %k: f32, %n: i32, %init: !rows, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %half = scf.for %i = %zero to %n step %one iter_args(%u = %init) -> (!rows) : i32 {
    %new, %p, %alpha = attn.softmax(%s, %k, %k, %u) <stale> : !rows, !tile, !rows
    scf.yield %new : !rows
  }
  %all = scf.for %j = %zero to %n step %one iter_args(%v = %half) -> (!rows) : i32 {
    %new, %p, %alpha = attn.softmax(%s, %k, %k, %v) : !rows, !tile, !rows
    scf.yield %new : !rows
  }
  tile.store(%out, %all)
}

// -----

// The first loop's result would no longer exist.
// CHECK-LABEL: tile.kernel halfway_result
// CHECK:      %half = scf.for
// CHECK:      %all = scf.for
// REMARK-NEXT: declined: this loop does not simply continue from the results of the one before it
tile.kernel halfway_result() {
^bb0(%n: i32, %out: !tile.ptr<i32>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %half = scf.for %i = %zero to %n step %one iter_args(%u = %n) -> (i32) : i32 {
    %next = tile.map add(%u, %i) : i32
    scf.yield %next : i32
  }
  %all = scf.for %j = %zero to %n step %one iter_args(%v = %half) -> (i32) : i32 {
    %next = tile.map add(%v, %j) : i32
    scf.yield %next : i32
  }
  tile.store(%out, %half)
  tile.store(%out, %all)
}

// -----

// The first loop would see a store that came after it.
// CHECK-LABEL: tile.kernel store_between
// CHECK:      %half = scf.for
// CHECK:      tile.store_box(%d, %init,
// CHECK-NEXT: %all = scf.for
// REMARK-NEXT: declined: this access lies between two loops that could otherwise be joined
!tile = tensor<4x8xf32>
tile.kernel store_between() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %half = scf.for %i = %zero to %n step %one iter_args(%u = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %i, %zero) : !tile
    %next = tile.map add(%u, %x) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %init, %zero, %zero)
  %all = scf.for %j = %zero to %n step %one iter_args(%v = %half) -> (!tile) : i32 {
    %y = tile.load_box(%d, %j, %zero) : !tile
    %next = tile.map add(%v, %y) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %all, %zero, %zero)
}

// -----

// One load cannot choose between descriptors.
// CHECK-LABEL: tile.kernel other_tensor
// CHECK:      %half = scf.for
// CHECK:      %all = scf.for
// REMARK-NEXT: declined: this loop does not load and multiply as the one before it does
!tile = tensor<4x8xf32>
tile.kernel other_tensor() {
^bb0(%d: !tile.descriptor<!tile>, %e: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %half = scf.for %i = %zero to %n step %one iter_args(%u = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %i, %zero) : !tile
    %next = tile.map add(%u, %x) : !tile
    scf.yield %next : !tile
  }
  %all = scf.for %j = %zero to %n step %one iter_args(%v = %half) -> (!tile) : i32 {
    %y = tile.load_box(%e, %j, %zero) : !tile
    %next = tile.map add(%v, %y) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %all, %zero, %zero)
}
