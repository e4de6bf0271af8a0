// RUN: attncc-opt %s -p attn-prefetch-scales --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A loop with no step loads nothing, and the last step loads its own scale again.
// CHECK-LABEL: tile.kernel ahead
// CHECK:      %[[RUNS:.*]] = tile.map lt(%zero, %n)
// CHECK:      %[[MASK:.*]] = tile.map and(%on, %[[RUNS]])
// CHECK:      %[[FIRST:.*]] = tile.load(%{{.*}}, %[[MASK]], %k)
// CHECK:      scf.for %j = {{.*}}, %[[SCALE:[a-z_0-9]*]] = %[[FIRST]])
// CHECK:        %[[STEP:.*]] = tile.map min(
// CHECK-NEXT:   tile.map offset(%scales, %[[STEP]])
// CHECK:        %[[NEXT:.*]] = tile.load(
// CHECK-NEXT:   %s = tile.map mul(%x, %[[SCALE]])
// CHECK:        scf.yield %new, %next, %[[NEXT]]
// REMARK: attn-prefetch-scales: this scalar is loaded a step ahead
!tile = tensor<8x8xf32>
!rows = tensor<8xf32>
tile.kernel ahead() {
^bb0(%d: !tile.descriptor<!tile>, %scales: !tile.ptr<f32>, %table: !tile.ptr<i32>, %n: i32, %floors: !rows, %k: f32, %on: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %max, %total = scf.for %j = %zero to %n step %one iter_args(%m = %floors, %sum = %floors) -> (!rows, !rows) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %place = tile.map offset(%scales, %j) : !tile.ptr<f32>
    %scale = tile.load(%place, %on, %k) : f32
    %s = tile.map mul(%x, %scale) : !tile
    %new, %p, %alpha = attn.softmax(%s, %k, %k, %m) : !rows, !tile, !rows
    %next = tile.reduce add(%p) <axis = 1> : !rows
    scf.yield %new, %next : !rows, !rows
  }
  %column = tile.expand(%total) <axis = 1> : tensor<8x1xf32>
  %all = tile.broadcast(%column) : !tile
  tile.store_box(%d, %all, %zero, %zero)
}

// -----

// An index is loaded ahead too, but not what it leads to.
// CHECK-LABEL: tile.kernel indirect
// CHECK:      scf.for %j = {{.*}}, %[[PAGE:[a-z_0-9]*]] = %{{[a-z_0-9]*}}) ->
// CHECK:        %place = tile.map offset(%scales, %[[PAGE]])
// CHECK-NEXT:   %scale = tile.load(%place, %on, %k)
// CHECK-NEXT:   %s = tile.map mul(%x, %scale)
// REMARK: declined: this load is not prefetched: its address does not follow from the number of the step
!tile = tensor<8x8xf32>
!rows = tensor<8xf32>
tile.kernel indirect() {
^bb0(%d: !tile.descriptor<!tile>, %scales: !tile.ptr<f32>, %table: !tile.ptr<i32>, %n: i32, %floors: !rows, %k: f32, %on: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %max, %total = scf.for %j = %zero to %n step %one iter_args(%m = %floors, %sum = %floors) -> (!rows, !rows) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %entry = tile.map offset(%table, %j) : !tile.ptr<i32>
    %page = tile.load(%entry, %on, %zero) : i32
    %place = tile.map offset(%scales, %page) : !tile.ptr<f32>
    %scale = tile.load(%place, %on, %k) : f32
    %s = tile.map mul(%x, %scale) : !tile
    %new, %p, %alpha = attn.softmax(%s, %k, %k, %m) : !rows, !tile, !rows
    %next = tile.reduce add(%p) <axis = 1> : !rows
    scf.yield %new, %next : !rows, !rows
  }
  %column = tile.expand(%total) <axis = 1> : tensor<8x1xf32>
  %all = tile.broadcast(%column) : !tile
  tile.store_box(%d, %all, %zero, %zero)
}

// -----

// The loop may write the next step's scale.
// CHECK-LABEL: tile.kernel writes
// CHECK:      %scale = tile.load(%place, %on, %k)
// CHECK-NEXT: %s = tile.map mul(%x, %scale)
// REMARK: declined: this load is not prefetched: it may read what is written while the kernel runs
!tile = tensor<8x8xf32>
!rows = tensor<8xf32>
tile.kernel writes() {
^bb0(%d: !tile.descriptor<!tile>, %scales: !tile.ptr<f32>, %table: !tile.ptr<i32>, %n: i32, %floors: !rows, %k: f32, %on: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %max, %total = scf.for %j = %zero to %n step %one iter_args(%m = %floors, %sum = %floors) -> (!rows, !rows) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %place = tile.map offset(%scales, %j) : !tile.ptr<f32>
    %scale = tile.load(%place, %on, %k) : f32
    %s = tile.map mul(%x, %scale) : !tile
    %new, %p, %alpha = attn.softmax(%s, %k, %k, %m) : !rows, !tile, !rows
    %after = tile.map offset(%place, %one) : !tile.ptr<f32>
    tile.store(%after, %k)
    %next = tile.reduce add(%p) <axis = 1> : !rows
    scf.yield %new, %next : !rows, !rows
  }
  %column = tile.expand(%total) <axis = 1> : tensor<8x1xf32>
  %all = tile.broadcast(%column) : !tile
  tile.store_box(%d, %all, %zero, %zero)
}
