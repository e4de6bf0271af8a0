// RUN: not attncc-opt %s -p 'attn-insert-barriers{reserve=131072}' 2>&1 | filecheck %s

// A reader that holds two tiles needs two slots, and they do not fit beside what is reserved.
// CHECK:      the kernel needs {{[0-9]+}} bytes of shared memory, and 101376 are available
// CHECK-NEXT: help: shrink this tile of shape (128, 256)
!k = tensor<128x256xf16>
tile.kernel shared_memory() {
^bb0(%ks: !tile.descriptor<!k>, %i: i32):
  %channel = pipe.channel() <held = 2, readers = 1> : !pipe.channel<!k>
  pipe.role consumer0() <warps = 4> {
    %k = pipe.get(%channel) : !pipe.slot<!k>
  }
  pipe.role producer() <warps = 1> {
    pipe.put_box(%channel, %ks, %i, %i)
  }
}
