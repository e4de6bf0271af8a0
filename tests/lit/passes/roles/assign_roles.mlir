// RUN: attncc-opt %s -p attn-assign-roles --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Each consumer has a channel for its own rows of q, and both read each k. Every role has a copy of the loop.
// CHECK-LABEL: tile.kernel split
// CHECK:      %[[Q0:.*]] = pipe.channel() <held = 1, readers = 1> : !pipe.channel<tensor<64x16xf16>>
// CHECK-NEXT: %[[Q1:.*]] = pipe.channel() <held = 1, readers = 1> : !pipe.channel<tensor<64x16xf16>>
// CHECK-NEXT: %[[K:.*]] = pipe.channel() <held = 1, readers = 2> : !pipe.channel<tensor<16x16xf16>>
// CHECK-NEXT: pipe.role consumer0() <warps = 4>
// CHECK:        %[[QSLOT:.*]] = pipe.get(%[[Q0]])
// CHECK-NEXT:   scf.for
// CHECK-NEXT:     %[[KSLOT:.*]] = pipe.get(%[[K]])
// CHECK-NEXT:     tile.dot(%[[QSLOT]], %[[KSLOT]], %{{.*}}) : tensor<64x16xf32>
// CHECK-NEXT:     pipe.release(%[[K]], %[[KSLOT]])
// CHECK:        pipe.release(%[[Q0]], %[[QSLOT]])
// CHECK:        tile.store_box(%{{.*}}, %{{.*}}, %i, %i)
// CHECK:      pipe.role consumer1() <warps = 4>
// CHECK:        %[[HALF:.*]] = tile.constant 64 : i32
// CHECK-NEXT:   %[[ROW:.*]] = tile.map add(%i, %[[HALF]])
// CHECK:        pipe.get(%[[Q1]])
// CHECK:        tile.store_box(%{{.*}}, %{{.*}}, %[[ROW]], %i)
// CHECK:      pipe.role producer() <warps = 1>
// CHECK:        pipe.put_box(%[[Q0]], %{{.*}}, %i, %i)
// CHECK:        pipe.put_box(%[[Q1]],
// CHECK-NEXT:   scf.for
// CHECK-NEXT:     pipe.put_box(%[[K]], %ks,
// CHECK-NEXT:   }
// REMARK: attn-assign-roles: 2 consumer(s) of 4 warps, each with 64 rows
// REMARK-NEXT: the producer prefetches this tile
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel split() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32, %n: i32, %by: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %s = scf.for %j = %i to %n step %by iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %i) : !k
    %next = tile.dot(%q, %k, %acc) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %s, %i, %i)
} loc("split":1:0)

// -----

// One matmul instruction takes 64 rows.
// CHECK-LABEL: tile.kernel few_rows
// CHECK:      pipe.role consumer0() <warps = 4>
// CHECK-NOT:  pipe.role consumer1
// CHECK:      pipe.role producer()
// REMARK: declined: 64 rows are too few to split
// REMARK-NEXT: 1 consumer(s) of 4 warps, each with 64 rows
!q = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<64x16xf32>
tile.kernel few_rows() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("few_rows":1:0)

// -----

// A sum down the columns mixes the rows.
// CHECK-LABEL: tile.kernel column_sums
// CHECK:      pipe.role consumer0() <warps = 8>
// CHECK-NOT:  pipe.role consumer1
// CHECK:      pipe.role producer()
// REMARK: declined: all the rows of this product are needed together, and to repeat it in each consumer would add
// REMARK-NEXT: 1 consumer(s) of 8 warps, each with 128 rows
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel column_sums() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  %sums = tile.reduce add(%s) <axis = 0> : tensor<16xf32>
  %row = tile.expand(%sums) <axis = 0> : tensor<1x16xf32>
  %shares = tile.map div(%s, %row) : !s
  tile.store_box(%out, %shares, %i, %i)
} loc("column_sums":1:0)

// -----

// One consumer could overwrite what the other has still to read.
// CHECK-LABEL: tile.kernel in_place
// CHECK:      pipe.role consumer0() <warps = 8>
// CHECK-NOT:  pipe.role consumer1
// CHECK:      pipe.role producer()
// REMARK: declined: the kernel also writes the memory that this reads, so rows are not split
// REMARK-NEXT: 1 consumer(s) of 8 warps, each with 128 rows
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel in_place() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  %narrow = tile.map cast(%s) : !q
  tile.store_box(%qs, %narrow, %i, %i)
} loc("in_place":1:0)

// -----

// A barrier is for all the rows of a program.
// CHECK-LABEL: tile.kernel barrier
// CHECK:      pipe.role consumer0() <warps = 4>
// CHECK:        pipe.meet() <consumers = 2>
// CHECK:        tile.store_box
// CHECK:      pipe.role consumer1() <warps = 4>
// CHECK:        pipe.meet() <consumers = 2>
// CHECK:        tile.store_box
// CHECK:      pipe.role producer()
// CHECK-NOT:    pipe.meet
// REMARK: 2 consumer(s) of 4 warps, each with 64 rows
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel barrier() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.sync()
  tile.store_box(%out, %s, %i, %i)
} loc("barrier":1:0)

// -----

// Each consumer writes back just what it has read, but an earlier step of the other may have written there.
// CHECK-LABEL: tile.kernel update
// CHECK:      pipe.role consumer0() <warps = 4>
// CHECK:        scf.for
// CHECK:          pipe.meet() <consumers = 2>
// CHECK-NOT:      tile.store
// CHECK:          tile.load({{.*}}) : tensor<64x16xf32>
// CHECK:      pipe.role consumer1() <warps = 4>
// REMARK: 2 consumer(s) of 4 warps, each with 64 rows
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel update() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %sums: !tile.ptr<f32>, %n: i32, %wanted: i1):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %mask = tile.broadcast(%wanted) : tensor<128x16xi1>
  %pointers = tile.broadcast(%sums) : tensor<128x16x!tile.ptr<f32>>
  %q = tile.load_box(%qs, %zero, %zero) : !q
  scf.for %j = %zero to %n step %one : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %old = tile.load(%pointers, %mask, %zeros) : !s
    %new = tile.map max(%old, %s) : !s
    tile.store(%pointers, %new, %mask)
  }
} loc("update":1:0)

// -----

// Two consumers would each take a number.
// CHECK-LABEL: tile.kernel shared_atomic
// CHECK:      pipe.role consumer0() <warps = 8>
// CHECK-NOT:  pipe.role consumer1
// CHECK:      pipe.role producer()
// REMARK: declined: every row needs the result of this atomic
// REMARK-NEXT: 1 consumer(s) of 8 warps, each with 128 rows
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel shared_atomic() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32, %counter: !tile.ptr<i32>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %row = tile.atomic add(%counter, %i) <ordering = "relaxed", scope = "gpu"> : i32
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %row, %i)
} loc("shared_atomic":1:0)

// -----

// Rows that lie along several dimensions of a box are cut along the first.
// CHECK-LABEL: tile.kernel grouped_rows
// CHECK:      !tile.descriptor<tensor<2x32x16xf16>>
// CHECK:      pipe.role consumer1() <warps = 4>
// CHECK:      pipe.role producer()
// CHECK:      pipe.put_box(%{{.*}}, %{{.*}}, %i, %i, %i)
// CHECK:      %[[TWO:.*]] = tile.constant 2 : i32
// CHECK:      %[[LATER:.*]] = tile.map add(%i, %[[TWO]])
// CHECK:      pipe.put_box(%{{.*}}, %{{.*}}, %[[LATER]], %i, %i)
// REMARK: 2 consumer(s) of 4 warps, each with 64 rows
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel grouped_rows() {
^bb0(%qs: !tile.descriptor<tensor<4x32x16xf16>>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("grouped_rows":1:0)

// -----

// A loop carries a tile in one form only.
// CHECK-LABEL: tile.kernel carried_both_ways
// CHECK:      pipe.role consumer0() <warps = 8>
// CHECK-NOT:  pipe.role consumer1
// CHECK:      pipe.role producer()
// REMARK: declined: a carried tile is used both in parts and as a whole
// REMARK-NEXT: 1 consumer(s) of 8 warps, each with 128 rows
!q = tensor<128x16xf16>
!s = tensor<128x128xf32>
tile.kernel carried_both_ways() {
^bb0(%qs: !tile.descriptor<!q>, %out: !tile.descriptor<!s>, %i: i32, %n: i32, %by: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %first = tile.load_box(%qs, %i, %i) : !q
  %x = scf.for %j = %i to %n step %by iter_args(%old = %first) -> (!q) : i32 {
    %next = tile.map mul(%old, %old) : !q
    scf.yield %next : !q
  }
  %s = tile.dot(%x, %x, %zeros) <transpose_b> : !s
  tile.store_box(%out, %s, %i, %i)
} loc("carried_both_ways":1:0)

// -----

// Aligned pointers are prefetched too, by a producer of four warps.
// CHECK-LABEL: tile.kernel gather
// CHECK:      pipe.role producer() <warps = 4>
// CHECK:        pipe.put_gather(%k_channel, %{{.*}}, %{{.*}}) <axis = 1, run = 8>
// REMARK: 2 consumer(s)
// REMARK-NEXT: the producer prefetches this tile
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel gather() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.ptr<f16>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %base = tile.assume(%ks) <divisor = 16> : !tile.ptr<f16>
  %range = tile.range() : tensor<16xi32>
  %pitch = tile.constant 16 : i32
  %starts = tile.map mul(%range, %pitch) : tensor<16xi32>
  %down = tile.expand(%starts) <axis = 1> : tensor<16x1xi32>
  %across = tile.expand(%range) <axis = 0> : tensor<1x16xi32>
  %offsets = tile.map add(%down, %across) : tensor<16x16xi32>
  %pointers = tile.map offset(%base, %offsets) : tensor<16x16x!tile.ptr<f16>>
  %true = tile.constant 1 : i1
  %mask = tile.broadcast(%true) : tensor<16x16xi1>
  %nothing = tile.constant 0.0 : f16
  %other = tile.broadcast(%nothing) : !k
  %k = tile.load(%pointers, %mask, %other) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("gather":1:0)

// -----

// Without alignment each consumer loads the tile, and stages it for the tensor cores itself.
// CHECK-LABEL: tile.kernel unaligned
// CHECK:      pipe.role consumer0()
// CHECK:        %[[K:.*]] = tile.load(
// CHECK-NEXT:   pipe.put(%[[OWN:.*]], %[[K]])
// CHECK:        %[[SLOT:.*]] = pipe.get(%[[OWN]])
// CHECK:        tile.dot(%{{.*}}, %[[SLOT]], %{{.*}})
// CHECK:      pipe.role producer() <warps = 1>
// REMARK: declined: this load is not prefetched: its addresses are not known to be contiguous and aligned
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel unaligned() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.ptr<f16>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %range = tile.range() : tensor<16xi32>
  %pitch = tile.constant 16 : i32
  %starts = tile.map mul(%range, %pitch) : tensor<16xi32>
  %down = tile.expand(%starts) <axis = 1> : tensor<16x1xi32>
  %across = tile.expand(%range) <axis = 0> : tensor<1x16xi32>
  %offsets = tile.map add(%down, %across) : tensor<16x16xi32>
  %pointers = tile.map offset(%ks, %offsets) : tensor<16x16x!tile.ptr<f16>>
  %true = tile.constant 1 : i1
  %mask = tile.broadcast(%true) : tensor<16x16xi1>
  %nothing = tile.constant 0.0 : f16
  %other = tile.broadcast(%nothing) : !k
  %k = tile.load(%pointers, %mask, %other) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("unaligned":1:0)

// -----

// A load cannot run ahead of a store to the same tensor.
// CHECK-LABEL: tile.kernel after_store
// CHECK:      pipe.role consumer0()
// CHECK:        tile.store(%ks, %value)
// CHECK:        tile.load(
// CHECK:      pipe.role producer() <warps = 1>
// REMARK: declined: this load is not prefetched: it may read what the program has written
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel after_store() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.ptr<f16>, %out: !tile.descriptor<!s>, %i: i32, %value: f16):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  tile.store(%ks, %value)
  %q = tile.load_box(%qs, %i, %i) : !q
  %base = tile.assume(%ks) <divisor = 16> : !tile.ptr<f16>
  %range = tile.range() : tensor<16xi32>
  %pitch = tile.constant 16 : i32
  %starts = tile.map mul(%range, %pitch) : tensor<16xi32>
  %down = tile.expand(%starts) <axis = 1> : tensor<16x1xi32>
  %across = tile.expand(%range) <axis = 0> : tensor<1x16xi32>
  %offsets = tile.map add(%down, %across) : tensor<16x16xi32>
  %pointers = tile.map offset(%base, %offsets) : tensor<16x16x!tile.ptr<f16>>
  %true = tile.constant 1 : i1
  %mask = tile.broadcast(%true) : tensor<16x16xi1>
  %nothing = tile.constant 0.0 : f16
  %other = tile.broadcast(%nothing) : !k
  %k = tile.load(%pointers, %mask, %other) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("after_store":1:0)

// -----

// The producer cannot follow an index that comes from another box.
// CHECK-LABEL: tile.kernel chosen_by_data
// CHECK:      pipe.role consumer0()
// CHECK:        pipe.put_box(%k_channel, %ks,
// CHECK:      pipe.role producer()
// CHECK-NOT:    pipe.put_box(%k_channel
// REMARK: declined: the consumer issues this load itself: its address, or whether it runs, depends on the consumers' work
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel chosen_by_data() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32, %table: !tile.descriptor<tensor<32xi32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %indices = tile.load_box(%table, %i) : tensor<1x32xi32>
  %flat = tile.reshape(%indices) : tensor<32xi32>
  %row = tile.reduce max(%flat) <axis = 0> : i32
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %row, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("chosen_by_data":1:0)

// -----

// Pointers that a loop carries would differ between the copies that the consumers have.
// CHECK-LABEL: tile.kernel carried_address
// CHECK:      pipe.role consumer0()
// CHECK:        scf.for
// CHECK:          tile.load(
// CHECK:      pipe.role producer() <warps = 1>
// REMARK: declined: this load is not prefetched: its address is carried by a loop and differs between consumers
!q = tensor<128x16xf16>
!p = tensor<128x16x!tile.ptr<f16>>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel carried_address() {
^bb0(%qs: !tile.ptr<f16>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32, %n: i32, %by: i32, %keep: i1, %other: f16):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %k = tile.load_box(%ks, %i, %i) : !k
  %range = tile.range() : tensor<128xi32>
  %down = tile.expand(%range) <axis = 1> : tensor<128x1xi32>
  %offsets = tile.broadcast(%down) : tensor<128x16xi32>
  %first = tile.map offset(%qs, %offsets) : !p
  %mask = tile.broadcast(%keep) : tensor<128x16xi1>
  %s, %last = scf.for %j = %i to %n step %by iter_args(%acc = %zeros, %p = %first) -> (!s, !p) : i32 {
    %q = tile.load(%p, %mask, %other) : !q
    %next = tile.dot(%q, %k, %acc) : !s
    %moved = tile.map offset(%p, %j) : !p
    scf.yield %next, %moved : !s, !p
  }
  tile.store_box(%out, %s, %i, %i)
} loc("carried_address":1:0)

// -----

// Only the producer claims a ticket, and it tells the consumers through a channel.
// CHECK-LABEL: tile.kernel ticket
// CHECK:      %ticket_channel = pipe.channel() <held = 1, readers = 2> : !pipe.channel<tensor<1xi32>>
// CHECK-NOT:  tile.claim
// CHECK:        pipe.get(%ticket_channel)
// CHECK-NOT:  tile.claim
// CHECK:      pipe.role producer()
// CHECK:        tile.claim(%queue, %i)
// CHECK:        pipe.put(%ticket_channel,
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel ticket() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32, %queue: !tile.ptr<i32>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %row = tile.claim(%queue, %i) : i32
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %row, %i)
}

// -----

// Halves of 16 columns would make an operand too narrow to swizzle.
// CHECK-LABEL: tile.kernel few_columns
// CHECK:      pipe.role consumer0() <warps = 4>
// CHECK-NOT:  pipe.role consumer1
// REMARK: declined: 64 rows are too few to split
!tall = tensor<128x16xf16>
!short = tensor<64x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
!t = tensor<64x16xf32>
tile.kernel few_columns() {
^bb0(%qs: !tile.descriptor<!tall>, %rs: !tile.descriptor<!short>, %ks: !tile.descriptor<!k>, %ss: !tile.descriptor<!s>, %ts: !tile.descriptor<!t>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %tall_zeros = tile.broadcast(%zero) : !s
  %short_zeros = tile.broadcast(%zero) : !t
  %q = tile.load_box(%qs, %i, %i) : !tall
  %r = tile.load_box(%rs, %i, %i) : !short
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %tall_zeros) : !s
  %t = tile.dot(%r, %k, %short_zeros) : !t
  tile.store_box(%ss, %s, %i, %i)
  tile.store_box(%ts, %t, %i, %i)
} loc("few_columns":1:0)
