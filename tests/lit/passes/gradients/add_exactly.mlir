// RUN: attncc-opt %s -p 'attn-recall-state{inputs=0 outputs=1 axes=0},attn-differentiate{inputs=0},attn-own-gradients{separate=0},attn-add-exactly' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// An addition becomes two, of whole numbers.
// CHECK-LABEL: tile.kernel added({{.*}}grad.job = "forward"
// CHECK-LABEL: tile.kernel added(
// CHECK-NOT:  tile.store_box
// CHECK:      tile.map floor(
// CHECK:      tile.atomic add({{.*}} : tensor<4x8xf64>
// CHECK:      tile.atomic add({{.*}} : tensor<4x8xf64>
// REMARK: this addition is exact
!t = tensor<4x8xf32>
tile.kernel added() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %i, %zero) : !t
  tile.store_box(%Y, %x, %row, %zero)
}

// -----

// A gradient that is stored has no order.
// CHECK-LABEL: tile.kernel stored({{.*}}grad.job = "forward"
// CHECK-NOT:  tile.atomic
!t = tensor<4x8xf32>
tile.kernel stored() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %row, %zero) : !t
  tile.store_box(%Y, %x, %row, %zero)
}
