// RUN: not attncc-opt %s -p attn-allocate-tensor-memory 2>&1 | filecheck %s

// CHECK:      the kernel needs 640 columns of tensor memory, and 512 are available
// CHECK:      help: shrink this tile of shape (128, 256)
!s = tensor<128x256xf32>
!p = tensor<128x256xf16>
tile.kernel too_wide() {
^bb0(%q: !pipe.slot<tensor<128x16xf16>>, %k: !pipe.slot<tensor<16x256xf16>>, %v: !pipe.slot<tensor<256x256xf16>>, %adds: i1):
  %scores = pipe.channel() <held = 1, readers = 1, tensor_memory> : !pipe.channel<!s>
  %total = pipe.channel() <held = 1, kept, readers = 1, tensor_memory> : !pipe.channel<!s>
  %weights = pipe.channel() <held = 1, readers = 1, tensor_memory> : !pipe.channel<!p>
  pipe.role consumer0() <warps = 4> {
    %slot = pipe.get(%scores) : !pipe.slot<!s>
    %s = pipe.read(%slot) : !s
    %p = tile.map cast(%s) : !p
    pipe.put(%weights, %p)
    pipe.release(%scores, %slot)
    %result = pipe.get(%total) : !pipe.slot<!s>
    pipe.release(%total, %result)
  }
  pipe.role mma() <warps = 1> {
    pipe.acquire(%scores)
    pipe.multiply(%q, %k, %scores, %adds) <offset = 0>
    pipe.publish(%scores)
    pipe.acquire(%total)
    %operand = pipe.get(%weights) : !pipe.slot<!p>
    pipe.multiply(%operand, %v, %total, %adds) <offset = 0>
    pipe.release(%weights, %operand)
    pipe.publish(%total)
  }
} loc("too_wide":1:0)
