// RUN: attncc-opt %s -p attn-merge-branches --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The condition implies the mask, and the work that both arms do leaves the branch too.
// CHECK-LABEL: tile.kernel implied
// CHECK:      %[[BOUND:.*]] = tile.map lt(%{{.*}}, %n)
// CHECK-NEXT: %[[INSIDE:.*]] = tile.expand(%[[BOUND]])
// CHECK-NEXT: %x = tile.load(%at, %[[INSIDE]], %zeros)
// CHECK-NEXT: %doubled = tile.map add(%x, %x)
// CHECK-NEXT: tile.store_box(%d, %doubled
// REMARK: one load before the branch serves both of its arms
!t = tensor<1x16xf16>
!index = tensor<1x16xi32>
!at = tensor<1x16x!tile.ptr<f16>>
!mask = tensor<1x16xi1>
tile.kernel implied() <divisors = [16, 16, 16, 16]> {
^bb0(%base: !tile.ptr<f16>, %j: i32, %n: i32, %d: !tile.descriptor<!t>):
  %true = tile.constant 1 : i1
  %all = tile.broadcast(%true) : !mask
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : !t
  %width = tile.constant 16 : i32
  %range = tile.range() : tensor<16xi32>
  %row = tile.expand(%range) <axis = 0> : !index
  %keys = tile.map add(%row, %j) : !index
  %at = tile.map offset(%base, %keys) : !at
  %end = tile.map add(%j, %width) : i32
  %whole = tile.map le(%end, %n) : i1
  %k = scf.if %whole -> (!t) {
    %x = tile.load(%at, %all, %zeros) : !t
    %doubled = tile.map add(%x, %x) : !t
    scf.yield %doubled : !t
  } else {
    %inside = tile.map lt(%keys, %n) : !mask
    %y = tile.load(%at, %inside, %zeros) : !t
    %twice = tile.map add(%y, %y) : !t
    scf.yield %twice : !t
  }
  tile.store_box(%d, %k, %j, %j)
}

// -----

// This one does not.
// CHECK-LABEL: tile.kernel not_implied
// CHECK:      %[[EITHER:.*]] = tile.map or(%{{.*}}, %whole)
// CHECK-NEXT: %[[MASK:.*]] = tile.expand(%[[EITHER]])
// CHECK-NEXT: %x = tile.load(%at, %[[MASK]], %zeros)
// CHECK-NOT:  scf.if
!t = tensor<1x16xf16>
!index = tensor<1x16xi32>
!at = tensor<1x16x!tile.ptr<f16>>
!mask = tensor<1x16xi1>
tile.kernel not_implied() <divisors = [16, 16, 16, 16]> {
^bb0(%base: !tile.ptr<f16>, %j: i32, %n: i32, %d: !tile.descriptor<!t>):
  %true = tile.constant 1 : i1
  %all = tile.broadcast(%true) : !mask
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : !t
  %width = tile.constant 16 : i32
  %range = tile.range() : tensor<16xi32>
  %row = tile.expand(%range) <axis = 0> : !index
  %keys = tile.map add(%row, %j) : !index
  %at = tile.map offset(%base, %keys) : !at
  %end = tile.map add(%j, %width) : i32
  %whole = tile.map le(%j, %n) : i1
  %k = scf.if %whole -> (!t) {
    %x = tile.load(%at, %all, %zeros) : !t
    %doubled = tile.map add(%x, %x) : !t
    scf.yield %doubled : !t
  } else {
    %inside = tile.map lt(%keys, %n) : !mask
    %y = tile.load(%at, %inside, %zeros) : !t
    %twice = tile.map add(%y, %y) : !t
    scf.yield %twice : !t
  }
  tile.store_box(%d, %k, %j, %j)
}

// -----

// A load may not pass a store.
// CHECK-LABEL: tile.kernel written_first
// CHECK:      scf.if
// CHECK:      %x = tile.load
// REMARK-NEXT: declined: this load stays in its branch: its arm writes to memory before it
!t = tensor<1x16xf16>
!index = tensor<1x16xi32>
!at = tensor<1x16x!tile.ptr<f16>>
!mask = tensor<1x16xi1>
tile.kernel written_first() <divisors = [16, 16, 16, 16]> {
^bb0(%base: !tile.ptr<f16>, %j: i32, %n: i32, %d: !tile.descriptor<!t>):
  %true = tile.constant 1 : i1
  %all = tile.broadcast(%true) : !mask
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : !t
  %width = tile.constant 16 : i32
  %range = tile.range() : tensor<16xi32>
  %row = tile.expand(%range) <axis = 0> : !index
  %keys = tile.map add(%row, %j) : !index
  %at = tile.map offset(%base, %keys) : !at
  %end = tile.map add(%j, %width) : i32
  %whole = tile.map le(%end, %n) : i1
  %k = scf.if %whole -> (!t) {
    tile.store(%at, %zeros)
    %x = tile.load(%at, %all, %zeros) : !t
    %doubled = tile.map add(%x, %x) : !t
    scf.yield %doubled : !t
  } else {
    %inside = tile.map lt(%keys, %n) : !mask
    %y = tile.load(%at, %inside, %zeros) : !t
    %twice = tile.map add(%y, %y) : !t
    scf.yield %twice : !t
  }
  tile.store_box(%d, %k, %j, %j)
}

// -----

// A mask that may end within a run would slow the whole tiles down.
// CHECK-LABEL: tile.kernel ragged_runs
// CHECK:      scf.if
// CHECK:      %x = tile.load
// REMARK-NEXT: declined: {{.*}} not contiguous in the same runs
!t = tensor<1x16xf16>
!index = tensor<1x16xi32>
!at = tensor<1x16x!tile.ptr<f16>>
!mask = tensor<1x16xi1>
tile.kernel ragged_runs() <divisors = [16, 16, 1, 16]> {
^bb0(%base: !tile.ptr<f16>, %j: i32, %n: i32, %d: !tile.descriptor<!t>):
  %true = tile.constant 1 : i1
  %all = tile.broadcast(%true) : !mask
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : !t
  %width = tile.constant 16 : i32
  %range = tile.range() : tensor<16xi32>
  %row = tile.expand(%range) <axis = 0> : !index
  %keys = tile.map add(%row, %j) : !index
  %at = tile.map offset(%base, %keys) : !at
  %end = tile.map add(%j, %width) : i32
  %whole = tile.map le(%end, %n) : i1
  %k = scf.if %whole -> (!t) {
    %x = tile.load(%at, %all, %zeros) : !t
    %doubled = tile.map add(%x, %x) : !t
    scf.yield %doubled : !t
  } else {
    %inside = tile.map lt(%keys, %n) : !mask
    %y = tile.load(%at, %inside, %zeros) : !t
    %twice = tile.map add(%y, %y) : !t
    scf.yield %twice : !t
  }
  tile.store_box(%d, %k, %j, %j)
}

// -----

// Boxes of one descriptor differ only in their coordinates.
// CHECK-LABEL: tile.kernel boxes
// CHECK:      %[[ROW:.*]] = tile.map select(%first, %j, %n)
// CHECK-NEXT: %x = tile.load_box(%d, %[[ROW]], %j)
// CHECK-NOT:  scf.if
!t = tensor<1x16xf16>
!index = tensor<1x16xi32>
!at = tensor<1x16x!tile.ptr<f16>>
!mask = tensor<1x16xi1>
tile.kernel boxes() <divisors = [16, 16, 16, 16]> {
^bb0(%base: !tile.ptr<f16>, %j: i32, %n: i32, %d: !tile.descriptor<!t>):
  %true = tile.constant 1 : i1
  %all = tile.broadcast(%true) : !mask
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : !t
  %width = tile.constant 16 : i32
  %range = tile.range() : tensor<16xi32>
  %row = tile.expand(%range) <axis = 0> : !index
  %first = tile.map lt(%j, %width) : i1
  %k = scf.if %first -> (!t) {
    %x = tile.load_box(%d, %j, %j) : !t
    scf.yield %x : !t
  } else {
    %y = tile.load_box(%d, %n, %j) : !t
    scf.yield %y : !t
  }
  %start = tile.broadcast(%zero) : tensor<1x1xf16>
  %product = tile.dot(%k, %k, %start) <transpose_b> : tensor<1x1xf16>
  %stretched = tile.broadcast(%product) : !t
  tile.store_box(%d, %stretched, %j, %j)
}
