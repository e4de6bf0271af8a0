// RUN: attncc-opt %s -p 'attn-allocate-tensor-memory' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The weights overwrite the scores that they are made of. The accumulator shares with nothing.
// CHECK-LABEL: tile.kernel shared
// CHECK:      %scores = pipe.channel() <column = 0,
// CHECK-NEXT: %total = pipe.channel() <column = 64,
// CHECK-NEXT: %weights = pipe.channel() <column = 0,
// REMARK: attn-allocate-tensor-memory: columns 0 to 63 of tensor memory, shared
!s = tensor<128x64xf32>
!p = tensor<128x64xf16>
tile.kernel shared() {
^bb0(%q: !pipe.slot<tensor<128x16xf16>>, %k: !pipe.slot<tensor<16x64xf16>>, %v: !pipe.slot<tensor<64x64xf16>>, %adds: i1):
  %scores = pipe.channel() <held = 1, readers = 1, tensor_memory> : !pipe.channel<!s>
  %total = pipe.channel() <held = 1, kept, readers = 1, tensor_memory> : !pipe.channel<!s>
  %weights = pipe.channel() <held = 1, readers = 1, tensor_memory> : !pipe.channel<!p>
  pipe.role consumer0() <warps = 4> {
    %slot = pipe.get(%scores) : !pipe.slot<!s>
    %s = pipe.read(%slot) : !s
    %p = tile.map cast(%s) : !p
    pipe.release(%scores, %slot)
    pipe.put(%weights, %p)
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
} loc("shared":1:0)

// -----

// The consumer still holds the scores when it writes the weights.
// CHECK-LABEL: tile.kernel live_together
// CHECK:      %weights = pipe.channel() <column = 128,
// REMARK: columns 128 to 159 of tensor memory{{$}}
!s = tensor<128x64xf32>
!p = tensor<128x64xf16>
tile.kernel live_together() {
^bb0(%q: !pipe.slot<tensor<128x16xf16>>, %k: !pipe.slot<tensor<16x64xf16>>, %v: !pipe.slot<tensor<64x64xf16>>, %adds: i1):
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
} loc("live_together":1:0)

// -----

// The next scores are issued before the weights have been read.
// CHECK-LABEL: tile.kernel ahead
// CHECK:      %weights = pipe.channel() <column = 128,
!s = tensor<128x64xf32>
!p = tensor<128x64xf16>
tile.kernel ahead() {
^bb0(%q: !pipe.slot<tensor<128x16xf16>>, %k: !pipe.slot<tensor<16x64xf16>>, %v: !pipe.slot<tensor<64x64xf16>>, %adds: i1):
  %scores = pipe.channel() <ahead, held = 1, readers = 1, tensor_memory> : !pipe.channel<!s>
  %total = pipe.channel() <held = 1, kept, readers = 1, tensor_memory> : !pipe.channel<!s>
  %weights = pipe.channel() <held = 1, readers = 1, tensor_memory> : !pipe.channel<!p>
  pipe.role consumer0() <warps = 4> {
    %slot = pipe.get(%scores) : !pipe.slot<!s>
    %s = pipe.read(%slot) : !s
    %p = tile.map cast(%s) : !p
    pipe.release(%scores, %slot)
    pipe.put(%weights, %p)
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
} loc("ahead":1:0)
