// RUN: attncc-opt %s -p 'attn-assign-roles{consumers=1},attn-forecast-loss' --split-input-file --remarks | filecheck %s

// The consumer waits for 16 KB, and the producer prefetches 4.
// CHECK:       1 consumer(s)
// CHECK:       attn-forecast-loss: scheduled, it would be slower: it has no loop, fills an SM, and 80% of what it loads is not prefetched
!q = tensor<64x16xf16>
!k = tensor<16x64xf16>
!s = tensor<64x64xf32>
tile.kernel awaited() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32, %p: tensor<64x64x!tile.ptr<f32>>, %mask: tensor<64x64xi1>):
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %bias = tile.load(%p, %mask, %zeros) : !s
  %s = tile.dot(%q, %k, %bias) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("awaited":1:0)

// -----

// Another CTA runs while this one waits.
// CHECK:       1 consumer(s)
// CHECK-NOT:   attn-forecast-loss
!q = tensor<64x16xf16>
!k = tensor<16x64xf16>
!s = tensor<64x64xf32>
tile.kernel shares_its_sm() <residents = 2> {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32, %p: tensor<64x64x!tile.ptr<f32>>, %mask: tensor<64x64xi1>):
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %bias = tile.load(%p, %mask, %zeros) : !s
  %s = tile.dot(%q, %k, %bias) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("shares_its_sm":1:0)

// -----

// The producer prefetches everything.
// CHECK:       1 consumer(s)
// CHECK-NOT:   attn-forecast-loss
!q = tensor<64x16xf16>
!k = tensor<16x64xf16>
!s = tensor<64x64xf32>
tile.kernel prefetched() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %out: !tile.descriptor<!s>, %i: i32, %biases: !tile.descriptor<!s>):
  %q = tile.load_box(%qs, %i, %i) : !q
  %k = tile.load_box(%ks, %i, %i) : !k
  %bias = tile.load_box(%biases, %i, %i) : !s
  %s = tile.dot(%q, %k, %bias) : !s
  tile.store_box(%out, %s, %i, %i)
} loc("prefetched":1:0)
