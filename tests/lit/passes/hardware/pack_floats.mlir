// RUN: attncc-opt %s -p attn-pack-floats --split-input-file | filecheck %s

// A product that only a difference uses is fused into it, and the negation goes to the smaller operand.
// CHECK-LABEL: tile.kernel fused
// CHECK:      %[[NEGATED:.*]] = tile.map mul(%m, {{.*}}) : tensor<128x1xf32>
// CHECK-NEXT: %y = tile.map fma_x2(%x, %scale, %[[NEGATED]])
!s = tensor<128x32xf32>
tile.kernel fused() {
^bb0(%x: !s, %scale: f32, %m: tensor<128x1xf32>, %out: !tile.descriptor<!s>, %i: i32):
  %scaled = tile.map mul(%x, %scale) : !s
  %y = tile.map sub(%scaled, %m) : !s
  tile.store_box(%out, %y, %i, %i)
}

// -----

// A product with two users is not fused, and a fold becomes a tree of packed sums.
// CHECK-LABEL: tile.kernel folded
// CHECK:      %scaled = tile.map mul_x2(%x, %x)
// CHECK-NEXT: %y = tile.map add_x2(%scaled, %scaled)
// CHECK:      tile.map add_x2({{.*}}) : tensor<128x16xf32>
// CHECK:      tile.map add_x2({{.*}}) : tensor<128x8xf32>
!s = tensor<128x32xf32>
tile.kernel folded() {
^bb0(%x: !s, %out: !tile.descriptor<tensor<128x8xf32>>, %i: i32):
  %scaled = tile.map mul(%x, %x) : !s
  %y = tile.map add(%scaled, %scaled) : !s
  %sums = attn.fold add(%y) : tensor<128x8xf32>
  tile.store_box(%out, %sums, %i, %i)
}

// -----

// A thread has one element of a vector, and integers have no packed form.
// CHECK-LABEL: tile.kernel unpacked
// CHECK-NOT:  _x2
tile.kernel unpacked() {
^bb0(%x: tensor<128xf32>, %n: tensor<128x32xi32>, %xs: tensor<128x!tile.ptr<f32>>, %ns: tensor<128x32x!tile.ptr<i32>>):
  %y = tile.map add(%x, %x) : tensor<128xf32>
  %twice = tile.map add(%n, %n) : tensor<128x32xi32>
  tile.store(%xs, %y)
  tile.store(%ns, %twice)
}
