// RUN: attncc-opt %s -p 'attn-recall-state{inputs=0 outputs=1 axes=0},attn-unfold-grid' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The kernel takes both a quotient and a remainder.
// CHECK-LABEL: tile.kernel folded({{.*}}grad.job = "forward"
// CHECK-LABEL: tile.kernel folded({{.*}}grad.grid = {{\[\[}}"max", ["arg", 2 : i64]
// CHECK:      %[[LOW:.*]] = tile.program_id() <axis = 0>
// CHECK-NEXT: %[[HIGH:.*]] = tile.program_id() <axis = 1>
// CHECK:      scf.if
// CHECK-NEXT:   tile.load_box(%X, %[[HIGH]], %[[LOW]])
// REMARK: grid axis 0 is unfolded into two
!t = tensor<4x8xf32>
tile.kernel folded() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %high = tile.map div(%i, %n) : i32
  %low = tile.map rem(%i, %n) : i32
  %x = tile.load_box(%X, %high, %low) : !t
  tile.store_box(%Y, %x, %high, %low)
}

// -----

// A quotient alone, as of grouped heads, is left.
// CHECK-LABEL: tile.kernel grouped({{.*}}grad.job = "forward"
// CHECK-NOT:  <axis = 1>
!t = tensor<4x8xf32>
tile.kernel grouped() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %high = tile.map div(%i, %n) : i32
  %x = tile.load_box(%X, %high, %zero) : !t
  tile.store_box(%Y, %x, %row, %zero)
}
