// RUN: attncc-opt %s -p attn-drop-full-masks --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The mask is whole if the first row, 0, passes it. Otherwise it is computed, inside the branch.
// CHECK-LABEL: tile.kernel causal
// CHECK:      scf.for %j
// CHECK:        %whole = tile.map ge(%zero, %j) : i1
// CHECK-NEXT:   %[[MASKED:.*]] = scf.if %whole
// CHECK-NEXT:     scf.yield %x
// CHECK-NEXT:   } else {
// CHECK-NEXT:     tile.range()
// CHECK:          %[[CUT:.*]] = tile.map select(%{{.*}}, %x, %fill)
// CHECK-NEXT:     scf.yield %[[CUT]]
// CHECK:        tile.map add(%acc, %[[MASKED]])
// REMARK: attn-drop-full-masks: the mask is applied only to tiles that it may cut
!tile = tensor<4x8xf32>
tile.kernel causal() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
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

// Where the bounds of the loop prove the mask whole, neither it nor a branch remains.
// CHECK-LABEL: tile.kernel always_whole
// CHECK:      %[[X:.*]] = tile.load_box
// CHECK-NEXT: %next = tile.map add(%acc, %[[X]])
!tile = tensor<4x8xf32>
tile.kernel always_whole() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %range = tile.range() : tensor<4xi32>
  %rows = tile.expand(%range) <axis = 1> : tensor<4x1xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %reach = tile.map add(%rows, %n) : tensor<4x1xi32>
    %keep = tile.map gt(%reach, %j) : tensor<4x1xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// A mask that comes from data has no bounds.
// CHECK-LABEL: tile.kernel data_mask
// CHECK-NOT:  scf.if
// CHECK:      %masked = tile.map select(%keep, %x, %fill)
// REMARK-NEXT: declined: no tile is known to be whole, so the mask is applied to every one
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

// A mask that is applied once is not worth a branch.
// CHECK-LABEL: tile.kernel no_loop
// CHECK-NOT:  scf.if
// CHECK:      %masked = tile.map select(%keep, %x, %fill)
tile.kernel no_loop() {
^bb0(%x: tensor<4x8xf32>, %keep: i1, %fill: f32, %out: tensor<4x8x!tile.ptr<f32>>):
  %masked = tile.map select(%keep, %x, %fill) : tensor<4x8xf32>
  tile.store(%out, %masked)
}

// -----

// The masked tile goes first to a branch with an idle arm, so a step that needs neither takes one jump.
// What the mask loads is loaded inside the branch too.
// CHECK-LABEL: tile.kernel shared_branch
// CHECK:      scf.for %j
// CHECK-NOT:    tile.load(
// CHECK:        %rare = tile.map or(%{{.*}}, %looks)
// CHECK-NEXT:   %[[MASKED:.*]], %[[SEEN:.*]] = scf.if %rare
// CHECK-NEXT:     scf.if %whole
// CHECK:          } else {
// CHECK:            tile.load(%pointers
// CHECK:          scf.if %looks
// CHECK:          scf.yield %x, %acc
// CHECK:        tile.map add(%[[SEEN]], %[[MASKED]])
!tile = tensor<4x8xf32>
tile.kernel shared_branch() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %looks: i1, %pointers: tensor<4x8x!tile.ptr<i32>>,
     %on: tensor<4x8xi1>, %other: tensor<4x8xi32>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %flags = tile.load(%pointers, %on, %other) : tensor<4x8xi32>
    %flagged = tile.map eq(%flags, %j) : tensor<4x8xi1>
    %late = tile.map gt(%j, %one) : i1
    %keep = tile.map or(%flagged, %late) : tensor<4x8xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %seen = scf.if %looks -> (!tile) {
      %larger = tile.map max(%acc, %masked) : !tile
      scf.yield %larger : !tile
    } else {
      scf.yield %acc : !tile
    }
    %next = tile.map add(%seen, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// In a loop that writes, the load stays where it is. A branch whose other arm works too is not shared.
// CHECK-LABEL: tile.kernel separate_branches
// CHECK:      %flags = tile.load(%pointers
// CHECK-NEXT: tile.store(%pointers
// CHECK-NOT:  %rare
// CHECK:      scf.if %whole
// CHECK-NOT:  tile.load(
// CHECK:      scf.if %looks
!tile = tensor<4x8xf32>
tile.kernel separate_branches() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %looks: i1, %pointers: tensor<4x8x!tile.ptr<i32>>,
     %on: tensor<4x8xi1>, %other: tensor<4x8xi32>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %flags = tile.load(%pointers, %on, %other) : tensor<4x8xi32>
    tile.store(%pointers, %flags)
    %flagged = tile.map eq(%flags, %j) : tensor<4x8xi1>
    %late = tile.map gt(%j, %one) : i1
    %keep = tile.map or(%flagged, %late) : tensor<4x8xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = scf.if %looks -> (!tile) {
      %larger = tile.map max(%acc, %masked) : !tile
      scf.yield %larger : !tile
    } else {
      %sum = tile.map add(%acc, %masked) : !tile
      scf.yield %sum : !tile
    }
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// Each term of a mask is skipped where it holds. A scalar that excuses a term goes into the branch's condition.
// CHECK-LABEL: tile.kernel terms
// CHECK:      scf.if %whole
// CHECK:      } else {
// CHECK-NEXT:   %[[FIRST:.*]] = scf.if
// CHECK-NEXT:     scf.yield %x
// CHECK-NEXT:   } else {
// CHECK:          tile.map select(%after, %x, %fill)
// CHECK:        scf.if %excused
// CHECK-NEXT:     scf.yield %[[FIRST]]
// CHECK-NEXT:   } else {
// CHECK-NEXT:     %[[FLAGGED:.*]] = tile.map eq(%flags, %j)
// CHECK-NEXT:     tile.map select(%[[FLAGGED]], %[[FIRST]], %fill)
!tile = tensor<4x8xf32>
tile.kernel terms() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %excused: i1, %flags: tensor<4x8xi32>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %range = tile.range() : tensor<4xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %rows = tile.expand(%range) <axis = 1> : tensor<4x1xi32>
    %after = tile.map ge(%rows, %j) : tensor<4x1xi1>
    %flagged = tile.map eq(%flags, %j) : tensor<4x8xi1>
    %either = tile.map or(%flagged, %excused) : tensor<4x8xi1>
    %keep = tile.map and(%after, %either) : tensor<4x8xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// Four rectangles become a bit each, so that an element takes one test.
// CHECK-LABEL: tile.kernel rectangles
// CHECK:      } else {
// CHECK-NOT:    tensor<4x8xi1>
// CHECK:        %[[BOTH:.*]] = tile.map and({{.*}}) : tensor<4x8xi32>
// CHECK:        %[[KEEP:.*]] = tile.map ne(%[[BOTH]],
// CHECK-NEXT:   tile.map select(%[[KEEP]], %x, %fill)
!tile = tensor<4x8xf32>
tile.kernel rectangles() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %first: i32, %init: !tile):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %fill = tile.constant 0.0 : f32
  %down = tile.range() : tensor<4xi32>
  %across = tile.range() : tensor<8xi32>
  %queries = tile.map add(%down, %first) : tensor<4xi32>
  %rows = tile.expand(%queries) <axis = 1> : tensor<4x1xi32>
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %keys = tile.map add(%across, %j) : tensor<8xi32>
    %columns = tile.expand(%keys) <axis = 0> : tensor<1x8xi32>
    %at0 = tile.constant 0 : i32
    %row0 = tile.map ge(%rows, %at0) : tensor<4x1xi1>
    %column0 = tile.map gt(%columns, %at0) : tensor<1x8xi1>
    %box0 = tile.map and(%row0, %column0) : tensor<4x8xi1>
    %at1 = tile.constant 1 : i32
    %row1 = tile.map ge(%rows, %at1) : tensor<4x1xi1>
    %column1 = tile.map gt(%columns, %at1) : tensor<1x8xi1>
    %box1 = tile.map and(%row1, %column1) : tensor<4x8xi1>
    %at2 = tile.constant 2 : i32
    %row2 = tile.map ge(%rows, %at2) : tensor<4x1xi1>
    %column2 = tile.map gt(%columns, %at2) : tensor<1x8xi1>
    %box2 = tile.map and(%row2, %column2) : tensor<4x8xi1>
    %at3 = tile.constant 3 : i32
    %row3 = tile.map ge(%rows, %at3) : tensor<4x1xi1>
    %column3 = tile.map gt(%columns, %at3) : tensor<1x8xi1>
    %box3 = tile.map and(%row3, %column3) : tensor<4x8xi1>
    %two = tile.map or(%box0, %box1) : tensor<4x8xi1>
    %three = tile.map or(%two, %box2) : tensor<4x8xi1>
    %keep = tile.map or(%three, %box3) : tensor<4x8xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}

// -----

// Each step reads a new element for each row. That load stays ahead of the branch, where a matmul can hide it.
// CHECK-LABEL: tile.kernel row_of_each_step
// CHECK:      %flags = tile.load(
// CHECK:      scf.if %whole
// CHECK-NOT:    tile.load(
// CHECK:        tile.map select(
!tile = tensor<4x8xf32>
tile.kernel row_of_each_step() {
^bb0(%d: !tile.descriptor<!tile>, %n: i32, %init: !tile, %table: tensor<4x!tile.ptr<i32>>, %whole: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %yes = tile.constant 1 : i1
  %true = tile.broadcast(%yes) : tensor<4xi1>
  %zeros = tile.broadcast(%zero) : tensor<4xi32>
  %fill = tile.constant 0.0 : f32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %init) -> (!tile) : i32 {
    %x = tile.load_box(%d, %j, %zero) : !tile
    %places = tile.map offset(%table, %j) : tensor<4x!tile.ptr<i32>>
    %flags = tile.load(%places, %true, %zeros) : tensor<4xi32>
    %set = tile.map ne(%flags, %zero) : tensor<4xi1>
    %rows = tile.expand(%set) <axis = 1> : tensor<4x1xi1>
    %keep = tile.map or(%rows, %whole) : tensor<4x1xi1>
    %masked = tile.map select(%keep, %x, %fill) : !tile
    %next = tile.map add(%acc, %masked) : !tile
    scf.yield %next : !tile
  }
  tile.store_box(%d, %total, %zero, %zero)
}
