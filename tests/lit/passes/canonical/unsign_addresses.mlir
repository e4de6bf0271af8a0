// RUN: attncc-opt %s -p attn-unsign-addresses --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The divisor may have either sign.
// CHECK-LABEL: tile.kernel natural
// CHECK:      %[[SIZE:.*]] = tile.map abs(%n)
// CHECK-NEXT: %[[Q:.*]] = tile.map divu(%[[KEYS:.*]], %[[SIZE]])
// CHECK:      tile.map mul(%[[Q]],
// CHECK:      tile.map remu(%[[KEYS]], %[[SIZE]])
// REMARK: what is divided here is never negative
!t = tensor<1x16xf16>
!index = tensor<1x16xi32>
!at = tensor<1x16x!tile.ptr<f16>>
!mask = tensor<1x16xi1>
tile.kernel natural() <divisors = [16, 16, 16, 16]> {
^bb0(%base: !tile.ptr<f16>, %j: i32, %n: i32, %d: !tile.descriptor<!t>):
  %true = tile.constant 1 : i1
  %all = tile.broadcast(%true) : !mask
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : !t
  %width = tile.constant 16 : i32
  %range = tile.range() : tensor<16xi32>
  %row = tile.expand(%range) <axis = 0> : !index
  %program = tile.program_id() <axis = 0> : i32
  %start = tile.map mul(%program, %width) : i32
  %keys = tile.map add(%row, %start) : !index
  %page = tile.map div(%keys, %n) : !index
  %slot = tile.map rem(%keys, %n) : !index
  %first = tile.map mul(%page, %j) : !index
  %index = tile.map add(%first, %slot) : !index
  %at = tile.map offset(%base, %index) : !at
  %k = tile.load(%at, %all, %zeros) : !t
  tile.store_box(%d, %k, %j, %j)
}

// -----

// An argument may be negative.
// CHECK-LABEL: tile.kernel argument
// CHECK:      tile.map div(%{{.*}}, %n)
// CHECK-NEXT: tile.map rem(%{{.*}}, %n)
!t = tensor<1x16xf16>
!index = tensor<1x16xi32>
!at = tensor<1x16x!tile.ptr<f16>>
!mask = tensor<1x16xi1>
tile.kernel argument() <divisors = [16, 16, 16, 16]> {
^bb0(%base: !tile.ptr<f16>, %j: i32, %n: i32, %d: !tile.descriptor<!t>):
  %true = tile.constant 1 : i1
  %all = tile.broadcast(%true) : !mask
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : !t
  %width = tile.constant 16 : i32
  %range = tile.range() : tensor<16xi32>
  %row = tile.expand(%range) <axis = 0> : !index
  %keys = tile.map add(%row, %j) : !index
  %page = tile.map div(%keys, %n) : !index
  %slot = tile.map rem(%keys, %n) : !index
  %first = tile.map mul(%page, %j) : !index
  %index = tile.map add(%first, %slot) : !index
  %at = tile.map offset(%base, %index) : !at
  %k = tile.load(%at, %all, %zeros) : !t
  tile.store_box(%d, %k, %j, %j)
}

// -----

// So may a product that wraps around.
// CHECK-LABEL: tile.kernel wrapping
// CHECK:      tile.map div(%{{.*}}, %n)
// CHECK-NEXT: tile.map rem(%{{.*}}, %n)
!t = tensor<1x16xf16>
!index = tensor<1x16xi32>
!at = tensor<1x16x!tile.ptr<f16>>
!mask = tensor<1x16xi1>
tile.kernel wrapping() <divisors = [16, 16, 16, 16]> {
^bb0(%base: !tile.ptr<f16>, %j: i32, %n: i32, %d: !tile.descriptor<!t>):
  %true = tile.constant 1 : i1
  %all = tile.broadcast(%true) : !mask
  %zero = tile.constant 0.0 : f16
  %zeros = tile.broadcast(%zero) : !t
  %width = tile.constant 16 : i32
  %range = tile.range() : tensor<16xi32>
  %row = tile.expand(%range) <axis = 0> : !index
  %program = tile.program_id() <axis = 0> : i32
  %start = tile.map mul_wrap(%program, %width) : i32
  %keys = tile.map add(%row, %start) : !index
  %page = tile.map div(%keys, %n) : !index
  %slot = tile.map rem(%keys, %n) : !index
  %first = tile.map mul(%page, %j) : !index
  %index = tile.map add(%first, %slot) : !index
  %at = tile.map offset(%base, %index) : !at
  %k = tile.load(%at, %all, %zeros) : !t
  tile.store_box(%d, %k, %j, %j)
}
