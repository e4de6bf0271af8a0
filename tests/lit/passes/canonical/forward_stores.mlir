// RUN: attncc-opt %s -p attn-forward-stores --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The loop's store is overwritten after it.
// CHECK-LABEL: tile.kernel detour
// CHECK-NOT:  tile.store
// CHECK:      tile.map select(%all, %twice, %x)
// CHECK-NEXT: scf.yield
// CHECK:      tile.store(%at, %end)
// REMARK: this load takes its values from the store before it
// REMARK-NEXT: this store is dropped
!v = tensor<16xf32>
!at = tensor<16x!tile.ptr<f32>>
tile.kernel detour() {
^bb0(%tmp: !tile.ptr<f32>, %out: !at, %lo: i32, %hi: i32, %by: i32, %x: !v, %all: tensor<16xi1>):
  %range = tile.range() : tensor<16xi32>
  %at = tile.map offset(%tmp, %range) : !at
  %end = scf.for %j = %lo to %hi step %by iter_args(%y = %x) -> (!v) : i32 {
    %twice = tile.map add(%y, %y) : !v
    tile.store(%at, %twice)
    %back = tile.load(%at, %all, %x) : !v
    scf.yield %back : !v
  }
  tile.store(%at, %end)
}

// -----

// Here it is read first.
// CHECK-LABEL: tile.kernel read_later
// CHECK:      tile.store(%at, %twice)
// CHECK-NEXT: tile.map select(%all, %twice, %x)
!v = tensor<16xf32>
!at = tensor<16x!tile.ptr<f32>>
tile.kernel read_later() {
^bb0(%tmp: !tile.ptr<f32>, %out: !at, %lo: i32, %hi: i32, %by: i32, %x: !v, %all: tensor<16xi1>):
  %range = tile.range() : tensor<16xi32>
  %at = tile.map offset(%tmp, %range) : !at
  %end = scf.for %j = %lo to %hi step %by iter_args(%y = %x) -> (!v) : i32 {
    %twice = tile.map add(%y, %y) : !v
    tile.store(%at, %twice)
    %back = tile.load(%at, %all, %x) : !v
    scf.yield %back : !v
  }
  %seen = tile.load(%at, %all, %end) : !v
  tile.store(%at, %end)
  tile.store(%out, %seen)
}

// -----

// A masked store may leave some of it.
// CHECK-LABEL: tile.kernel partly_overwritten
// CHECK:      tile.store(%at, %twice)
// CHECK-NEXT: tile.map select(%all, %twice, %x)
!v = tensor<16xf32>
!at = tensor<16x!tile.ptr<f32>>
tile.kernel partly_overwritten() {
^bb0(%tmp: !tile.ptr<f32>, %out: !at, %lo: i32, %hi: i32, %by: i32, %x: !v, %all: tensor<16xi1>):
  %range = tile.range() : tensor<16xi32>
  %at = tile.map offset(%tmp, %range) : !at
  %end = scf.for %j = %lo to %hi step %by iter_args(%y = %x) -> (!v) : i32 {
    %twice = tile.map add(%y, %y) : !v
    tile.store(%at, %twice)
    %back = tile.load(%at, %all, %x) : !v
    scf.yield %back : !v
  }
  tile.store(%at, %end, %all)
}

// -----

// Elements that share an address do not get their own values back.
// CHECK-LABEL: tile.kernel shared_addresses
// CHECK:      tile.store(%at, %twice)
// CHECK-NEXT: %back = tile.load
!v = tensor<16xf32>
!at = tensor<16x!tile.ptr<f32>>
tile.kernel shared_addresses() {
^bb0(%tmp: !tile.ptr<f32>, %out: !at, %lo: i32, %hi: i32, %by: i32, %x: !v, %all: tensor<16xi1>):
  %range = tile.range() : tensor<16xi32>
  %index = tile.map div(%range, %by) : tensor<16xi32>
  %at = tile.map offset(%tmp, %index) : !at
  %end = scf.for %j = %lo to %hi step %by iter_args(%y = %x) -> (!v) : i32 {
    %twice = tile.map add(%y, %y) : !v
    tile.store(%at, %twice)
    %back = tile.load(%at, %all, %x) : !v
    scf.yield %back : !v
  }
  tile.store(%at, %end)
}
