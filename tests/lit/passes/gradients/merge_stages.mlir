// RUN: attncc-opt %s -p 'attn-merge-stages' --split-input-file > %t
// RUN: filecheck %s < %t

// The second kernel has twice the programs, so the first is split. Both then load the same box.
// CHECK-LABEL: tile.kernel whole(
// CHECK:      %[[X:.*]] = tile.load_box({{.*}} : tensor<16x8xf32>
// CHECK-NEXT: tile.store_box(%A, %[[X]],
// CHECK-NEXT: tile.store_box(%B, %[[X]],
// CHECK-NOT:  tile.kernel
!whole = tensor<32x8xf32>
!half = tensor<16x8xf32>
tile.kernel whole() <sources = [["arg", 0], ["arg", 1]]> attributes {grad.job = "stage", grad.grid = [["arg", 3], ["constant", 1], ["constant", 1]]} {
^bb0(%X: !tile.descriptor<!whole>, %A: !tile.descriptor<!whole>):
  %zero = tile.constant 0 : i32
  %rows = tile.constant 32 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %rows) : i32
  %x = tile.load_box(%X, %row, %zero) : !whole
  tile.store_box(%A, %x, %row, %zero)
}
tile.kernel halves() <sources = [["arg", 0], ["arg", 2]]> attributes {grad.job = "stage", grad.grid = [["mul", ["arg", 3], ["constant", 2]], ["constant", 1], ["constant", 1]]} {
^bb0(%X: !tile.descriptor<!half>, %B: !tile.descriptor<!half>):
  %zero = tile.constant 0 : i32
  %rows = tile.constant 16 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %rows) : i32
  %x = tile.load_box(%X, %row, %zero) : !half
  tile.store_box(%B, %x, %row, %zero)
}

// -----

// The second kernel also reads what the first writes.
// CHECK-LABEL: tile.kernel writer(
// CHECK:       tile.kernel reader(
!t = tensor<16x8xf32>
tile.kernel writer() <sources = [["arg", 0], ["arg", 1]]> attributes {grad.job = "stage"} {
^bb0(%X: !tile.descriptor<!t>, %A: !tile.descriptor<!t>):
  %i = tile.program_id() <axis = 0> : i32
  %x = tile.load_box(%X, %i, %i) : !t
  tile.store_box(%A, %x, %i, %i)
}
tile.kernel reader() attributes {grad.job = "stage"} {
^bb0(%X: !tile.descriptor<!t>, %A: !tile.descriptor<!t>, %B: !tile.descriptor<!t>):
  %i = tile.program_id() <axis = 0> : i32
  %x = tile.load_box(%X, %i, %i) : !t
  %a = tile.load_box(%A, %i, %i) : !t
  %sum = tile.map add(%x, %a) : !t
  tile.store_box(%B, %sum, %i, %i)
}
