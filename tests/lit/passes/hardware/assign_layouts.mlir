// RUN: attncc-opt %s -p attn-assign-layouts --split-input-file | filecheck %s

// What follows from a matmul stays in its layout, and a row's maximum in the slice of it.
// CHECK-LABEL: tile.kernel from_matmul
// CHECK:      tile.broadcast(%zero) : tensor<64x32xf32, [[MMA:#layout.mma<4 : i64, 32 : i64>]]>
// CHECK-NEXT: hw.mma({{.*}}) : !hw.future<tensor<64x32xf32, [[MMA]]>>
// CHECK-NEXT: hw.mma_wait({{.*}} : tensor<64x32xf32, [[MMA]]>
// CHECK-NEXT: tile.reduce max({{.*}} : tensor<64xf32, #layout.slice<1 : i64, [[MMA]]>>
// CHECK-NOT:  #layout.blocked
// CHECK:      tile.map sub({{.*}} : tensor<64x32xf32, [[MMA]]>
// CHECK-NEXT: tile.store_box
!s = tensor<64x32xf32>
tile.kernel from_matmul() {
^bb0(%q: !pipe.slot<tensor<64x16xf16>>, %k: !pipe.slot<tensor<16x32xf16>>, %out: !tile.descriptor<!s>, %zero: f32, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %zeros = tile.broadcast(%zero) : !s
    %future = hw.mma(%q, %k, %zeros) : !hw.future<!s>
    %s = hw.mma_wait(%future) <pending = 0> : !s
    %m = tile.reduce max(%s) <axis = 1> : tensor<64xf32>
    %column = tile.expand(%m) <axis = 1> : tensor<64x1xf32>
    %shifted = tile.map sub(%s, %column) : !s
    tile.store_box(%out, %shifted, %i, %i)
  }
}

// -----

// A result is converted to be the left operand of the next matmul, and the wait keeps that converted tile.
// CHECK-LABEL: tile.kernel left_operand
// CHECK:      %[[P:.*]] = tile.map cast({{.*}}) : tensor<64x16xf16, #layout.mma<4 : i64, 16 : i64>>
// CHECK-NEXT: %[[A:.*]] = layout.convert(%[[P]]) : tensor<64x16xf16, #layout.operand<#layout.mma<4 : i64, 16 : i64>>>
// CHECK-NEXT: %second = hw.mma(%[[A]], %k,
// CHECK-NEXT: hw.mma_wait(%second, %[[A]])
!s = tensor<64x16xf32>
tile.kernel left_operand() {
^bb0(%q: !pipe.slot<tensor<64x16xf16>>, %k: !pipe.slot<tensor<16x16xf16>>, %out: !tile.descriptor<!s>, %zero: f32, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %zeros = tile.broadcast(%zero) : !s
    %first = hw.mma(%q, %k, %zeros) : !hw.future<!s>
    %s = hw.mma_wait(%first) <pending = 0> : !s
    %p = tile.map cast(%s) : tensor<64x16xf16>
    %second = hw.mma(%p, %k, %zeros) : !hw.future<!s>
    %o, %kept = hw.mma_wait(%second, %p) <pending = 0> : !s, tensor<64x16xf16>
    tile.store_box(%out, %o, %i, %i)
  }
}

// -----

// One range that numbers both rows and columns is computed twice, rather than converted.
// CHECK-LABEL: tile.kernel indices
// CHECK-DAG:  tile.range() : tensor<64xi32, #layout.slice<0 : i64, #layout.mma<4 : i64, 64 : i64>>>
// CHECK-DAG:  tile.range() : tensor<64xi32, #layout.slice<1 : i64, #layout.mma<4 : i64, 64 : i64>>>
// CHECK-NOT:  layout.convert
// CHECK:      tile.store_box
tile.kernel indices() {
^bb0(%out: !tile.descriptor<tensor<64x64xi32>>, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %range = tile.range() : tensor<64xi32>
    %rows = tile.expand(%range) <axis = 1> : tensor<64x1xi32>
    %columns = tile.expand(%range) <axis = 0> : tensor<1x64xi32>
    %distance = tile.map sub(%rows, %columns) : tensor<64x64xi32>
    tile.store_box(%out, %distance, %i, %i)
  }
}

// -----

// Row sums of a matmul are not computed twice, so using them along the columns takes a conversion.
// CHECK-LABEL: tile.kernel rows_as_columns
// CHECK:      %[[SUMS:.*]] = tile.reduce add({{.*}} : tensor<64xf32, #layout.slice<1 : i64,
// CHECK-NEXT: %[[TURNED:.*]] = layout.convert(%[[SUMS]]) : tensor<64xf32, #layout.slice<0 : i64,
// CHECK-NEXT: tile.expand(%[[TURNED]]) <axis = 0>
!s = tensor<64x64xf32>
tile.kernel rows_as_columns() {
^bb0(%q: !pipe.slot<tensor<64x64xf16>>, %out: !tile.descriptor<!s>, %zero: f32, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %zeros = tile.broadcast(%zero) : !s
    %future = hw.mma(%q, %q, %zeros) : !hw.future<!s>
    %s = hw.mma_wait(%future) <pending = 0> : !s
    %sums = tile.reduce add(%s) <axis = 1> : tensor<64xf32>
    %row = tile.expand(%sums) <axis = 0> : tensor<1x64xf32>
    %shares = tile.map div(%s, %row) : !s
    tile.store_box(%out, %shares, %i, %i)
  }
}

// -----

// A loop carries its accumulator in the matmul's layout.
// CHECK-LABEL: tile.kernel carried
// CHECK-NOT:  layout.convert
// CHECK:      scf.for {{.*}} -> (tensor<64x64xf32, #layout.mma<4 : i64, 64 : i64>>)
// CHECK-NOT:  layout.convert
// CHECK:      tile.store_box
!s = tensor<64x64xf32>
tile.kernel carried() {
^bb0(%q: !pipe.slot<tensor<64x64xf16>>, %out: !tile.descriptor<!s>, %zero: f32, %i: i32, %n: i32, %by: i32):
  pipe.role consumer0() <warps = 4> {
    %zeros = tile.broadcast(%zero) : !s
    %total = scf.for %j = %i to %n step %by iter_args(%acc = %zeros) -> (!s) : i32 {
      %future = hw.mma(%q, %q, %acc) : !hw.future<!s>
      %next = hw.mma_wait(%future) <pending = 0> : !s
      scf.yield %next : !s
    }
    tile.store_box(%out, %total, %i, %i)
  }
}

// -----

// In a gather, neighbouring lanes take neighbouring runs: 8 runs of 8 make a row, so a warp takes 4 rows.
// CHECK-LABEL: tile.kernel gather
// CHECK:      tile.broadcast(%p) : tensor<16x64x!tile.ptr<f16>, #layout.blocked<[1 : i64, 8 : i64], [4 : i64, 8 : i64], [4 : i64, 1 : i64], [1 : i64, 0 : i64]>>
tile.kernel gather() {
^bb0(%channel: !pipe.channel<tensor<16x64xf16>>, %p: !tile.ptr<f16>, %keep: i1):
  pipe.role producer() <warps = 4> {
    %pointers = tile.broadcast(%p) : tensor<16x64x!tile.ptr<f16>>
    %mask = tile.broadcast(%keep) : tensor<16x64xi1>
    pipe.put_gather(%channel, %pointers, %mask) <axis = 1, run = 8>
  }
}

// -----

// An accumulator's layout would put each element of a single column in two registers.
// CHECK-LABEL: tile.kernel thin_atomic
// CHECK:      tile.atomic add({{.*}} : tensor<64x1xf32, #layout.blocked<[1 : i64, 1 : i64],
// CHECK:      tile.atomic add({{.*}} : tensor<64x2xf32, #layout.mma<
tile.kernel thin_atomic() {
^bb0(%p: !tile.ptr<f32>, %x: f32):
  pipe.role consumer0() <warps = 4> {
    %column = tile.broadcast(%p) : tensor<64x1x!tile.ptr<f32>>
    %ones = tile.broadcast(%x) : tensor<64x1xf32>
    %old = tile.atomic add(%column, %ones) <ordering = "relaxed", scope = "gpu"> : tensor<64x1xf32>
    %columns = tile.broadcast(%p) : tensor<64x2x!tile.ptr<f32>>
    %pairs = tile.broadcast(%x) : tensor<64x2xf32>
    %older = tile.atomic add(%columns, %pairs) <ordering = "relaxed", scope = "gpu"> : tensor<64x2xf32>
  }
}

// -----

// A product that is rearranged on its way to a channel stays in its registers.
// CHECK-LABEL: tile.kernel in_place
// CHECK:      tile.reshape({{.*}} : tensor<64x4x8xf32, #layout.linear<
// CHECK-NEXT: tile.permute({{.*}} : tensor<4x64x8xf32, #layout.linear<
// CHECK-NEXT: tile.reshape({{.*}} : tensor<8x256xf32, #layout.linear<
// CHECK-NEXT: pipe.put
!s = tensor<64x32xf32>
!lines = tensor<8x256xf32>
tile.kernel in_place() {
^bb0(%q: !pipe.slot<tensor<64x16xf16>>, %k: !pipe.slot<tensor<16x32xf16>>, %zero: f32):
  %channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!lines>
  pipe.role consumer0() <warps = 4> {
    %zeros = tile.broadcast(%zero) : !s
    %future = hw.mma(%q, %k, %zeros) : !hw.future<!s>
    %s = hw.mma_wait(%future) <pending = 0> : !s
    %chunks = tile.reshape(%s) : tensor<64x4x8xf32>
    %turned = tile.permute(%chunks) <order = [1, 0, 2]> : tensor<4x64x8xf32>
    %lines = tile.reshape(%turned) : !lines
    pipe.put(%channel, %lines)
  }
  pipe.role epilogue() <warps = 1> {
    %slot = pipe.get(%channel) : !pipe.slot<!lines>
    pipe.release(%channel, %slot)
  }
}

// -----

// Each thread stores 16 bytes of a product. A store that a load may meet stays with the threads that load.
// CHECK-LABEL: tile.kernel wide_store
// CHECK:      %[[WIDE:.*]] = layout.convert(%s) : tensor<64x32xf32, #layout.blocked<[1 : i64, 4 : i64],
// CHECK:      tile.store(%{{.*}}, %[[WIDE]])
// CHECK-NOT:  layout.convert
// CHECK:      tile.store(%{{.*}}, %sum)
!s = tensor<64x32xf32>
!at = tensor<64x32x!tile.ptr<f32>>
tile.kernel wide_store() <divisors = [1, 1, 16, 16, 16, 1, 1]> {
^bb0(%q: !pipe.slot<tensor<64x16xf16>>, %k: !pipe.slot<tensor<16x32xf16>>, %out: !tile.ptr<f32>, %sums: !tile.ptr<f32>, %stride: i32, %zero: f32, %on: i1):
  pipe.role consumer0() <warps = 4> {
    %zeros = tile.broadcast(%zero) : !s
    %future = hw.mma(%q, %k, %zeros) : !hw.future<!s>
    %s = hw.mma_wait(%future) <pending = 0> : !s
    %r = tile.range() : tensor<64xi32>
    %c = tile.range() : tensor<32xi32>
    %rows = tile.expand(%r) <axis = 1> : tensor<64x1xi32>
    %columns = tile.expand(%c) <axis = 0> : tensor<1x32xi32>
    %starts = tile.map mul(%rows, %stride) : tensor<64x1xi32>
    %offsets = tile.map add(%starts, %columns) : tensor<64x32xi32>
    %targets = tile.map offset(%out, %offsets) : !at
    tile.store(%targets, %s)
    %places = tile.map offset(%sums, %offsets) : !at
    %mask = tile.broadcast(%on) : tensor<64x32xi1>
    %old = tile.load(%places, %mask, %zeros) : !s
    %sum = tile.map add(%old, %s) : !s
    tile.store(%places, %sum)
  }
}
