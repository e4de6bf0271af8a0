// RUN: attncc-opt %s -p 'attn-insert-barriers{arch=sm100}' --split-input-file | filecheck %s

// The MMA role signals by commits. The weights tell it that the scores have been read, and the next scores tell the
// consumer that the weights have, so neither channel has an empty barrier. Before it ends, the role awaits its commits.
// CHECK-LABEL: tile.kernel replies
// CHECK:      %tensor_memory = tmem.allocate() <columns = 128>
// CHECK-NEXT: %scores_full = hw.barriers() <arrivals = 1, slots = 1, tensor_memory>
// CHECK-NEXT: %total_full = hw.barriers()
// CHECK-NEXT: %total_empty = hw.barriers()
// CHECK-NEXT: %weights_full = hw.barriers()
// CHECK-NEXT: %drained = hw.barriers()
// CHECK:      pipe.role consumer0()
// CHECK:        hw.wait(%scores_full,
// CHECK-NEXT:   tmem.fence after()
// CHECK:        %s = tmem.load(
// CHECK:        tmem.store(%{{.*}}, %p)
// CHECK-NEXT:   tmem.fence before()
// CHECK-NEXT:   hw.arrive(%weights_full,
// CHECK:      pipe.role mma()
// CHECK:        tmem.mma(%q, %k,
// CHECK-NEXT:   tmem.commit(%scores_full,
// CHECK:        hw.wait(%total_empty,
// CHECK-NEXT:   hw.wait(%weights_full,
// CHECK-NEXT:   tmem.fence after()
// CHECK:        tmem.mma(%weights_columns{{.*}}, %v,
// CHECK-NEXT:   tmem.commit(%total_full,
// CHECK-NEXT:   tmem.commit(%drained,
// CHECK-NEXT:   hw.wait(%drained,
!s = tensor<128x64xf32>
!p = tensor<128x64xf16>
tile.kernel replies() {
^bb0(%q: !pipe.slot<tensor<128x16xf16>>, %k: !pipe.slot<tensor<16x64xf16>>, %v: !pipe.slot<tensor<64x64xf16>>, %adds: i1):
  %scores = pipe.channel() <column = 0, held = 1, readers = 1, tensor_memory> : !pipe.channel<!s>
  %total = pipe.channel() <column = 64, held = 1, kept, readers = 1, tensor_memory> : !pipe.channel<!s>
  %weights = pipe.channel() <column = 0, held = 1, readers = 1, tensor_memory> : !pipe.channel<!p>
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
} loc("replies":1:0)

// -----

// Scores that run ahead get no such reply.
// CHECK-LABEL: tile.kernel ahead
// CHECK:      pipe.role consumer0()
// CHECK:        tmem.load(
// CHECK-NEXT:   tmem.fence before()
// CHECK:        hw.arrive(%scores_empty,
// CHECK:        hw.wait(%weights_empty,
// CHECK:      pipe.role mma()
// CHECK:        hw.wait(%scores_empty,
// CHECK:        tmem.commit(%weights_empty,
!s = tensor<128x64xf32>
!p = tensor<128x64xf16>
tile.kernel ahead() {
^bb0(%q: !pipe.slot<tensor<128x16xf16>>, %k: !pipe.slot<tensor<16x64xf16>>, %v: !pipe.slot<tensor<64x64xf16>>, %adds: i1):
  %scores = pipe.channel() <ahead, column = 0, held = 1, readers = 1, tensor_memory> : !pipe.channel<!s>
  %total = pipe.channel() <column = 64, held = 1, kept, readers = 1, tensor_memory> : !pipe.channel<!s>
  %weights = pipe.channel() <column = 128, held = 1, readers = 1, tensor_memory> : !pipe.channel<!p>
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
