// RUN: attncc-opt %s -p attn-fold-row-sums --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Each of 8 partial sums starts with an eighth of the first value, and is rescaled as the sum was.
// CHECK-LABEL: tile.kernel rescaled
// CHECK:      %[[EIGHTH:.*]] = tile.constant 0.125 : f32
// CHECK-NEXT: tile.map mul(%init, %[[EIGHTH]])
// CHECK:      %[[PARTS:.*]] = scf.for {{.*}} -> (tensor<4x8xf32>)
// CHECK-NEXT:   %[[FOLDED:.*]] = attn.fold add(%p) : tensor<4x8xf32>
// CHECK-NEXT:   %[[ALPHA:.*]] = tile.expand(%alpha) <axis = 1>
// CHECK-NEXT:   %[[KEPT:.*]] = tile.map mul(%{{.*}}, %[[ALPHA]])
// CHECK-NEXT:   tile.map add(%[[KEPT]], %[[FOLDED]])
// CHECK:      %[[TOTAL:.*]] = tile.reduce add(%[[PARTS]]) <axis = 1>
// CHECK-NEXT: tile.store(%out, %[[TOTAL]])
// REMARK: attn-fold-row-sums: each thread sums its own columns until the loop ends
!rows = tensor<4xf32>
tile.kernel rescaled() {
^bb0(%p: tensor<4x16xf32>, %init: !rows, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>, %alpha: !rows):
  %total = scf.for %j = %lo to %hi step %by iter_args(%l = %init) -> (!rows) : i32 {
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    scf.yield %next : !rows
  }
  tile.store(%out, %total)
}

// -----

// A sum that each step reads must be whole in each step.
// CHECK-LABEL: tile.kernel read_in_loop
// CHECK-NOT:  attn.fold
// CHECK:      %next = tile.map add(%l, %sum)
!rows = tensor<4xf32>
tile.kernel read_in_loop() {
^bb0(%p: tensor<4x16xf32>, %init: !rows, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %total = scf.for %j = %lo to %hi step %by iter_args(%l = %init) -> (!rows) : i32 {
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %next = tile.map add(%l, %sum) : !rows
    tile.store(%out, %next)
    scf.yield %next : !rows
  }
  tile.store(%out, %total)
}

// -----

// Fewer than 8 columns cannot be folded to 8.
// CHECK-LABEL: tile.kernel narrow
// CHECK-NOT:  attn.fold
// CHECK:      %next = tile.map add(%l, %sum)
!rows = tensor<4xf32>
tile.kernel narrow() {
^bb0(%p: tensor<4x4xf32>, %init: !rows, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %total = scf.for %j = %lo to %hi step %by iter_args(%l = %init) -> (!rows) : i32 {
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %next = tile.map add(%l, %sum) : !rows
    scf.yield %next : !rows
  }
  tile.store(%out, %total)
}

// -----

// A sum of row maxima is no sum of elements.
// CHECK-LABEL: tile.kernel maxima
// CHECK-NOT:  attn.fold
// CHECK:      %next = tile.map add(%l, %sum)
!rows = tensor<4xf32>
tile.kernel maxima() {
^bb0(%p: tensor<4x16xf32>, %init: !rows, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %total = scf.for %j = %lo to %hi step %by iter_args(%l = %init) -> (!rows) : i32 {
    %sum = tile.reduce max(%p) <axis = 1> : !rows
    %next = tile.map add(%l, %sum) : !rows
    scf.yield %next : !rows
  }
  tile.store(%out, %total)
}

// -----

// A column sum crosses warps.
// CHECK-LABEL: tile.kernel columns
// CHECK-NOT:  attn.fold
// CHECK:      %next = tile.map add(%l, %sum)
!rows = tensor<4xf32>
tile.kernel columns() {
^bb0(%p: tensor<16x4xf32>, %init: !rows, %lo: i32, %hi: i32, %by: i32, %out: tensor<4x!tile.ptr<f32>>):
  %total = scf.for %j = %lo to %hi step %by iter_args(%l = %init) -> (!rows) : i32 {
    %sum = tile.reduce add(%p) <axis = 0> : !rows
    %next = tile.map add(%l, %sum) : !rows
    scf.yield %next : !rows
  }
  tile.store(%out, %total)
}
