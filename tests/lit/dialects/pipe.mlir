// RUN: attncc-opt %s | filecheck %s
// RUN: attncc-opt %s --print-op-generic | attncc-opt | filecheck %s

// CHECK-LABEL: tile.kernel channels() {
// CHECK-NEXT: ^bb0(%d: !tile.descriptor<tensor<4x8xf16>>, %i: i32, %p: tensor<4x8x!tile.ptr<f16>>, %mask: tensor<4x8xi1>):
// CHECK-NEXT: %loaded = pipe.channel() <held = 2, readers = 1> : !pipe.channel<tensor<4x8xf16>>
// CHECK-NEXT: %staged = pipe.channel() <column_major, held = 1, readers = 1> : !pipe.channel<tensor<4x8xf16>>
tile.kernel channels() {
^bb0(%d: !tile.descriptor<tensor<4x8xf16>>, %i: i32, %p: tensor<4x8x!tile.ptr<f16>>, %mask: tensor<4x8xi1>):
  %loaded = pipe.channel() <held = 2, readers = 1> : !pipe.channel<tensor<4x8xf16>>
  %staged = pipe.channel() <column_major, held = 1, readers = 1> : !pipe.channel<tensor<4x8xf16>>

  // A role may put into a channel that it reads itself.
  // CHECK-NEXT: pipe.role consumer0() <registers = 240, warps = 4> {
  // CHECK-NEXT: %slot = pipe.get(%loaded) : !pipe.slot<tensor<4x8xf16>>
  // CHECK-NEXT: %x = pipe.read(%slot) : tensor<4x8xf16>
  // CHECK-NEXT: pipe.release(%loaded, %slot)
  // CHECK-NEXT: pipe.put(%staged, %x)
  // CHECK-NEXT: %own = pipe.get(%staged) : !pipe.slot<tensor<4x8xf16>>
  // CHECK-NEXT: pipe.meet() <consumers = 2>
  // CHECK-NEXT: }
  pipe.role consumer0() <registers = 240, warps = 4> {
    %slot = pipe.get(%loaded) : !pipe.slot<tensor<4x8xf16>>
    %x = pipe.read(%slot) : tensor<4x8xf16>
    pipe.release(%loaded, %slot)
    pipe.put(%staged, %x)
    %own = pipe.get(%staged) : !pipe.slot<tensor<4x8xf16>>
    pipe.meet() <consumers = 2>
  }

  // CHECK-NEXT: pipe.role producer() <warps = 1> {
  // CHECK-NEXT: pipe.put_box(%loaded, %d, %i, %i)
  // CHECK-NEXT: pipe.put_gather(%loaded, %p, %mask) <axis = 1, run = 8>
  // CHECK-NEXT: }
  // CHECK-NEXT: }
  pipe.role producer() <warps = 1> {
    pipe.put_box(%loaded, %d, %i, %i)
    pipe.put_gather(%loaded, %p, %mask) <axis = 1, run = 8>
  }
}
