// RUN: attncc-opt %s | filecheck %s
// RUN: attncc-opt %s --print-op-generic | attncc-opt | filecheck %s

// CHECK-LABEL: tile.kernel softmax() {
// CHECK-NEXT: ^bb0(%s: tensor<4x16xf32>, %gain: f32, %unit: f32, %m: tensor<4xf32>):
// CHECK-NEXT: %raised, %p, %alpha = attn.softmax(%s, %gain, %unit, %m) : tensor<4xf32>, tensor<4x16xf32>, tensor<4xf32>
// CHECK-NEXT: %loose, %q, %beta = attn.softmax(%s, %gain, %unit, %m) <stale> : tensor<4xf32>, tensor<4x16xf32>, tensor<4xf32>
// CHECK-NEXT: }
tile.kernel softmax() {
^bb0(%s: tensor<4x16xf32>, %gain: f32, %unit: f32, %m: tensor<4xf32>):
  %raised, %p, %alpha = attn.softmax(%s, %gain, %unit, %m) : tensor<4xf32>, tensor<4x16xf32>, tensor<4xf32>
  %loose, %q, %beta = attn.softmax(%s, %gain, %unit, %m) <stale> : tensor<4xf32>, tensor<4x16xf32>, tensor<4xf32>
}

// CHECK-LABEL: tile.kernel cheap_tests() {
// CHECK-NEXT: ^bb0(%s: tensor<4x16xf32>, %limit: f32):
// CHECK-NEXT: %peaks = attn.fold max(%s) : tensor<4x8xf32>
// CHECK-NEXT: %grew = attn.any_above(%peaks, %limit) : i1
// CHECK-NEXT: }
tile.kernel cheap_tests() {
^bb0(%s: tensor<4x16xf32>, %limit: f32):
  %peaks = attn.fold max(%s) : tensor<4x8xf32>
  %grew = attn.any_above(%peaks, %limit) : i1
}
