// RUN: attncc-opt %s -p 'attn-recall-state{inputs=0 outputs=1 axes=0},attn-differentiate{inputs=0},attn-guard-boxes' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The start is an argument.
// CHECK-LABEL: tile.kernel doubtful({{.*}}grad.job = "forward"
// CHECK-LABEL: tile.kernel doubtful(
// CHECK:      %[[SAFE:.*]] = tile.map ge(%n, %zero)
// CHECK-NEXT: scf.if %[[SAFE]]
// CHECK-NEXT:   tile.store_box add(%gradient_of_X,
// CHECK:      } else {
// CHECK:        tile.atomic add(
// REMARK: this box may start before its tensor
!t = tensor<4x8xf32>
tile.kernel doubtful() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %n, %zero) : !t
  tile.store_box(%Y, %x, %row, %zero)
}

// -----

// A program's number is never negative.
// CHECK-LABEL: tile.kernel safe({{.*}}grad.job = "forward"
// CHECK-NOT:  scf.if
!t = tensor<4x8xf32>
tile.kernel safe() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %row, %zero) : !t
  tile.store_box(%Y, %x, %row, %zero)
}
