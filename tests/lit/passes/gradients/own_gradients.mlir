// RUN: attncc-opt %s -p 'attn-recall-state{inputs=0 outputs=1 axes=0},attn-differentiate{inputs=0},attn-own-gradients{separate=0}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Each program has a box of its own.
// CHECK-LABEL: tile.kernel once({{.*}}grad.job = "forward"
// CHECK-LABEL: tile.kernel once(
// CHECK:      tile.store_box(%gradient_of_X,
// REMARK: each element of this gradient has one term
!t = tensor<4x8xf32>
tile.kernel once() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %row, %zero) : !t
  tile.store_box(%Y, %x, %row, %zero)
}

// -----

// These boxes overlap.
// CHECK-LABEL: tile.kernel overlapping({{.*}}grad.job = "forward"
// CHECK-LABEL: tile.kernel overlapping(
// CHECK:      tile.store_box add(%gradient_of_X,
!t = tensor<4x8xf32>
tile.kernel overlapping() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %i, %zero) : !t
  tile.store_box(%Y, %x, %row, %zero)
}
