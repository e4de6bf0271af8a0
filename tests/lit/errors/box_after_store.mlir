// RUN: not attncc-opt %s -p 'attn-assign-roles{overlapping=0,2}' 2>&1 | filecheck %s

// The launch has found that arguments 0 and 2 share memory, so the store may feed the load.
// CHECK:      this descriptor load may read what the same program has written
// CHECK-NEXT: help: write to another tensor
!q = tensor<128x16xf16>
!k = tensor<16x16xf16>
!s = tensor<128x16xf32>
tile.kernel box_after_store() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !s
  tile.store_box(%out, %zeros, %i, %i)
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %s = tile.dot(%q, %k, %zeros) : !s
  tile.store_box(%out, %s, %i, %i)
}
