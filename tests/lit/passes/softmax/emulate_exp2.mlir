// RUN: attncc-opt %s -p 'attn-emulate-exp2{eighths=2}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Of every eight runs of eight columns, the last two take the polynomial, with the exponent clamped on both sides.
// CHECK-LABEL: tile.kernel rounded
// CHECK:      %[[SIX:.*]] = tile.constant 6 : i32
// CHECK-NEXT: tile.map lt(%{{.*}}, %[[SIX]])
// CHECK:      tile.map min_nan(%x,
// CHECK:      tile.map max_nan(
// CHECK:      %[[CUBIC:.*]] = tile.map bitcast({{.*}}) : tensor<128x64xf32>
// CHECK-NEXT: %[[EXACT:.*]] = tile.map exp2(%x)
// CHECK-NEXT: tile.map select(%{{.*}}, %[[EXACT]], %[[CUBIC]])
// REMARK: attn-emulate-exp2: 2 in 8 of these exponentials are computed by a polynomial
!s = tensor<128x64xf32>
!p = tensor<128x64xf16>
tile.kernel rounded() {
^bb0(%x: !s, %out: !tile.descriptor<!p>, %i: i32):
  %e = tile.map exp2(%x) : !s
  %p = tile.map cast(%e) : !p
  tile.store_box(%out, %p, %i, %i)
} loc("rounded":1:0)

// -----

// A narrow tile has four runs, of which one takes the polynomial. A bounded exponent needs no upper clamp.
// CHECK-LABEL: tile.kernel narrow
// CHECK:      %[[THREE:.*]] = tile.constant 3 : i32
// CHECK:      tile.map lt(%{{.*}}, %[[THREE]])
// CHECK-NOT:  min_nan
// CHECK:      tile.map max_nan(%x,
!s = tensor<128x32xf32>
!p = tensor<128x32xf16>
tile.kernel narrow() {
^bb0(%x: !s, %out: !tile.descriptor<!p>, %i: i32):
  %e = tile.map exp2(%x) attributes {attn.bounded} : !s
  %p = tile.map cast(%e) : !p
  tile.store_box(%out, %p, %i, %i)
} loc("narrow":1:0)

// -----

// A difference could magnify the error.
// CHECK-LABEL: tile.kernel cancels
// CHECK-NOT:  tile.map select
// REMARK-NEXT: declined: this exponential is not just rounded to 16 bits or summed, so it stays exact
!s = tensor<128x64xf32>
!p = tensor<128x64xf16>
tile.kernel cancels() {
^bb0(%x: !s, %out: !tile.descriptor<!p>, %i: i32):
  %e = tile.map exp2(%x) : !s
  %less = tile.map sub(%e, %x) : !s
  %p = tile.map cast(%less) : !p
  tile.store_box(%out, %p, %i, %i)
} loc("cancels":1:0)
