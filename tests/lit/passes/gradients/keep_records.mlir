// RUN: attncc-opt %s -p 'attn-recall-state{inputs=0 outputs=1 axes=0},attn-differentiate{inputs=0},attn-keep-records' --split-input-file > %t
// RUN: filecheck %s < %t

// The sum is squared, so its derivative needs its value.
// CHECK-LABEL: tile.kernel needed({{.*}}grad.job = "forward"
// CHECK:      tile.map offset(%record0_,
// CHECK:      tile.store(%{{.*}}, %y)
// CHECK-LABEL: tile.kernel needed(
// CHECK-NOT:  grad.recall
// CHECK:      %y = tile.load(
!t = tensor<4x8xf32>
tile.kernel needed() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %start = tile.load_box(%X, %row, %zero) : !t
  %y = scf.for %j = %zero to %n step %one iter_args(%state = %start) -> (!t) : i32 {
    %x = tile.load_box(%X, %j, %zero) : !t
    %next = tile.map add(%state, %x) : !t
    scf.yield %next : !t
  }
  %z = tile.map mul(%y, %y) : !t
  tile.store_box(%Y, %z, %row, %zero)
}

// -----

// This one is not, so its note is dropped.
// CHECK-LABEL: tile.kernel unneeded({{.*}}grad.job = "forward"
// CHECK-NOT:  grad.note
// CHECK-NOT:  %record
// CHECK-LABEL: tile.kernel unneeded(
!t = tensor<4x8xf32>
tile.kernel unneeded() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %start = tile.load_box(%X, %row, %zero) : !t
  %y = scf.for %j = %zero to %n step %one iter_args(%state = %start) -> (!t) : i32 {
    %x = tile.load_box(%X, %j, %zero) : !t
    %next = tile.map add(%state, %x) : !t
    scf.yield %next : !t
  }
  %z = tile.map add(%y, %start) : !t
  tile.store_box(%Y, %z, %row, %zero)
}

// -----

// Kernels with a tape run on a window of the grid.
// CHECK-LABEL: tile.kernel taped({{.*}}grad.job = "record"
// CHECK:      tile.map max(%first0_,
// CHECK:      tile.map offset(%tape0_,
// CHECK-LABEL: tile.kernel taped(
// CHECK:      tile.map max(%first0_,
!t = tensor<4x8xf32>
tile.kernel taped() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %start = tile.load_box(%X, %row, %zero) : !t
  %y = scf.for %j = %zero to %n step %one iter_args(%state = %start) -> (!t) : i32 {
    %x = tile.load_box(%X, %j, %zero) : !t
    %next = tile.map mul(%state, %x) : !t
    scf.yield %next : !t
  }
  %z = tile.map mul(%y, %y) : !t
  tile.store_box(%Y, %z, %row, %zero)
}
