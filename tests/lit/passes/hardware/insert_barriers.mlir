// RUN: attncc-opt %s -p attn-insert-barriers --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A streamed channel gets a ring. Each side counts its own tiles, and the producer waits on the opposite parity.
// CHECK-LABEL: tile.kernel ring
// CHECK:      %k_ring = hw.buffer() <slots = 4> : !hw.buffer<tensor<64x64xf16>>
// CHECK-NEXT: %k_full = hw.barriers() <arrivals = 1, slots = 4>
// CHECK-NEXT: %k_empty = hw.barriers() <arrivals = 1, slots = 4>
// CHECK:      pipe.role consumer0()
// CHECK:        scf.for {{.*}} iter_args(%[[GETS:\w+]] =
// CHECK:          %[[INDEX:.*]] = tile.map remu(%[[GETS]],
// CHECK:          %[[LAP:.*]] = tile.map and(
// CHECK-NEXT:     hw.wait(%k_full, %[[INDEX]], %[[LAP]])
// CHECK-NEXT:     %[[SLOT:.*]] = hw.slot(%k_ring, %[[INDEX]])
// CHECK-NEXT:     hw.mma(%[[SLOT]], %[[SLOT]], %acc)
// CHECK-NEXT:     hw.mma_wait
// CHECK-NEXT:     hw.arrive(%k_empty, %[[INDEX]])
// CHECK:      pipe.role producer()
// CHECK:        scf.for {{.*}} iter_args(%[[PUTS:\w+]] =
// CHECK:          %[[INDEX:.*]] = tile.map remu(%[[PUTS]],
// CHECK:          %[[LAP:.*]] = tile.map xor(
// CHECK-NEXT:     hw.wait(%k_empty, %[[INDEX]], %[[LAP]])
// CHECK-NEXT:     %[[SLOT:.*]] = hw.slot(%k_ring, %[[INDEX]])
// CHECK-NEXT:     hw.arrive(%k_full, %[[INDEX]]) <bytes = 8192>
// CHECK-NEXT:     hw.copy_in(%k_full, %[[INDEX]], %[[SLOT]], %ks,
// REMARK: attn-insert-barriers: a ring of 4 slot(s) of 8192 bytes
!k = tensor<64x64xf16>
!s = tensor<64x64xf32>
tile.kernel ring() {
^bb0(%ks: !tile.descriptor<!k>, %acc: !s, %lo: i32, %hi: i32, %by: i32):
  %k_channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!k>
  pipe.role consumer0() <warps = 4> {
    scf.for %j = %lo to %hi step %by : i32 {
      %k = pipe.get(%k_channel) : !pipe.slot<!k>
      %future = hw.mma(%k, %k, %acc) : !hw.future<!s>
      %s = hw.mma_wait(%future) <pending = 0> : !s
      pipe.release(%k_channel, %k)
    }
  }
  pipe.role producer() <warps = 1> {
    scf.for %j = %lo to %hi step %by : i32 {
      pipe.put_box(%k_channel, %ks, %j, %lo)
    }
  }
}

// -----

// A tile that is sent once needs one slot, which is free when both readers are done. Ordinary reads are fenced off
// from the copy engine's next write.
// CHECK-LABEL: tile.kernel two_readers
// CHECK:      %x_empty = hw.barriers() <arrivals = 2, slots = 1>
// CHECK:      pipe.role consumer0()
// CHECK:        pipe.read
// CHECK-NEXT:   hw.fence()
// CHECK-NEXT:   hw.arrive(%x_empty,
// REMARK-NEXT: a ring of 1 slot(s) of 128 bytes
!x = tensor<8x8xf16>
tile.kernel two_readers() {
^bb0(%xs: !tile.descriptor<!x>, %i: i32, %out: tensor<8x8x!tile.ptr<f16>>):
  %x_channel = pipe.channel() <held = 1, readers = 2> : !pipe.channel<!x>
  pipe.role consumer0() <warps = 4> {
    %slot = pipe.get(%x_channel) : !pipe.slot<!x>
    %x = pipe.read(%slot) : !x
    pipe.release(%x_channel, %slot)
    tile.store(%out, %x)
  }
  pipe.role consumer1() <warps = 4> {
    %slot = pipe.get(%x_channel) : !pipe.slot<!x>
    pipe.release(%x_channel, %slot)
  }
  pipe.role producer() <warps = 1> {
    pipe.put_box(%x_channel, %xs, %i, %i)
  }
}

// -----

// Every thread of a gather arrives, and the reader fences before the tensor cores read.
// CHECK-LABEL: tile.kernel gather
// CHECK:      %k_ring = hw.buffer() <column_major, slots = 1>
// CHECK-NEXT: %k_full = hw.barriers() <arrivals = 128, slots = 1>
// CHECK:        hw.wait(%k_full,
// CHECK-NEXT:   hw.fence()
// CHECK:        hw.mma(
// CHECK:      pipe.role producer()
// CHECK:        hw.wait(%k_empty,
// CHECK-NEXT:   %[[SLOT:.*]] = hw.slot(%k_ring,
// CHECK-NEXT:   hw.gather_in(%k_full, %{{.*}}, %[[SLOT]], %pointers, %mask) <axis = 0, run = 8>
// CHECK-NEXT: }
// REMARK-NEXT: a ring of 1 slot(s) of 8192 bytes
!k = tensor<64x64xf16>
!s = tensor<64x64xf32>
tile.kernel gather() {
^bb0(%pointers: tensor<64x64x!tile.ptr<f16>>, %mask: tensor<64x64xi1>, %acc: !s):
  %k_channel = pipe.channel() <column_major, held = 1, readers = 1> : !pipe.channel<!k>
  pipe.role consumer0() <warps = 4> {
    %k = pipe.get(%k_channel) : !pipe.slot<!k>
    %future = hw.mma(%k, %k, %acc) : !hw.future<!s>
    %s = hw.mma_wait(%future) <pending = 0> : !s
    pipe.release(%k_channel, %k)
  }
  pipe.role producer() <warps = 4> {
    pipe.put_gather(%k_channel, %pointers, %mask) <axis = 0, run = 8>
  }
}

// -----

// A matrix from registers is fenced before it is announced. A consumer cannot run ahead of itself, so one slot will do.
// CHECK-LABEL: tile.kernel from_registers
// CHECK:      hw.write(%{{.*}}, %x)
// CHECK-NEXT: hw.fence()
// CHECK-NEXT: hw.arrive(%own_full, %{{\w+}}){{$}}
// REMARK-NEXT: a ring of 1 slot(s) of 256 bytes
!x = tensor<8x16xf16>
tile.kernel from_registers() {
^bb0(%x: !x, %lo: i32, %hi: i32, %by: i32):
  %own_channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!x>
  pipe.role consumer0() <warps = 4> {
    scf.for %j = %lo to %hi step %by : i32 {
      pipe.put(%own_channel, %x)
      %slot = pipe.get(%own_channel) : !pipe.slot<!x>
      pipe.release(%own_channel, %slot)
    }
  }
  pipe.role producer() <warps = 1> {
  ^bb0:
  }
}

// -----

// A slot that a loop carries becomes its index. Only three slots of 64 KiB fit.
// CHECK-LABEL: tile.kernel carried_slot
// CHECK:      hw.buffer() <slots = 3>
// CHECK:      scf.for {{.*}} iter_args(%[[OLD:\w+]] = {{.*}} -> (i32, i32)
// CHECK:        hw.wait(%k_full, %[[NEW:\w+]],
// CHECK-NEXT:   hw.arrive(%k_empty, %[[OLD]])
// CHECK-NEXT:   scf.yield %[[NEW]],
// REMARK-NEXT: a ring of 3 slot(s) of 65536 bytes
!k = tensor<128x256xf16>
tile.kernel carried_slot() {
^bb0(%ks: !tile.descriptor<!k>, %lo: i32, %hi: i32, %by: i32):
  %k_channel = pipe.channel() <held = 2, readers = 1> : !pipe.channel<!k>
  pipe.role consumer0() <warps = 4> {
    %first = pipe.get(%k_channel) : !pipe.slot<!k>
    %last = scf.for %j = %lo to %hi step %by iter_args(%old = %first) -> (!pipe.slot<!k>) : i32 {
      %new = pipe.get(%k_channel) : !pipe.slot<!k>
      pipe.release(%k_channel, %old)
      scf.yield %new : !pipe.slot<!k>
    }
    pipe.release(%k_channel, %last)
  }
  pipe.role producer() <warps = 1> {
    pipe.put_box(%k_channel, %ks, %lo, %lo)
    scf.for %j = %lo to %hi step %by : i32 {
      pipe.put_box(%k_channel, %ks, %j, %lo)
    }
  }
}

// -----

// A slot that is held throughout a loop is addressed anew in each step.
// CHECK-LABEL: tile.kernel held_slot
// CHECK:      hw.wait(%q_full, %[[INDEX:\w+]],
// CHECK-NEXT: scf.for
// CHECK-NEXT:   %[[PINNED:.*]] = hw.pin(%[[INDEX]])
// CHECK-NEXT:   hw.slot(%q_ring, %[[PINNED]])
!q = tensor<64x64xf16>
!s = tensor<64x64xf32>
tile.kernel held_slot() {
^bb0(%qs: !tile.descriptor<!q>, %acc: !s, %lo: i32, %hi: i32, %by: i32):
  %q_channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!q>
  pipe.role consumer0() <warps = 4> {
    %q = pipe.get(%q_channel) : !pipe.slot<!q>
    scf.for %j = %lo to %hi step %by : i32 {
      %future = hw.mma(%q, %q, %acc) : !hw.future<!s>
      %s = hw.mma_wait(%future) <pending = 0> : !s
    }
    pipe.release(%q_channel, %q)
  }
  pipe.role producer() <warps = 1> {
    pipe.put_box(%q_channel, %qs, %lo, %lo)
  }
}

// -----

// A store waits for its buffer, not for its own copy. The role waits for the last copy before it ends.
// CHECK-LABEL: tile.kernel store
// CHECK:      %staging = hw.buffer() <slots = 1> : !hw.buffer<tensor<64x128xf16>>
// CHECK:      %[[SLOT:.*]] = hw.slot(%staging,
// CHECK-NEXT: hw.copy_out_wait()
// CHECK-NEXT: hw.write(%[[SLOT]], %x)
// CHECK-NEXT: hw.fence()
// CHECK-NEXT: hw.copy_out add(%[[SLOT]], %out, %i, %i)
// CHECK-NEXT: hw.copy_out_wait()
// CHECK-NEXT: }
tile.kernel store() {
^bb0(%out: !tile.descriptor<tensor<64x128xf16>>, %x: tensor<64x128xf16>, %i: i32):
  pipe.role consumer0() <warps = 4> {
    tile.store_box add(%out, %x, %i, %i)
  }
  pipe.role producer() <warps = 1> {
  ^bb0:
  }
}

// -----

// An ordered store waits until the earlier ones have been written.
// CHECK-LABEL: tile.kernel ordered_store
// CHECK:      hw.copy_out_wait() <written>
// CHECK-NEXT: hw.write(
// CHECK:      hw.copy_out({{.*}}) <ordered>
tile.kernel ordered_store() {
^bb0(%out: !tile.descriptor<tensor<64x128xf16>>, %x: tensor<64x128xf16>, %i: i32):
  pipe.role consumer0() <warps = 4> {
    tile.store_box(%out, %x, %i, %i) <ordered>
  }
  pipe.role producer() <warps = 1> {
  ^bb0:
  }
}

// -----

// A store of 256 KiB does not fit, so it goes in two pieces, through a descriptor with a narrower box.
// CHECK-LABEL: tile.kernel store_in_pieces
// CHECK:      %[[OUT:\w+]]: !tile.descriptor<tensor<256x128xf32>>
// CHECK:      tile.piece(%x) <index = 0>
// CHECK:      hw.copy_out(%[[SLOT:\w+]], %[[OUT]], %i, %i)
// CHECK:      tile.piece(%x) <index = 1>
// CHECK-NEXT: hw.copy_out_wait()
// CHECK:      %[[WIDTH:.*]] = tile.constant 128 : i32
// CHECK-NEXT: %[[COLUMN:.*]] = tile.map add(%i, %[[WIDTH]])
// CHECK-NEXT: hw.copy_out(%[[SLOT]], %[[OUT]], %i, %[[COLUMN]])
tile.kernel store_in_pieces() {
^bb0(%out: !tile.descriptor<tensor<256x256xf32>>, %x: tensor<256x256xf32>, %i: i32):
  pipe.role consumer0() <warps = 8> {
    tile.store_box(%out, %x, %i, %i)
  }
  pipe.role producer() <warps = 1> {
  ^bb0:
  }
}
