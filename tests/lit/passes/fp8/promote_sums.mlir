// RUN: attncc-opt %s -p attn-promote-sums --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The matmul starts from 0, and its product is added in float32.
// CHECK-LABEL: tile.kernel promoted
// CHECK:      %[[ZEROS:.*]] = tile.broadcast
// CHECK:      %[[STEP:.*]] = tile.dot(%a, %b, %[[ZEROS]])
// CHECK:      tile.map fma(%[[STEP]], %{{.*}}, %acc)
// REMARK: each product is added to the sum in float32
!s = tensor<64x128xf32>
tile.kernel promoted() {
^bb0(%a: !pipe.slot<tensor<64x32xf8E4M3FN>>, %b: !pipe.slot<tensor<128x32xf8E4M3FN>>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %sum = tile.dot(%a, %b, %acc) <transpose_b> : !s
    tile.store_box(%out, %sum, %i, %i)
  }
  pipe.role producer() <warps = 1> {
    tile.sync()
  }
} loc("promoted":1:0)

// -----

// The multiply-add that adds the product also rescales the sum.
// CHECK-LABEL: tile.kernel rescaled
// CHECK:      %[[STEP:.*]] = tile.dot(%a, %b,
// CHECK-NEXT: tile.map fma(%acc, %alpha, %[[STEP]])
// REMARK: each product is added to the sum in float32
!s = tensor<64x128xf32>
tile.kernel rescaled() {
^bb0(%a: !pipe.slot<tensor<64x32xf8E4M3FN>>, %b: !pipe.slot<tensor<128x32xf8E4M3FN>>, %acc: !s, %alpha: tensor<64x1xf32>, %out: !tile.descriptor<!s>, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %kept = tile.map mul(%acc, %alpha) : !s
    %sum = tile.dot(%a, %b, %kept) <transpose_b> : !s
    tile.store_box(%out, %sum, %i, %i)
  }
  pipe.role producer() <warps = 1> {
    tile.sync()
  }
} loc("rescaled":1:0)

// -----

// 256 columns take half of a thread's registers, so the product comes in halves.
// CHECK-LABEL: tile.kernel halved
// CHECK:      tile.dot({{.*}}) <part = 0, transpose_b> : tensor<64x128xf32>
// CHECK:      %[[LEFT:.*]] = hw.pin
// CHECK:      tile.dot({{.*}}) <part = 1, transpose_b> : tensor<64x128xf32>
// CHECK:      %[[RIGHT:.*]] = hw.pin
// CHECK-NEXT: tile.concat(%[[LEFT]], %[[RIGHT]])
// REMARK: this product is computed one half at a time
!s = tensor<64x256xf32>
tile.kernel halved() {
^bb0(%a: !pipe.slot<tensor<64x32xf8E4M3FN>>, %b: !pipe.slot<tensor<256x32xf8E4M3FN>>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %sum = tile.dot(%a, %b, %acc) <transpose_b> : !s
    tile.store_box(%out, %sum, %i, %i)
  }
  pipe.role producer() <warps = 1> {
    tile.sync()
  }
} loc("halved":1:0)

// -----

// CHECK-LABEL: tile.kernel too_large
// CHECK:      tile.dot(%a, %b, %acc)
// REMARK: declined: there is no room for a second accumulator
!s = tensor<128x256xf32>
tile.kernel too_large() {
^bb0(%a: !pipe.slot<tensor<128x32xf8E4M3FN>>, %b: !pipe.slot<tensor<256x32xf8E4M3FN>>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %sum = tile.dot(%a, %b, %acc) <transpose_b> : !s
    tile.store_box(%out, %sum, %i, %i)
  }
  pipe.role producer() <warps = 1> {
    tile.sync()
  }
} loc("too_large":1:0)

// -----

// 16-bit matmuls add in float32 as it is.
// CHECK-LABEL: tile.kernel sixteen_bits
// CHECK:      tile.dot(%a, %b, %acc)
!s = tensor<64x128xf32>
tile.kernel sixteen_bits() {
^bb0(%a: !pipe.slot<tensor<64x32xbf16>>, %b: !pipe.slot<tensor<128x32xbf16>>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %sum = tile.dot(%a, %b, %acc) <transpose_b> : !s
    tile.store_box(%out, %sum, %i, %i)
  }
  pipe.role producer() <warps = 1> {
    tile.sync()
  }
} loc("sixteen_bits":1:0)
