// RUN: attncc-opt %s -p attn-skip-empty-tiles --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// One bisection finds the first step that may keep something, and another the end. Each tries its own end first.
// CHECK-LABEL: tile.kernel diagonal
// CHECK:      %[[LAST:.*]] = tile.map sub(%n, %one)
// CHECK:      %first, %{{.*}} = scf.while (%{{.*}} = %zero, %{{.*}} = %n, %{{.*}} = %zero)
// CHECK:      %end, %{{.*}} = scf.while (%{{.*}} = %first, %{{.*}} = %n, %{{.*}} = %[[LAST]])
// CHECK:      %live_steps = tile.map sub(%end, %first)
// CHECK-NEXT: scf.for %j = %zero to %live_steps
// CHECK-NEXT:   %[[STEP:.*]] = tile.map add(%j, %first)
// CHECK-NEXT:   tile.load_box(%d, %[[STEP]], %zero)
// CHECK:        tile.map select(%{{.*}}, %x, %fill)
// REMARK: attn-skip-empty-tiles: tiles that the mask empties are skipped, leaving 1 range(s)
!tile = tensor<4x8xf32>
tile.kernel diagonal() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %start: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %range = tile.range() : tensor<4xi32>
  %rows = tile.expand(%range) <axis = 1> : tensor<4x1xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %key = tile.map sub(%j, %start) : i32
    %keep = tile.map eq(%rows, %key) : tensor<4x1xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// Each side of an `or` has a range of its own, and the count jumps the gap between them.
// CHECK-LABEL: tile.kernel prefix_or_window
// CHECK:      scf.for %j = %zero to %live_steps
// CHECK-NEXT:   %[[PAST:.*]] = tile.map ge(%j,
// CHECK-NEXT:   %[[SKIPPED:.*]] = tile.map select(%[[PAST]],
// CHECK-NEXT:   %[[STEP:.*]] = tile.map add(%j, %[[SKIPPED]])
// CHECK-NEXT:   tile.load_box(%d, %[[STEP]], %zero)
// REMARK-NEXT: leaving 2 range(s)
!tile = tensor<4x8xf32>
tile.kernel prefix_or_window() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %prefix: i32, %window: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %early = tile.map lt(%j, %prefix) : i1
    %late = tile.map ge(%j, %window) : i1
    %keep = tile.map or(%early, %late) : i1
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// Scores of -inf leave a softmax and its sums as they are.
// CHECK-LABEL: tile.kernel softmax
// CHECK:      scf.for %j = %zero to %live_steps
// REMARK-NEXT: leaving 1 range(s)
!tile = tensor<4x8xf32>
!rows = tensor<4xf32>
tile.kernel softmax() {
^bb0(%s: !tile, %k: f32, %n: i32, %limit: i32, %init: !rows, %out: tensor<4x!tile.ptr<f32>>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %floor = tile.constant -inf : f32
  %max, %total = scf.for %j = %zero to %n step %one iter_args(%m = %init, %l = %init) -> (!rows, !rows) : i32 {
    %keep = tile.map lt(%j, %limit) : i1
    %masked = tile.map select(%keep, %s, %floor) : !tile
    %new, %p, %alpha = attn.softmax(%masked, %k, %k, %m) : !rows, !tile, !rows
    %sum = tile.reduce add(%p) <axis = 1> : !rows
    %kept = tile.map mul(%l, %alpha) : !rows
    %next = tile.map add(%kept, %sum) : !rows
    scf.yield %new, %next : !rows, !rows
  }
  tile.store(%out, %total)
} loc("softmax":1:0)

// -----

// A large negative fill is not nothing.
// CHECK-LABEL: tile.kernel finite_fill
// CHECK-NOT:  scf.while
// CHECK:      scf.for %j = %zero to %n step
// REMARK-NEXT: declined: a fully masked tile would still change the result, so none is skipped
!tile = tensor<4x8xf32>
tile.kernel finite_fill() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant -1.0e+06 : f32
  %range = tile.range() : tensor<4xi32>
  %rows = tile.expand(%range) <axis = 1> : tensor<4x1xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %keep = tile.map ge(%rows, %j) : tensor<4x1xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// A step that stores has to run.
// CHECK-LABEL: tile.kernel writes
// CHECK-NOT:  scf.while
// CHECK:      scf.for %j = %zero to %n step
// REMARK-NEXT: declined: every step writes to memory, so none is skipped
!tile = tensor<4x8xf32>
tile.kernel writes() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %range = tile.range() : tensor<4xi32>
  %rows = tile.expand(%range) <axis = 1> : tensor<4x1xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %keep = tile.map ge(%rows, %j) : tensor<4x1xi1>
    tile.store_box(%d, %x, %j, %one)
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// A mask that comes from data has no bounds.
// CHECK-LABEL: tile.kernel data_mask
// CHECK-NOT:  scf.while
// CHECK:      scf.for %j = %zero to %n step
// REMARK-NEXT: declined: no tile that the loop visits is known to be empty
!tile = tensor<4x8xf32>
tile.kernel data_mask() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %keep = tile.map gt(%x, %init) : tensor<4x8xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// A product that may wrap has bounds only over the steps between which it does not.
// CHECK-LABEL: tile.kernel hashed
// CHECK:      scf.while
// CHECK:        tile.map mul_wrap
// CHECK:        tile.map leu
// CHECK:        tile.constant -2147483648 : i32
// CHECK:      scf.for %j = %zero to %live_steps step
// REMARK-NEXT: tiles that the mask empties are skipped
!tile = tensor<4x8xf32>
tile.kernel hashed() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %prime = tile.constant 1000000007 : i32
  %range = tile.range() : tensor<4xi32>
  %rows = tile.expand(%range) <axis = 1> : tensor<4x1xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %hash = tile.map mul_wrap(%j, %prime) : i32
    %keep = tile.map ge(%rows, %hash) : tensor<4x1xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
} loc("hashed":1:0)

// -----

// A step that would add zeros to memory is idle too. One that would store them is not.
// CHECK-LABEL: tile.kernel adding
// CHECK:      scf.for %j = %zero to %live_steps
// CHECK:      scf.for %i = %zero to %n step
// REMARK-NEXT: tiles that the mask empties are skipped
// REMARK-NEXT: declined: every step writes to memory
!tile = tensor<4x8xf32>
tile.kernel adding() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %x: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %range = tile.range() : tensor<4xi32>
  %rows = tile.expand(%range) <axis = 1> : tensor<4x1xi32>
  scf.for %j = %zero to %n step %one : i32 {
    %keep = tile.map ge(%rows, %j) : tensor<4x1xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    tile.store_box add(%d, %masked, %j, %zero)
  }
  scf.for %i = %zero to %n step %one : i32 {
    %keep = tile.map ge(%rows, %i) : tensor<4x1xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    tile.store_box(%d, %masked, %i, %zero)
  }
} loc("adding":1:0)

// -----

// A remainder leaves gaps. The lanes of a warp test the steps, and the loop counts the bits that they set.
// CHECK-LABEL: tile.kernel repeats
// CHECK:      %first = tile.reduce min(
// CHECK:      %live_steps{{.*}} = scf.while
// CHECK:        %is_live{{.*}} = tile.map and({{.*}}) : tensor<32xi1>
// CHECK:        tile.reduce or(
// CHECK:      scf.for %j = %zero to %live_steps
// CHECK:        tile.map popcount(
// CHECK:        tile.load_box(
// REMARK: the mask repeats, so empty tiles within a range are skipped too
!tile = tensor<4x8xf32>
tile.kernel repeats() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %period: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %range = tile.range() : tensor<8xi32>
  %columns = tile.expand(%range) <axis = 0> : tensor<1x8xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %keys = tile.map add(%columns, %j) : tensor<1x8xi32>
    %phases = tile.map rem(%keys, %period) : tensor<1x8xi32>
    %keep = tile.map eq(%phases, %one) : tensor<1x8xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// All programs have the same loop and their own mask, whose bounds are linear. So the ends are solved for.
// CHECK-LABEL: tile.kernel solved
// CHECK-NOT:  scf.while
// CHECK:      %live_steps = tile.map sub(%end, %first)
!tile = tensor<4x8xf32>
tile.kernel solved() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %start = tile.program_id() <axis = 0> : i32
  %range = tile.range() : tensor<4xi32>
  %rows = tile.expand(%range) <axis = 1> : tensor<4x1xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %key = tile.map sub(%j, %start) : i32
    %keep = tile.map eq(%rows, %key) : tensor<4x1xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}
