// RUN: attncc-opt %s -p 'attn-allocate-registers{allow_spills=true}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A producer that only issues copies keeps the fewest registers, and two consumers share the rest. Each thread holds
// 128 of the accumulator's elements, and 24 registers are set aside for scalars.
// CHECK-LABEL: tile.kernel two_consumers
// CHECK:      pipe.role consumer0() <registers = 240, warps = 4>
// CHECK:      pipe.role consumer1() <registers = 240, warps = 4>
// CHECK:      pipe.role producer() <registers = 24, warps = 1>
// REMARK: attn-allocate-registers: a consumer has about 152 registers live here, and is given 240
!s = tensor<64x256xf32, #layout.mma<4, 256>>
tile.kernel two_consumers() {
^bb0(%q: !pipe.slot<tensor<64x16xf16>>, %k: !pipe.slot<tensor<16x256xf16>>, %zeros: !s, %full: !hw.barriers, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %future = hw.mma(%q, %k, %zeros) : !hw.future<!s>
    %s = hw.mma_wait(%future) <pending = 0> : !s
  }
  pipe.role consumer1() <warps = 4> {
    %future = hw.mma(%q, %k, %zeros) : !hw.future<!s>
    %s = hw.mma_wait(%future) <pending = 0> : !s
  }
  pipe.role producer() <warps = 1> {
    hw.arrive(%full, %i)
  }
}

// -----

// One warpgroup cannot use more than 248. A bf16 tile that outlives the wait counts half, and index tiles not at all.
// CHECK-LABEL: tile.kernel one_consumer
// CHECK:      pipe.role consumer0() <registers = 248, warps = 4>
// CHECK:      pipe.role producer() <registers = 88, warps = 1>
// REMARK-NEXT: attn-allocate-registers: a consumer has about 72 registers live here, and is given 248
#mma = #layout.mma<4, 64>
!s = tensor<64x64xf32, #mma>
tile.kernel one_consumer() {
^bb0(%k: !pipe.slot<tensor<64x64xbf16>>, %indices: !pipe.slot<tensor<64x64xi32>>, %zeros: !s, %full: !hw.barriers, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %x = pipe.read(%k) : tensor<64x64xbf16, #mma>
    %index = tile.broadcast(%i) : tensor<64x64xi32, #mma>
    %future = hw.mma(%k, %k, %zeros) : !hw.future<!s>
    %s = hw.mma_wait(%future) <pending = 0> : !s
    hw.write(%k, %x)
    hw.write(%indices, %index)
  }
  pipe.role producer() <warps = 1> {
    hw.arrive(%full, %i)
  }
}

// -----

// A producer that gathers needs registers for addresses, and takes what the consumers can spare.
// CHECK-LABEL: tile.kernel gather
// CHECK:      pipe.role consumer0() <registers = 208, warps = 8>
// CHECK:      pipe.role producer() <registers = 88, warps = 4>
// REMARK-NEXT: attn-allocate-registers: a consumer has about 56 registers live here, and is given 208
#blocked = #layout.blocked<[1, 8], [4, 8], [4, 1], [1, 0]>
!s = tensor<128x64xf32, #layout.mma<8, 64>>
!pointers = tensor<64x64x!tile.ptr<f16>, #blocked>
!mask = tensor<64x64xi1, #blocked>
tile.kernel gather() {
^bb0(%q: !pipe.slot<tensor<128x64xf16>>, %k: !pipe.slot<tensor<64x64xf16>>, %zeros: !s, %p: !pointers, %mask: !mask,
     %full: !hw.barriers, %i: i32):
  pipe.role consumer0() <warps = 8> {
    %future = hw.mma(%q, %k, %zeros) : !hw.future<!s>
    %s = hw.mma_wait(%future) <pending = 0> : !s
  }
  pipe.role producer() <warps = 4> {
    hw.gather_in(%full, %i, %k, %p, %mask) <axis = 1, run = 8>
  }
}

// -----

// Two accumulators of 128 registers do not fit. With `allow_spills` that is only a remark.
// CHECK-LABEL: tile.kernel spills
// CHECK:      pipe.role consumer0() <registers = 248, warps = 4>
// REMARK-NEXT: declined: a consumer has about 280 registers live here, and is given 248
!s = tensor<64x256xf32, #layout.mma<4, 256>>
tile.kernel spills() {
^bb0(%q: !pipe.slot<tensor<64x16xf16>>, %k: !pipe.slot<tensor<16x256xf16>>, %zeros: !s, %full: !hw.barriers, %i: i32):
  pipe.role consumer0() <warps = 4> {
    %first = hw.mma(%q, %k, %zeros) : !hw.future<!s>
    %second = hw.mma(%q, %k, %zeros) : !hw.future<!s>
    %s, %t = hw.mma_wait(%first, %second) <pending = 0> : !s, !s
  }
  pipe.role producer() <warps = 1> {
    hw.arrive(%full, %i)
  }
}
