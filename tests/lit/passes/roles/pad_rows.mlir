// RUN: attncc-opt %s -p attn-pad-rows --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Addresses wrap around, a carried sum grows where it stands, and a store masks the copies.
// CHECK-LABEL: tile.kernel pointers
// CHECK:      %[[ALL:.*]] = tile.range() : tensor<64xi32>
// CHECK:      tile.map and(%[[ALL]], %{{.*}}) : tensor<64xi32>
// CHECK:      tile.load({{.*}}) : tensor<64x32xf16>
// CHECK:      scf.for {{.*}} -> (tensor<64x32xf32>)
// CHECK:      %[[KEEP:.*]] = tile.map lt(%[[ALL]], %{{.*}}) : tensor<64xi1>
// CHECK-NEXT: %[[MASK:.*]] = tile.map and({{.*}}%[[KEEP]]
// CHECK-NEXT: tile.store(%{{.*}}, %peaks, %[[MASK]])
// CHECK-NOT:  tile.first_rows
// REMARK: this matmul's 16 row(s) are repeated to make 64
!q = tensor<16x32xf16>
!s = tensor<16x32xf32>
tile.kernel pointers() {
^bb0(%qs: tensor<1x32x!tile.ptr<f16>>, %k: tensor<32x32xf16>, %out: !tile.ptr<f32>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f16
  %start = tile.constant 0.0 : f32
  %rows = tile.range() : tensor<16xi32>
  %column = tile.expand(%rows) <axis = 1> : tensor<16x1xi32>
  %at = tile.map offset(%qs, %column) : tensor<16x32x!tile.ptr<f16>>
  %inside = tile.map lt(%rows, %n) : tensor<16xi1>
  %inside_column = tile.expand(%inside) <axis = 1> : tensor<16x1xi1>
  %mask = tile.broadcast(%inside_column) : tensor<16x32xi1>
  %other = tile.broadcast(%nothing) : !q
  %q = tile.load(%at, %mask, %other) : !q
  %zeros = tile.broadcast(%start) : !s
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %sum = tile.dot(%q, %k, %acc) : !s
    scf.yield %sum : !s
  }
  %peaks = tile.reduce max(%total) <axis = 1> : tensor<16xf32>
  %places = tile.map offset(%out, %rows) : tensor<16x!tile.ptr<f32>>
  tile.store(%places, %peaks, %inside)
} loc("pointers":1:0)

// -----

// A box keeps its size. So does a right operand, and a tile whose rows are added up.
// CHECK-LABEL: tile.kernel mixed_rows
// CHECK:      %a = tile.load_box({{.*}}) : tensor<32x32xf16>
// CHECK-DAG:  %[[TALL:.*]] = tile.repeat(%a) : tensor<64x32xf16>
// CHECK-DAG:  %[[WIDE:.*]] = tile.repeat(%a) : tensor<32x64xf16>
// CHECK:      %s = tile.dot(%[[TALL]], %a, %{{.*}}) : tensor<64x32xf32>
// CHECK-NEXT: %[[S:.*]] = tile.first_rows(%s) : tensor<32x32xf32>
// CHECK:      %[[H:.*]] = tile.first_rows(%h) : tensor<32x32xf16>
// CHECK-NEXT: %t = tile.dot(%[[WIDE]], %[[H]], %s) <transpose_a> : tensor<64x32xf32>
// CHECK-NEXT: %[[T:.*]] = tile.first_rows(%t)
// CHECK-NEXT: tile.store_box(%out, %[[T]]
// CHECK-NEXT: tile.reduce add(%[[S]]) <axis = 0>
!h = tensor<32x32xf16>
!s = tensor<32x32xf32>
tile.kernel mixed_rows() {
^bb0(%as: !tile.descriptor<!h>, %acc: !s, %out: !tile.descriptor<!s>, %places: tensor<32x!tile.ptr<f32>>, %i: i32):
  %a = tile.load_box(%as, %i, %i) : !h
  %s = tile.dot(%a, %a, %acc) : !s
  %h = tile.map cast(%s) : !h
  %t = tile.dot(%a, %h, %s) <transpose_a> : !s
  tile.store_box(%out, %t, %i, %i)
  %sums = tile.reduce add(%s) <axis = 0> : tensor<32xf32>
  tile.store(%places, %sums)
} loc("mixed_rows":1:0)

// -----

// CHECK-LABEL: tile.kernel enough_rows
// CHECK-NEXT: ^bb0
// CHECK-NEXT: %s = tile.dot(%a, %b, %acc) : tensor<64x16xf32>
// CHECK-NEXT: tile.store_box(%out, %s
!s = tensor<64x16xf32>
tile.kernel enough_rows() {
^bb0(%a: tensor<64x16xf16>, %b: tensor<16x16xf16>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %s = tile.dot(%a, %b, %acc) : !s
  tile.store_box(%out, %s, %i, %i)
}
