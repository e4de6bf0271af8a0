// RUN: attncc-opt %s -p 'attn-assign-roles{arch=sm100 interleave=false}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p 'attn-assign-roles{arch=sm100}' --split-input-file | filecheck %s --check-prefix=INTERLEAVED

// Three products would take 768 columns, so they share a channel. They cannot if their order may still change.
// CHECK-LABEL:   tile.kernel crowded
// CHECK:         %[[ONE:.*]] = pipe.channel() <{{.*}}tensor_memory>
// CHECK-NOT:     tensor_memory
// CHECK:         pipe.role mma()
// CHECK-COUNT-3:   pipe.publish(%[[ONE]])
// REMARK: this product waits for the columns of another
// INTERLEAVED-LABEL:   tile.kernel crowded
// INTERLEAVED-COUNT-3: tensor_memory
// INTERLEAVED:         pipe.role
!q = tensor<128x32xf16>
!k = tensor<32x256xf16>
!s = tensor<128x256xf32>
tile.kernel crowded() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %zero: i32):
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %at0 = tile.constant 0 : i32
  %k0 = tile.load_box(%ks, %at0, %zero) : !k
  %at1 = tile.constant 128 : i32
  %k1 = tile.load_box(%ks, %at1, %zero) : !k
  %at2 = tile.constant 256 : i32
  %k2 = tile.load_box(%ks, %at2, %zero) : !k
  %s0 = tile.dot(%q, %k0, %zeros) : !s
  tile.store_box(%os, %s0, %at0, %zero)
  %s1 = tile.dot(%q, %k1, %zeros) : !s
  tile.store_box(%os, %s1, %at1, %zero)
  %s2 = tile.dot(%q, %k2, %zeros) : !s
  tile.store_box(%os, %s2, %at2, %zero)
} loc("crowded":1:0)

// -----

// Two fit, and so need not wait.
// CHECK-LABEL:   tile.kernel roomy
// CHECK-COUNT-2: tensor_memory
!q = tensor<128x32xf16>
!k = tensor<32x256xf16>
!s = tensor<128x256xf32>
tile.kernel roomy() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %zero: i32):
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %at0 = tile.constant 0 : i32
  %k0 = tile.load_box(%ks, %at0, %zero) : !k
  %at1 = tile.constant 128 : i32
  %k1 = tile.load_box(%ks, %at1, %zero) : !k
  %s0 = tile.dot(%q, %k0, %zeros) : !s
  tile.store_box(%os, %s0, %at0, %zero)
  %s1 = tile.dot(%q, %k1, %zeros) : !s
  tile.store_box(%os, %s1, %at1, %zero)
} loc("roomy":1:0)
