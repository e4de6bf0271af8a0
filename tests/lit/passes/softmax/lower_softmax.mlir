// RUN: attncc-opt %s -p attn-lower-softmax --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p 'attn-lower-softmax{mode=lazy}' --split-input-file --remarks | filecheck %s --check-prefix=LAZY

// The weights are tested after the fact. Only a branch redoes them from the true maxima, and rescales the sum.
// CHECK-LABEL: tile.kernel optimistic
// CHECK-NOT:  attn.softmax
// CHECK:      %[[P:.*]] = tile.map exp2({{.*}}) : tensor<4x16xf32>
// CHECK:      %[[SUMS:.*]] = attn.fold add(%[[P]])
// CHECK:      attn.any_above(%[[SUMS]],
// CHECK:      scf.if
// CHECK:        scf.if %redoes
// CHECK:          tile.reduce max
// CHECK:          tile.map exp2({{.*}}) : tensor<4x16xf32>
// CHECK:        %rescale = tile.map exp2
// CHECK:        tile.map mul(%acc,
// CHECK:      } else {
// CHECK-NEXT:   scf.yield %m, {{.*}}%acc :
// CHECK:      tile.dot
// REMARK: attn-lower-softmax: rescaling is optimistic{{$}}

// Asked to be lazy, it tests the scores first, and never redoes a tile.
// LAZY-LABEL: tile.kernel optimistic
// LAZY:       attn.fold max(%s)
// LAZY:       attn.any_above
// LAZY:       scf.if %moves
// LAZY:         tile.reduce max
// LAZY:       tile.map exp2({{.*}}) attributes {attn.bounded} : tensor<4x16xf32>
// LAZY-NOT:   tile.reduce max
// LAZY:       scf.if %moves
// LAZY:         tile.map mul(%acc,
// LAZY:       tile.dot
// LAZY:       remark: attn-lower-softmax: rescaling is lazy{{$}}
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
tile.kernel optimistic() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xbf16>, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xbf16>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
}

// -----

// Each row moves by itself: here at 2^8, since there is no denominator through which a rounding could be undone.
// CHECK-LABEL: tile.kernel half
// CHECK:      tile.constant 256.0 : f32
// CHECK-NEXT: %sum_limit = tile.broadcast
// CHECK:      %[[SUMS:.*]] = attn.fold add
// CHECK:      attn.any_above(%[[SUMS]], %sum_limit
// CHECK:      scf.if %redoes
// CHECK:        tile.constant 8.25{{.*}} : f32
// CHECK:        %raised{{.*}} = tile.map select({{.*}}, %m) : tensor<4xf32>
// REMARK-NEXT: rescaling is optimistic{{$}}
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
tile.kernel half() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf16>, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xf16>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
} loc("half":1:0)

// -----

// Weights that are masked before they are narrowed would have to be kept for a redo.
// CHECK-LABEL: tile.kernel dropout
// CHECK-NOT:  attn.fold add
// CHECK:      scf.if %moves
// CHECK-NOT:  attn.fold add
// CHECK:      tile.dot
// REMARK-NEXT: rescaling is lazy, because redoing a tile would keep the weights in registers beside the scores
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
tile.kernel dropout() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf16>, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32, %keep: tensor<4x16xi1>):
  %one = tile.constant 1.0 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %zero = tile.constant 0.0 : f32
    %some = tile.map select(%keep, %p, %zero) : !s
    %narrow = tile.map cast(%some) : tensor<4x16xf16>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
} loc("dropout":1:0)

// -----

// Without `stale`, every step rescales, whether or not the maximum has grown.
// CHECK-LABEL: tile.kernel exact
// CHECK-NOT:  attn.softmax
// CHECK-NOT:  scf.if {{%moves|%redoes}}
// CHECK:      %rescale = tile.map exp2
// CHECK-NOT:  attn.softmax
// CHECK:      tile.dot
// REMARK-NEXT: rescaling is eager, because the true maximum is needed
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
tile.kernel exact() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xbf16>, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xbf16>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
} loc("exact":1:0)

// -----

// Nothing bounds weights that are scaled before they are narrowed to f16.
// CHECK-LABEL: tile.kernel scaled_half
// CHECK-NOT:  attn.softmax
// CHECK-NOT:  scf.if {{%moves|%redoes}}
// CHECK:      %rescale = tile.map exp2
// CHECK-NOT:  attn.softmax
// CHECK:      tile.dot
// REMARK-NEXT: rescaling is eager, because a larger weight could overflow f16
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
tile.kernel scaled_half() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf16>, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32, %factor: f32):
  %one = tile.constant 1.0 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %more = tile.map mul(%p, %factor) : !s
    %narrow = tile.map cast(%more) : tensor<4x16xf16>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
} loc("scaled_half":1:0)

// -----

// e5m2 is not fitted.
// CHECK-LABEL: tile.kernel eight_bits
// CHECK-NOT:  attn.softmax
// CHECK-NOT:  scf.if {{%moves|%redoes}}
// CHECK:      %rescale = tile.map exp2
// CHECK-NOT:  attn.softmax
// CHECK:      tile.dot
// REMARK-NEXT: rescaling is eager, because a larger weight could overflow f8E5M2
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
tile.kernel eight_bits() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf8E5M2>, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xf8E5M2>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
} loc("eight_bits":1:0)

// -----

// A scale moves out from under the mask, into the multiply-add. If it is negative, the fill must be +inf.
// CHECK-LABEL: tile.kernel scale_under_mask
// CHECK:      %[[CEILING:.*]] = tile.constant inf : f32
// CHECK:      %[[FILL:.*]] = tile.map select(%{{.*}}, %[[CEILING]], %{{.*}}) : f32
// CHECK:      %s = tile.load_box
// CHECK-NEXT: tile.map select(%keep, %s, %[[FILL]])
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
tile.kernel scale_under_mask() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xbf16>, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32, %scale: f32, %keep: tensor<4x16xi1>):
  %one = tile.constant 1.0 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %floor = tile.constant -inf : f32
    %scaled = tile.map mul(%s, %scale) : !s
    %masked = tile.map select(%keep, %scaled, %floor) : !s
    %new, %p, %alpha = attn.softmax(%masked, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xbf16>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
}

// -----

// In e4m3 the maximum follows each tile, and the largest weight is lifted to 2^8. One branch has all that is rare.
// CHECK-LABEL: tile.kernel fitted
// CHECK:      tile.constant -8.0 : f32
// CHECK:      scf.for {{.*}} %[[LEAST:least[_0-9]*]] = %floors
// CHECK:      tile.reduce max
// CHECK:      %raised = tile.map max(%[[LEAST]],
// CHECK:      scf.if %is_rare
// CHECK:      %p = tile.map exp2
// CHECK-NOT:  scf.if
// CHECK:      tile.dot
// REMARK: rescaling is eager, because each tile's weights are fitted to e4m3
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
tile.kernel fitted() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf8E4M3FN>, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : tensor<4x16xf8E4M3FN>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
} loc("fitted":1:0)

// -----

// Weights that the kernel multiplies by 64 are lifted by 2^2.
// CHECK-LABEL: tile.kernel scaled_weights
// CHECK:      tile.constant -2.0 : f32
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
tile.kernel scaled_weights() {
^bb0(%d: !tile.descriptor<!s>, %v: tensor<16x16xf8E4M3FN>, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.load_box(%d, %j, %lo) : !s
    %new, %p, %alpha = attn.softmax(%s, %one, %one, %m) <stale> : !rows, !s, !rows
    %factor = tile.constant 64.0 : f32
    %larger = tile.map mul(%p, %factor) : !s
    %narrow = tile.map cast(%larger) : tensor<4x16xf8E4M3FN>
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
} loc("scaled_weights":1:0)

// -----

// Scores from FP8 operands are at most 16 × 448², so a gain from 0 to 2^23 over that needs no vote.
// CHECK-LABEL: tile.kernel bounded
// CHECK:      tile.constant 2.61{{.*}} : f32
// CHECK:      scf.if %is_mild
// CHECK-NEXT:   scf.yield
// CHECK-NEXT: else
// CHECK:        attn.any_above
// CHECK:        scf.if %is_rare
!s = tensor<4x16xf32>
!rows = tensor<4xf32>
!narrow = tensor<4x16xf8E4M3FN>
tile.kernel bounded() {
^bb0(%d: !tile.descriptor<!s>, %q: !narrow, %v: tensor<16x16xf8E4M3FN>, %gain: f32, %floors: !rows, %init: !s, %lo: i32, %hi: i32, %by: i32):
  %one = tile.constant 1.0 : f32
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  %max, %total = scf.for %j = %lo to %hi step %by iter_args(%m = %floors, %acc = %init) -> (!rows, !s) : i32 {
    %s = tile.dot(%q, %v, %zeros) : !s
    %new, %p, %alpha = attn.softmax(%s, %gain, %one, %m) <stale> : !rows, !s, !rows
    %narrow = tile.map cast(%p) : !narrow
    %column = tile.expand(%alpha) <axis = 1> : tensor<4x1xf32>
    %kept = tile.map mul(%acc, %column) : !s
    %next = tile.dot(%narrow, %v, %kept) : !s
    scf.yield %new, %next : !rows, !s
  }
  tile.store_box(%d, %total, %lo, %lo)
}
