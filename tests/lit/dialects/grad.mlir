// RUN: attncc-opt %s | filecheck %s
// RUN: attncc-opt %s --print-op-generic | attncc-opt | filecheck %s

// CHECK-LABEL: tile.kernel records() {
// CHECK-NEXT: ^bb0(%x: tensor<4xf32>, %slot: i32):
// CHECK-NEXT: grad.note(%x, %slot) <record = 7>
// CHECK-NEXT: %noted = grad.recall(%slot) <record = 7> : tensor<4xf32>
// CHECK-NEXT: %like_x = grad.stand_in(%noted, %x) : tensor<4xf32>
// CHECK-NEXT: %fixed = grad.stand_in(%x) : tensor<4xf32>
// CHECK-NEXT: }
tile.kernel records() {
^bb0(%x: tensor<4xf32>, %slot: i32):
  grad.note(%x, %slot) <record = 7>
  %noted = grad.recall(%slot) <record = 7> : tensor<4xf32>
  %like_x = grad.stand_in(%noted, %x) : tensor<4xf32>
  %fixed = grad.stand_in(%x) : tensor<4xf32>
}
