// RUN: attncc-opt %s -p attn-insert-barriers --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// q and do come and go together, and the small lse goes with them. x is got only after a matmul has finished.
// CHECK:      %q_full = hw.barriers()
// CHECK-NOT:  %do_full
// CHECK-NOT:  %lse_full
// CHECK:      %x_full = hw.barriers()
// CHECK:      pipe.role consumer0()
// CHECK:        hw.wait(%q_full,
// CHECK-NOT:    hw.wait
// CHECK-NOT:    hw.arrive
// CHECK:        hw.mma_wait
// CHECK-NEXT:   hw.fence()
// CHECK-NEXT:   hw.arrive(%q_empty,
// CHECK-NEXT:   hw.wait(%x_full,
// CHECK:      pipe.role producer()
// CHECK:        hw.wait(%q_empty,
// CHECK:        hw.arrive(%q_full, %{{.*}}) <bytes = 16640>
// CHECK-NOT:    hw.wait
// CHECK-COUNT-3: hw.copy_in(%q_full,
// CHECK:        hw.wait(%x_empty,
// REMARK: 3 tiles come and go together, and share their barriers
!q = tensor<64x64xf16>
!s = tensor<64x64xf32>
!row = tensor<1x64xf32>
tile.kernel convoy() {
^bb0(%boxes: !tile.descriptor<!q>, %rows: !tile.descriptor<!row>, %lo: i32, %hi: i32, %by: i32):
  %q_channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!q>
  %do_channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!q>
  %lse_channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!row>
  %x_channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!q>
  pipe.role consumer0() <warps = 4> {
    scf.for %j = %lo to %hi step %by : i32 {
      %slot = pipe.get(%lse_channel) : !pipe.slot<!row>
      %lse = pipe.read(%slot) : !row
      pipe.release(%lse_channel, %slot)
      %start = tile.broadcast(%lse) : !s
      %q = pipe.get(%q_channel) : !pipe.slot<!q>
      %do = pipe.get(%do_channel) : !pipe.slot<!q>
      %first = hw.mma(%q, %do, %start) : !hw.future<!s>
      %s = hw.mma_wait(%first) <pending = 0> : !s
      pipe.release(%q_channel, %q)
      pipe.release(%do_channel, %do)
      %x = pipe.get(%x_channel) : !pipe.slot<!q>
      %second = hw.mma(%x, %x, %s) : !hw.future<!s>
      %t = hw.mma_wait(%second) <pending = 0> : !s
      pipe.release(%x_channel, %x)
    }
  }
  pipe.role producer() <warps = 1> {
    scf.for %j = %lo to %hi step %by : i32 {
      pipe.put_box(%q_channel, %boxes, %j, %lo)
      pipe.put_box(%do_channel, %boxes, %j, %hi)
      pipe.put_box(%lse_channel, %rows, %j, %lo)
      pipe.put_box(%x_channel, %boxes, %j, %by)
    }
  }
}

// -----

// The convoy keeps the shift until the end of the step, so only a step that takes the branch reads it.
// CHECK-LABEL: tile.kernel rare_read
// CHECK-NOT:  pipe.read
// CHECK:      scf.if
// CHECK-NEXT:   pipe.read
// CHECK:      hw.arrive(%q_empty,
!q = tensor<64x64xf16>
!s = tensor<64x64xf32>
!row = tensor<1x64xf32>
tile.kernel rare_read() {
^bb0(%boxes: !tile.descriptor<!q>, %rows: !tile.descriptor<!row>, %start: !s, %lo: i32, %hi: i32, %by: i32, %rare: i1):
  %q_channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!q>
  %shift_channel = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!row>
  pipe.role consumer0() <warps = 4> {
    scf.for %j = %lo to %hi step %by : i32 {
      %q = pipe.get(%q_channel) : !pipe.slot<!q>
      %slot = pipe.get(%shift_channel) : !pipe.slot<!row>
      %shift = pipe.read(%slot) : !row
      pipe.release(%shift_channel, %slot)
      %seed = scf.if %rare -> (!s) {
        %shifted = tile.broadcast(%shift) : !s
        scf.yield %shifted : !s
      } else {
        scf.yield %start : !s
      }
      %product = hw.mma(%q, %q, %seed) : !hw.future<!s>
      %s = hw.mma_wait(%product) <pending = 0> : !s
      pipe.release(%q_channel, %q)
    }
  }
  pipe.role producer() <warps = 1> {
    scf.for %j = %lo to %hi step %by : i32 {
      pipe.put_box(%q_channel, %boxes, %j, %lo)
      pipe.put_box(%shift_channel, %rows, %j, %lo)
    }
  }
}
