// RUN: attncc-opt %s -p attn-clean-up --split-input-file | filecheck %s

// The scalars around an exponential are gathered into one product, and the exponential is the chip's own.
// CHECK-LABEL: tile.kernel scales
// CHECK:      %[[LOG2E:.*]] = tile.constant 1.442695 : f32
// CHECK-NEXT: %[[C:.*]] = tile.map mul(%scale, %[[LOG2E]]) : f32
// CHECK-NEXT: %[[B:.*]] = tile.map mul(%x, %[[C]])
// CHECK-NEXT: %y = tile.map exp2(%[[B]])
tile.kernel scales() {
^bb0(%x: tensor<8xf32>, %scale: f32, %out: tensor<8x!tile.ptr<f32>>):
  %a = tile.broadcast(%scale) : tensor<8xf32>
  %b = tile.map mul(%a, %x) : tensor<8xf32>
  %y = tile.map exp(%b) : tensor<8xf32>
  tile.store(%out, %y)
}

// -----

// A product that is needed as it is does not merge with the next.
// CHECK-LABEL: tile.kernel shared_product
// CHECK:      %once = tile.map mul(%x, %a)
// CHECK-NEXT: %twice = tile.map mul(%once, %b)
tile.kernel shared_product() {
^bb0(%x: tensor<8xf32>, %a: f32, %b: f32, %out: tensor<8x!tile.ptr<f32>>):
  %once = tile.map mul(%x, %a) : tensor<8xf32>
  %twice = tile.map mul(%once, %b) : tensor<8xf32>
  tile.store(%out, %once)
  tile.store(%out, %twice)
}

// -----

// Constants fold as the GPU computes: division rounds toward zero.
// CHECK-LABEL: tile.kernel constants
// CHECK:      %q = tile.constant -3 : i32
// CHECK-NEXT: tile.store(%out, %q)
tile.kernel constants() {
^bb0(%out: !tile.ptr<i32>):
  %a = tile.constant -7 : i32
  %b = tile.constant 2 : i32
  %q = tile.map div(%a, %b) : i32
  tile.store(%out, %q)
}

// -----

// Adding a bias of 0 or -inf is a mask.
// CHECK-LABEL: tile.kernel additive_mask
// CHECK:      %[[FLOOR:.*]] = tile.constant -inf
// CHECK-NEXT: %y = tile.map select(%keep, %x, %[[FLOOR]])
// CHECK-NEXT: tile.store(%out, %y)
tile.kernel additive_mask() {
^bb0(%x: tensor<8xf32>, %keep: tensor<8xi1>, %out: tensor<8x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %floor = tile.constant -inf : f32
  %bias = tile.map select(%keep, %zero, %floor) : tensor<8xf32>
  %y = tile.map add(%x, %bias) : tensor<8xf32>
  tile.store(%out, %y)
}

// -----

// Two masks with the same fill are one.
// CHECK-LABEL: tile.kernel nested_masks
// CHECK:      %[[BOTH:.*]] = tile.map and(%outer, %inner)
// CHECK-NEXT: %z = tile.map select(%[[BOTH]], %x, %fill)
tile.kernel nested_masks() {
^bb0(%x: tensor<8xf32>, %inner: tensor<8xi1>, %outer: tensor<8xi1>, %fill: f32, %out: tensor<8x!tile.ptr<f32>>):
  %y = tile.map select(%inner, %x, %fill) : tensor<8xf32>
  %z = tile.map select(%outer, %y, %fill) : tensor<8xf32>
  tile.store(%out, %z)
}

// -----

// A matmul takes in the transpose before it and the sum after it.
// CHECK-LABEL: tile.kernel matmul
// CHECK-NEXT: ^bb0
// CHECK-NEXT: %[[SUM:.*]] = tile.dot(%a, %b, %acc) <transpose_b>
// CHECK-NEXT: tile.store(%out, %[[SUM]])
tile.kernel matmul() {
^bb0(%a: tensor<8x8xf16>, %b: tensor<8x8xf16>, %acc: tensor<8x8xf32>, %out: tensor<8x8x!tile.ptr<f32>>):
  %zero = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%zero) : tensor<8x8xf32>
  %turned = tile.permute(%b) <order = [1, 0]> : tensor<8x8xf16>
  %product = tile.dot(%a, %turned, %zeros) : tensor<8x8xf32>
  %sum = tile.map add(%acc, %product) : tensor<8x8xf32>
  tile.store(%out, %sum)
}

// -----

// Equal arithmetic is shared. Equal loads are not, since memory may change between them.
// CHECK-LABEL: tile.kernel common
// CHECK:      %a = tile.map abs(%x)
// CHECK-NEXT: %first = tile.load(%p, %mask, %a)
// CHECK-NEXT: tile.store(%p, %a)
// CHECK-NEXT: %second = tile.load(%p, %mask, %a)
tile.kernel common() {
^bb0(%x: f32, %mask: i1, %p: !tile.ptr<f32>):
  %a = tile.map abs(%x) : f32
  %first = tile.load(%p, %mask, %a) : f32
  %b = tile.map abs(%x) : f32
  tile.store(%p, %b)
  %second = tile.load(%p, %mask, %b) : f32
  %sum = tile.map add(%first, %second) : f32
  tile.store(%p, %sum)
}

// -----

// Invariant scalars leave a loop and tiles stay. A variable that only feeds itself goes, with its parameter.
// CHECK-LABEL: tile.kernel loop
// CHECK-NOT:  %unused
// CHECK:      %root = tile.map sqrt(%a)
// CHECK-NEXT: scf.for %j = %lo to %hi step %by : i32 {
// CHECK-NEXT:   %y = tile.map mul(%x, %root)
// CHECK-NEXT:   tile.store(%out, %y)
tile.kernel loop() {
^bb0(%lo: i32, %hi: i32, %by: i32, %a: f32, %unused: f32, %x: tensor<8xf32>, %out: tensor<8x!tile.ptr<f32>>):
  %r = scf.for %j = %lo to %hi step %by iter_args(%dead = %unused) -> (f32) : i32 {
    %root = tile.map sqrt(%a) : f32
    %y = tile.map mul(%x, %root) : tensor<8xf32>
    tile.store(%out, %y)
    %next = tile.map add(%dead, %a) : f32
    scf.yield %next : f32
  }
}

// -----

// A branch on what the loop's bounds prove is resolved, and one on what they do not prove stays.
// CHECK-LABEL: tile.kernel branches
// CHECK:      scf.for
// CHECK-NEXT:   tile.store(%out, %j)
// CHECK-NEXT:   %later = tile.map gt(%j, %lo)
// CHECK-NEXT:   scf.if %later
tile.kernel branches() {
^bb0(%lo: i32, %hi: i32, %by: i32, %out: !tile.ptr<i32>):
  scf.for %j = %lo to %hi step %by : i32 {
    %inside = tile.map lt(%j, %hi) : i1
    scf.if %inside {
      tile.store(%out, %j)
    }
    %later = tile.map gt(%j, %lo) : i1
    scf.if %later {
      tile.store(%out, %lo)
    }
  }
}

// -----

// A transposition passes a cast, and joins the matmul.
// CHECK-LABEL: tile.kernel transposed
// CHECK-NOT:  tile.permute
// CHECK:      tile.dot({{.*}}) <transpose_a>
tile.kernel transposed() {
^bb0(%x: tensor<8x8xf32>, %b: tensor<8x8xf16>, %out: tensor<8x8x!tile.ptr<f32>>):
  %t = tile.permute(%x) <order = [1, 0]> : tensor<8x8xf32>
  %a = tile.map cast(%t) : tensor<8x8xf16>
  %y = tile.dot(%a, %b, %x) : tensor<8x8xf32>
  tile.store(%out, %y)
}

// -----

// A product of absolute values is never below 0. With a factor of unknown sign it may be.
// CHECK-LABEL: tile.kernel signs
// CHECK:      %[[NO:.*]] = tile.constant {{0|false}} : i1
// CHECK:      %unknown = tile.map lt(
// CHECK-NEXT: tile.store(%out, %[[NO]])
// CHECK-NEXT: tile.store(%out, %unknown)
tile.kernel signs() {
^bb0(%x: f32, %is_tiny: i1, %out: !tile.ptr<i1>):
  %zero = tile.constant 0.0 : f32
  %half = tile.constant 0.5 : f32
  %size = tile.map abs(%x) : f32
  %scaled = tile.map mul(%size, %half) : f32
  %chosen = tile.map select(%is_tiny, %scaled, %half) : f32
  %never = tile.map lt(%chosen, %zero) : i1
  %signed = tile.map mul(%chosen, %x) : f32
  %unknown = tile.map lt(%signed, %zero) : i1
  tile.store(%out, %never)
  tile.store(%out, %unknown)
}
