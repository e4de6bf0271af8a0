// RUN: attncc-opt %s -p 'attn-recall-state{inputs=0 outputs=1 axes=0},attn-differentiate{inputs=0}' --split-input-file > %t
// RUN: filecheck %s < %t

// A store becomes a load, and a load an addition.
// CHECK-LABEL: tile.kernel sine({{.*}}grad.job = "forward"
// CHECK-LABEL: tile.kernel sine(
// CHECK:      %x = tile.load_box(%X, %row, %zero)
// CHECK-NEXT: %dy = tile.load_box(%cotangent_of_Y, %row, %zero)
// CHECK-NEXT: tile.map cos(%x)
// CHECK:      tile.store_box add(%gradient_of_X, %dx, %row, %zero)
// CHECK-NEXT: }
!t = tensor<4x8xf32>
tile.kernel sine() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %row, %zero) : !t
  %y = tile.map sin(%x) : !t
  tile.store_box(%Y, %y, %row, %zero)
}

// -----

// A sum has one cotangent for all steps, so the loop carries nothing.
// CHECK-LABEL: tile.kernel sum({{.*}}grad.job = "forward"
// CHECK-LABEL: tile.kernel sum(
// CHECK:      scf.for %j = %zero to %n step %one : i32
// CHECK:        tile.store_box add(%gradient_of_X, %{{.*}}, %j, %zero)
!t = tensor<4x8xf32>
tile.kernel sum() {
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

// Other loops run backward, and carry the cotangent.
// CHECK-LABEL: tile.kernel product({{.*}}grad.job = "record"
// CHECK-LABEL: tile.kernel product(
// CHECK:      scf.for %j = {{.*}} iter_args(%dstate =
// CHECK-NEXT:   tile.map sub(%{{.*}}, %j)
// CHECK:        grad.recall(
// CHECK:      tile.store_box add(%gradient_of_X, %{{.*}}, %row, %zero)
!t = tensor<4x8xf32>
tile.kernel product() {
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

// -----

// A branch is taken again, and both arms give their term through one result.
// CHECK-LABEL: tile.kernel branch({{.*}}grad.job = "forward"
// CHECK-LABEL: tile.kernel branch(
// CHECK:      %dx = scf.if %first -> (tensor<4x8xf32>)
// CHECK:        tile.map cos(%x)
// CHECK:      } else {
// CHECK-NEXT:   scf.yield %dy :
!t = tensor<4x8xf32>
tile.kernel branch() {
^bb0(%X: !tile.descriptor<!t>, %Y: !tile.descriptor<!t>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %i = tile.program_id() <axis = 0> : i32
  %row = tile.map mul(%i, %four) : i32
  %x = tile.load_box(%X, %row, %zero) : !t
  %first = tile.map lt(%i, %n) : i1
  %y = scf.if %first -> (!t) {
    %sine = tile.map sin(%x) : !t
    scf.yield %sine : !t
  } else {
    scf.yield %x : !t
  }
  tile.store_box(%Y, %y, %row, %zero)
}
