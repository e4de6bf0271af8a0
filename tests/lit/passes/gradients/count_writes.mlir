// RUN: attncc-opt %s -p 'attn-count-writes{outputs=1 separate=1 axes=0}' --split-input-file > %t
// RUN: filecheck %s < %t

// Every program stores the same box, so the stores are counted.
// CHECK-LABEL: tile.kernel shared({{.*}}grad.job = "count"
// CHECK:     tile.store_box add(%count_of_Y,
// CHECK-LABEL: tile.kernel shared(
// CHECK:     tile.store_box(%Y, %x,
!t = tensor<4x8xf32>
tile.kernel shared() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %row, %zero) : !t
  tile.store_box(%Y, %x, %zero, %zero)
}

// -----

// Each program has a box of its own.
// CHECK-NOT: "count"
// CHECK:     tile.kernel exclusive(
// CHECK-NOT: count_of_Y
!t = tensor<4x8xf32>
tile.kernel exclusive() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %row, %zero) : !t
  tile.store_box(%Y, %x, %row, %zero)
}
