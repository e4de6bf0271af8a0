// RUN: attncc-opt %s | filecheck %s
// RUN: attncc-opt %s --print-op-generic | attncc-opt | filecheck %s

// CHECK-LABEL: tile.kernel matrices() {
// CHECK-NEXT: ^bb0(%x: tensor<64x32xf16, #layout.mma<4 : i64, 32 : i64>>):
// CHECK-NEXT: %operand = layout.convert(%x) : tensor<64x32xf16, #layout.operand<#layout.mma<4 : i64, 64 : i64>>>
// CHECK-NEXT: }
tile.kernel matrices() {
^bb0(%x: tensor<64x32xf16, #layout.mma<4 : i64, 32 : i64>>):
  %operand = layout.convert(%x) : tensor<64x32xf16, #layout.operand<#layout.mma<4 : i64, 64 : i64>>>
}

// CHECK-LABEL: tile.kernel wide() {
// CHECK-NEXT: ^bb0(%x: tensor<64x32xf32, #layout.wide_mma<4 : i64, 32 : i64>>):
// CHECK-NEXT: %operand = layout.convert(%x) : tensor<64x32xf32, #layout.operand<#layout.wide_mma<4 : i64, 64 : i64>>>
// CHECK-NEXT: }
tile.kernel wide() {
^bb0(%x: tensor<64x32xf32, #layout.wide_mma<4 : i64, 32 : i64>>):
  %operand = layout.convert(%x) : tensor<64x32xf32, #layout.operand<#layout.wide_mma<4 : i64, 64 : i64>>>
}

// CHECK-LABEL: tile.kernel vectors() {
// CHECK-NEXT: ^bb0(%v: tensor<64xf32, #layout.slice<1 : i64, #layout.mma<4 : i64, 32 : i64>>>):
// CHECK-NEXT: %blocked = layout.convert(%v) : tensor<64xf32, #layout.blocked<[1 : i64], [32 : i64], [4 : i64], [0 : i64]>>
// CHECK-NEXT: }
tile.kernel vectors() {
^bb0(%v: tensor<64xf32, #layout.slice<1 : i64, #layout.mma<4 : i64, 32 : i64>>>):
  %blocked = layout.convert(%v) : tensor<64xf32, #layout.blocked<[1 : i64], [32 : i64], [4 : i64], [0 : i64]>>
}

// CHECK-LABEL: tile.kernel bytes() {
// CHECK-NEXT: ^bb0(%v: tensor<32x16xf8E4M3FN>):
// CHECK-NEXT: %repacked = layout.repack(%v) <axis = 0, thread_order> : tensor<16x32xf8E4M3FN>
// CHECK-NEXT: }
tile.kernel bytes() {
^bb0(%v: tensor<32x16xf8E4M3FN>):
  %repacked = layout.repack(%v) <axis = 0, thread_order> : tensor<16x32xf8E4M3FN>
}
