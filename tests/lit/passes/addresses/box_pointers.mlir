// RUN: attncc-opt %s -p attn-box-pointers --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p 'attn-box-pointers{overlapping=0,1}' --split-input-file | filecheck %s --check-prefix=SAME

// The stride is an argument, so its range is a limit. The rows that the mask leaves move the box's start.
// CHECK-LABEL: tile.kernel rows(
// CHECK-SAME:  limits = {{.*}}["abs", ["arg", 2]]
// CHECK-SAME:  ["describe", 0,
// CHECK:       tile.map sub(
// CHECK:       %x = tile.load_box(%x_desc, {{.*}} : tensor<64x32xf16>
// CHECK:       tile.store_box(
// CHECK-NOT:   tile.store(
// REMARK:      the copy engine moves this tile
// SAME-LABEL:  tile.kernel rows(
// SAME:        tile.load_box(
// SAME:        tile.store(
!at = tensor<64x32x!tile.ptr<f16>>
tile.kernel rows() <divisors = [16, 16, 16, 1]> {
^bb0(%from: !tile.ptr<f16>, %to: !tile.ptr<f16>, %stride: i32, %n: i32):
  %r = tile.range() : tensor<64xi32>
  %c = tile.range() : tensor<32xi32>
  %rows = tile.expand(%r) <axis = 1> : tensor<64x1xi32>
  %columns = tile.expand(%c) <axis = 0> : tensor<1x32xi32>
  %starts = tile.map mul_wrap(%rows, %stride) : tensor<64x1xi32>
  %offsets = tile.map add_wrap(%starts, %columns) : tensor<64x32xi32>
  %is_row = tile.map lt(%rows, %n) : tensor<64x1xi1>
  %mask = tile.broadcast(%is_row) : tensor<64x32xi1>
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : tensor<64x32xf16>
  %sources = tile.map offset(%from, %offsets) : !at
  %x = tile.load(%sources, %mask, %zeros) : tensor<64x32xf16>
  %program = tile.program_id() <axis = 0> : i32
  %first = tile.map mul_wrap(%program, %stride) : i32
  %own = tile.map offset(%to, %first) : !tile.ptr<f16>
  %targets = tile.map offset(%own, %offsets) : !at
  tile.store(%targets, %x, %mask)
} loc("rows.py":1:1)

// -----

// Nothing says that the stride keeps the rows aligned.
// CHECK-LABEL: tile.kernel unaligned(
// CHECK-NOT:   store_box
// REMARK:      its rows are not known to start at multiples of 16 bytes
tile.kernel unaligned() <divisors = [16, 1, 1]> {
^bb0(%to: !tile.ptr<f16>, %stride: i32, %x: tensor<64x32xf16>):
  %r = tile.range() : tensor<64xi32>
  %c = tile.range() : tensor<32xi32>
  %rows = tile.expand(%r) <axis = 1> : tensor<64x1xi32>
  %columns = tile.expand(%c) <axis = 0> : tensor<1x32xi32>
  %starts = tile.map mul_wrap(%rows, %stride) : tensor<64x1xi32>
  %offsets = tile.map add_wrap(%starts, %columns) : tensor<64x32xi32>
  %program = tile.program_id() <axis = 0> : i32
  %first = tile.map mul_wrap(%program, %stride) : i32
  %own = tile.map offset(%to, %first) : !tile.ptr<f16>
  %targets = tile.map offset(%own, %offsets) : tensor<64x32x!tile.ptr<f16>>
  tile.store(%targets, %x)
} loc("unaligned.py":1:1)

// -----

// Nothing could run while the copy engine fetches a descriptor.
// CHECK-LABEL: tile.kernel once(
// CHECK-NOT:   store_box
// REMARK:      one program would wait for their descriptors
tile.kernel once() <divisors = [16, 16, 1]> {
^bb0(%to: !tile.ptr<f16>, %stride: i32, %x: tensor<64x32xf16>):
  %r = tile.range() : tensor<64xi32>
  %c = tile.range() : tensor<32xi32>
  %rows = tile.expand(%r) <axis = 1> : tensor<64x1xi32>
  %columns = tile.expand(%c) <axis = 0> : tensor<1x32xi32>
  %starts = tile.map mul_wrap(%rows, %stride) : tensor<64x1xi32>
  %offsets = tile.map add_wrap(%starts, %columns) : tensor<64x32xi32>
  %targets = tile.map offset(%to, %offsets) : tensor<64x32x!tile.ptr<f16>>
  tile.store(%targets, %x)
} loc("once.py":1:1)

// -----

// Each step may write over the last, so the store is ordered.
// CHECK-LABEL: tile.kernel in_a_loop(
// CHECK:       scf.for
// CHECK:       tile.store_box({{.*}}) <ordered>
tile.kernel in_a_loop() <divisors = [16, 1, 1]> {
^bb0(%to: !tile.ptr<f16>, %n: i32, %x: tensor<64x32xf16>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %stride = tile.constant 32 : i32
  %r = tile.range() : tensor<64xi32>
  %c = tile.range() : tensor<32xi32>
  %rows = tile.expand(%r) <axis = 1> : tensor<64x1xi32>
  %columns = tile.expand(%c) <axis = 0> : tensor<1x32xi32>
  %starts = tile.map mul_wrap(%rows, %stride) : tensor<64x1xi32>
  %offsets = tile.map add_wrap(%starts, %columns) : tensor<64x32xi32>
  %targets = tile.map offset(%to, %offsets) : tensor<64x32x!tile.ptr<f16>>
  scf.for %j = %zero to %n step %one : i32 {
    tile.store(%targets, %x)
  }
} loc("in_a_loop.py":1:1)
