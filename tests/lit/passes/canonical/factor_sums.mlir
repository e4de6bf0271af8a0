// RUN: attncc-opt %s -p attn-factor-sums --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// The factor is applied after the loop, if that has run.
// CHECK-LABEL: tile.kernel invariant
// CHECK:      tile.dot(%x, %x, %acc)
// CHECK-NEXT: scf.yield
// CHECK:      %[[RAN:.*]] = tile.map lt(%lo, %hi)
// CHECK:      %[[C:.*]] = tile.map select(%[[RAN]], %c,
// CHECK-NEXT: tile.map mul(%total, %[[C]])
// REMARK: this product is scaled once, after the loop
!t = tensor<16x16xf32>
tile.kernel invariant() {
^bb0(%d: !tile.descriptor<!t>, %lo: i32, %hi: i32, %by: i32, %c: f32, %start: !t):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !t
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %zeros) -> (!t) : i32 {
    %x = tile.load_box(%d, %j, %j) : !t
    %product = tile.dot(%x, %x, %zeros) : !t
    %scaled = tile.map mul(%product, %c) : !t
    %next = tile.map add(%acc, %scaled) : !t
    scf.yield %next : !t
  }
  tile.store_box(%d, %total, %lo, %lo)
}

// -----

// The start would have to be divided by the factor.
// CHECK-LABEL: tile.kernel other_start
// CHECK:      %scaled = tile.map mul(%product, %c)
// REMARK-NEXT: declined: {{.*}} its sum does not start at 0
!t = tensor<16x16xf32>
tile.kernel other_start() {
^bb0(%d: !tile.descriptor<!t>, %lo: i32, %hi: i32, %by: i32, %c: f32, %start: !t):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !t
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %start) -> (!t) : i32 {
    %x = tile.load_box(%d, %j, %j) : !t
    %product = tile.dot(%x, %x, %zeros) : !t
    %scaled = tile.map mul(%product, %c) : !t
    %next = tile.map add(%acc, %scaled) : !t
    scf.yield %next : !t
  }
  tile.store_box(%d, %total, %lo, %lo)
}

// -----

// Each step has its own factor.
// CHECK-LABEL: tile.kernel varying
// CHECK:      %scaled = tile.map mul(%product, %own)
// REMARK-NEXT: declined: {{.*}} its factor changes between steps
!t = tensor<16x16xf32>
tile.kernel varying() {
^bb0(%d: !tile.descriptor<!t>, %lo: i32, %hi: i32, %by: i32, %c: f32, %start: !t):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !t
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %zeros) -> (!t) : i32 {
    %x = tile.load_box(%d, %j, %j) : !t
    %product = tile.dot(%x, %x, %zeros) : !t
    %own = tile.map cast(%j) : f32
    %scaled = tile.map mul(%product, %own) : !t
    %next = tile.map add(%acc, %scaled) : !t
    scf.yield %next : !t
  }
  tile.store_box(%d, %total, %lo, %lo)
}

// -----

// Another term must not be scaled.
// CHECK-LABEL: tile.kernel other_term
// CHECK:      %scaled = tile.map mul(%product, %c)
// REMARK-NEXT: declined: {{.*}} the other terms of its sum do not have its factor
!t = tensor<16x16xf32>
tile.kernel other_term() {
^bb0(%d: !tile.descriptor<!t>, %lo: i32, %hi: i32, %by: i32, %c: f32, %start: !t):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : !t
  %total = scf.for %j = %lo to %hi step %by iter_args(%acc = %zeros) -> (!t) : i32 {
    %x = tile.load_box(%d, %j, %j) : !t
    %product = tile.dot(%x, %x, %zeros) : !t
    %scaled = tile.map mul(%product, %c) : !t
    %next = tile.map add(%acc, %scaled) : !t
    %more = tile.map add(%next, %x) : !t
    scf.yield %more : !t
  }
  tile.store_box(%d, %total, %lo, %lo)
}
