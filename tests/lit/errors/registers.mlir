// RUN: not attncc-opt %s -p attn-allocate-registers 2>&1 | filecheck %s

// Spilling is an error by default, so that the driver can try a smaller schedule.
// CHECK:      a consumer has about {{[0-9]+}} registers live here, and is given 248
// CHECK-NEXT: help: use smaller tiles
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
