// RUN: attncc-opt %s -p attn-persist-programs --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The body moves into a loop over tickets, and the grid that the user asked for becomes parameters.
// CHECK-LABEL: tile.kernel queue
// CHECK:      %cta = tile.program_id() <axis = 0>
// CHECK-NEXT: %ctas = tile.num_programs() <axis = 0>
// CHECK:      scf.while (%[[TICKET:.*]] = %cta)
// CHECK-NEXT:   tile.map lt(%[[TICKET]], %programs)
// CHECK:      } do {
// CHECK-NOT:    tile.program_id
// CHECK:        tile.store(%out, %program0)
// CHECK-NEXT:   tile.store(%out, %grid1)
// CHECK-NEXT:   %[[CLAIMED:.*]] = tile.claim(%queue, %programs)
// CHECK-NEXT:   %[[NEXT:.*]] = tile.map add(%[[CLAIMED]], %ctas)
// CHECK-NEXT:   scf.yield %[[NEXT]]
// REMARK: attn-persist-programs: CTAs claim programs from a queue; sweeps go down grid axis 0
tile.kernel queue() {
^bb0(%out: !tile.ptr<i32>):
  %id = tile.program_id() <axis = 0> : i32
  %count = tile.num_programs() <axis = 1> : i32
  tile.store(%out, %id)
  tile.store(%out, %count)
}

// -----

// Programs along axis 1 stream the same tiles, so it is the sweep. The last of them is the longest, and goes first.
// CHECK-LABEL: tile.kernel causal
// CHECK:      scf.for %j = %zero to %program1
// CHECK-NEXT:   tile.load_box(%k, %program0, %j)
// REMARK-NEXT: sweeps go down grid axis 1
tile.kernel causal() {
^bb0(%k: !tile.descriptor<tensor<8x8xf16>>, %out: tensor<8x8x!tile.ptr<f16>>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %head = tile.program_id() <axis = 0> : i32
  %block = tile.program_id() <axis = 1> : i32
  scf.for %j = %zero to %block step %one : i32 {
    %x = tile.load_box(%k, %head, %j) : tensor<8x8xf16>
    tile.store(%out, %x)
  }
}

// -----

// Where the program gives the start of the loop, as in a backward pass, the first is the longest.
// CHECK-LABEL: tile.kernel backward
// CHECK:      scf.for %j = %program0 to %n
// CHECK-NEXT:   tile.load_box(%q, %program1, %j)
// REMARK-NEXT: sweeps go up grid axis 0
tile.kernel backward() {
^bb0(%q: !tile.descriptor<tensor<8x8xf16>>, %n: i32, %out: tensor<8x8x!tile.ptr<f16>>):
  %one = tile.constant 1 : i32
  %block = tile.program_id() <axis = 0> : i32
  %head = tile.program_id() <axis = 1> : i32
  scf.for %j = %block to %n step %one : i32 {
    %x = tile.load_box(%q, %head, %j) : tensor<8x8xf16>
    tile.store(%out, %x)
  }
}

// -----

// Both axes lead to the keys, but axis 1 only by way of a list, which its programs are likely to share.
// CHECK-LABEL: tile.kernel listed
// REMARK-NEXT: sweeps go down grid axis 1
tile.kernel listed() {
^bb0(%k: !tile.descriptor<tensor<8x8xf16>>, %list: !tile.ptr<i32>, %n: i32, %on: i1, %out: tensor<8x8x!tile.ptr<f16>>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %head = tile.program_id() <axis = 0> : i32
  %block = tile.program_id() <axis = 1> : i32
  scf.for %j = %zero to %n step %one : i32 {
    %index = tile.map add(%block, %j) : i32
    %entry = tile.map offset(%list, %index) : !tile.ptr<i32>
    %start = tile.load(%entry, %on, %zero) : i32
    %x = tile.load_box(%k, %head, %start) : tensor<8x8xf16>
    tile.store(%out, %x)
  }
} loc("listed.py":1:1)

// -----

// Only the mask says that later programs have fewer steps, as in a causal backward pass.
// CHECK-LABEL: tile.kernel masked
// REMARK-NEXT: sweeps go up grid axis 0
tile.kernel masked() {
^bb0(%n: i32, %x: tensor<8xf32>, %out: tensor<8x!tile.ptr<f32>>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %key = tile.program_id() <axis = 0> : i32
  %range = tile.range() : tensor<8xi32>
  scf.for %j = %zero to %n step %one : i32 {
    %queries = tile.map add(%range, %j) : tensor<8xi32>
    %keep = tile.map ge(%queries, %key) : tensor<8xi1>
    tile.store(%out, %x, %keep)
  }
} loc("masked.py":1:1)

// -----

// The keys of a prefix are seen in every step, and the others only within a window.
// CHECK-LABEL: tile.kernel prefix
// CHECK:       %[[LEADS:.*]] = tile.map lt(%ticket,
// CHECK:       tile.map select(%[[LEADS]], %ticket,
// REMARK-NEXT: sweeps go up grid axis 0
// REMARK-NEXT: the first program of each sweep may be the longest by far
tile.kernel prefix() {
^bb0(%n: i32, %prefix: i32, %x: tensor<8xf32>, %out: !tile.ptr<f32>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %key = tile.program_id() <axis = 0> : i32
  %head = tile.program_id() <axis = 1> : i32
  %range = tile.range() : tensor<8xi32>
  %keys = tile.map add(%range, %key) : tensor<8xi32>
  %own = tile.map offset(%out, %head) : !tile.ptr<f32>
  %places = tile.map offset(%own, %keys) : tensor<8x!tile.ptr<f32>>
  scf.for %j = %zero to %n step %one : i32 {
    %early = tile.map lt(%keys, %prefix) : tensor<8xi1>
    %near = tile.map eq(%keys, %j) : tensor<8xi1>
    %keep = tile.map or(%early, %near) : tensor<8xi1>
    tile.store(%places, %x, %keep)
  }
} loc("prefix.py":1:1)

// -----

// CHECK-LABEL: tile.kernel once
// CHECK-NOT:   tile.claim
// REMARK:      one program without a loop, so it needs no queue
tile.kernel once() {
^bb0(%x: f32, %out: !tile.ptr<f32>):
  tile.store(%out, %x)
} loc("once.py":1:1)
