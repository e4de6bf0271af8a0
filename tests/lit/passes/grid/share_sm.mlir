// RUN: attncc-opt %s -p 'attn-assign-roles{consumers=1},attn-interleave-matmuls,attn-assign-layouts,attn-share-sm,attn-insert-barriers,attn-allocate-registers' \
// RUN:   --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// With a third of the registers, threads would start with too few for the accumulator. Half of shared memory holds 4 slots.
// CHECK-LABEL: tile.kernel small(
// CHECK-SAME:  residents = 2
// CHECK:       %k_ring = hw.buffer() <slots = 4>
// CHECK:       pipe.role consumer0() <registers = 232, warps = 4>
// REMARK:      2 CTAs share each SM
!q = tensor<64x64xf16>
!k = tensor<64x128xf16>
!s = tensor<64x128xf32>
tile.kernel small() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %none = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%sum = %none) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %next = tile.dot(%q, %k, %sum) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("small":1:0)

// -----

// Two slots of the streamed tile take over half of shared memory.
// CHECK-LABEL: tile.kernel large(
// CHECK-NOT:   residents
// REMARK:      no room on its SM for a second CTA
!q = tensor<64x256xf16>
!k = tensor<256x128xf16>
!s = tensor<64x128xf32>
tile.kernel large() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %none = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%sum = %none) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %next = tile.dot(%q, %k, %sum) : !s
    scf.yield %next : !s
  }
  tile.store_box(%out, %total, %zero, %zero)
} loc("large":1:0)
