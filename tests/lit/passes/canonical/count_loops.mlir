// RUN: attncc-opt %s -p attn-count-loops --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A step that is a power of two is divided by with a shift, and the old index is computed from the count.
// CHECK-LABEL: tile.kernel strided
// CHECK-DAG:  %[[SIX:.*]] = tile.constant 6 : i32
// CHECK-DAG:  %[[ZERO:.*]] = tile.constant 0 : i32
// CHECK-DAG:  %[[ONE:.*]] = tile.constant 1 : i32
// CHECK-DAG:  %steps = tile.map shr(%{{.*}}, %[[SIX]])
// CHECK:      scf.for %step = %[[ZERO]] to %steps step %[[ONE]]
// CHECK-NEXT:   %[[DONE:.*]] = tile.map mul(%step, %block)
// CHECK-NEXT:   %n = tile.map add(%[[DONE]], %lo)
// CHECK-NEXT:   tile.store(%out, %n)
tile.kernel strided() {
^bb0(%lo: i32, %hi: i32, %out: !tile.ptr<i32>):
  %block = tile.constant 64 : i32
  scf.for %n = %lo to %hi step %block : i32 {
    tile.store(%out, %n)
  }
}

// -----

// A pointer that advances evenly is no longer carried. Its offset is in 64 bits, and is 0 after an empty loop.
// CHECK-LABEL: tile.kernel pointer
// CHECK:      %steps = tile.map div(%{{.*}}, %by)
// CHECK:      scf.for %step = %{{.*}} to %steps step %{{\w+}} : i32 {
// CHECK:        %[[OFFSET:.*]] = tile.map mul({{.*}}) : i64
// CHECK-NEXT:   %p = tile.map offset(%out, %[[OFFSET]])
// CHECK-NEXT:   tile.store(%p, %lo)
// CHECK:      tile.map max(%steps,
// CHECK:      %[[END:.*]] = tile.map offset(%out,
// CHECK-NEXT: tile.store(%[[END]], %hi)
tile.kernel pointer() {
^bb0(%lo: i32, %hi: i32, %by: i32, %stride: i32, %out: !tile.ptr<i32>):
  %end = scf.for %n = %lo to %hi step %by iter_args(%p = %out) -> (!tile.ptr<i32>) : i32 {
    tile.store(%p, %lo)
    %next = tile.map offset(%p, %stride) : !tile.ptr<i32>
    scf.yield %next : !tile.ptr<i32>
  }
  tile.store(%end, %hi)
}

// -----

// An uneven advance stays carried, and so does a float, whose repeated sum rounds unlike a product.
// CHECK-LABEL: tile.kernel carried
// CHECK:      scf.for %step = {{.*}} iter_args(%p = %out, %x = %dx)
tile.kernel carried() {
^bb0(%lo: i32, %hi: i32, %by: i32, %dx: f32, %out: !tile.ptr<f32>):
  %end, %sum = scf.for %n = %lo to %hi step %by iter_args(%p = %out, %x = %dx) -> (!tile.ptr<f32>, f32) : i32 {
    tile.store(%p, %x)
    %next = tile.map offset(%p, %n) : !tile.ptr<f32>
    %more = tile.map add(%x, %dx) : f32
    scf.yield %next, %more : !tile.ptr<f32>, f32
  }
}

// -----

// A `while` that counts becomes a `for`. The bound is inclusive here: 0, 4 and 8.
// CHECK-LABEL: tile.kernel counting_while
// CHECK-DAG:  %[[FOUR:.*]] = tile.constant 4 : i32
// CHECK-DAG:  %[[STEPS:.*]] = tile.constant 3 : i32
// CHECK:      scf.for %step = %{{.*}} to %[[STEPS]]
// CHECK-NEXT:   %[[N:.*]] = tile.map mul(%step, %[[FOUR]])
// CHECK-NEXT:   tile.store(%out, %[[N]])
// REMARK: attn-count-loops: the `while` loop counts, so it is treated as a `for` loop
tile.kernel counting_while() {
^bb0(%out: !tile.ptr<i32>):
  %zero = tile.constant 0 : i32
  %four = tile.constant 4 : i32
  %last = tile.constant 8 : i32
  %end = scf.while (%i = %zero) : (i32) -> i32 {
    %more = tile.map le(%i, %last) : i1
    scf.condition(%more) %i : i32
  } do {
  ^bb0(%n: i32):
    tile.store(%out, %n)
    %next = tile.map add(%n, %four) : i32
    scf.yield %next : i32
  }
}

// -----

// A step of unknown sign does not count.
// CHECK-LABEL: tile.kernel unknown_step
// CHECK-NOT:  scf.for
// CHECK:      scf.while (%i = %lo)
tile.kernel unknown_step() {
^bb0(%lo: i32, %hi: i32, %by: i32, %out: !tile.ptr<i32>):
  %end = scf.while (%i = %lo) : (i32) -> i32 {
    %more = tile.map lt(%i, %hi) : i1
    scf.condition(%more) %i : i32
  } do {
  ^bb0(%n: i32):
    tile.store(%out, %n)
    %next = tile.map add(%n, %by) : i32
    scf.yield %next : i32
  }
}

// -----

// Nor does a loop whose bound is read again in each step.
// CHECK-LABEL: tile.kernel moving_bound
// CHECK-NOT:  scf.for
// CHECK:      scf.while (%i = %lo)
tile.kernel moving_bound() {
^bb0(%lo: i32, %mask: i1, %out: !tile.ptr<i32>):
  %one = tile.constant 1 : i32
  %end = scf.while (%i = %lo) : (i32) -> i32 {
    %hi = tile.load(%out, %mask, %lo) : i32
    %more = tile.map lt(%i, %hi) : i1
    scf.condition(%more) %i : i32
  } do {
  ^bb0(%n: i32):
    tile.store(%out, %n)
    %next = tile.map add(%n, %one) : i32
    scf.yield %next : i32
  }
}

// -----

// A scalar that every step loads is loaded once, and only if there is a step.
// CHECK-LABEL: tile.kernel invariant_load
// CHECK:      %[[ANY:.*]] = tile.map {{lt|gt}}(
// CHECK-NEXT: %[[MASK:.*]] = tile.map and({{.*}}%[[ANY]]
// CHECK-NEXT: %x = tile.load(%in, %[[MASK]], %zero)
// CHECK-NEXT: scf.for
tile.kernel invariant_load() {
^bb0(%n: i32, %mask: i1, %in: !tile.ptr<i32>, %out: !tile.ptr<i32>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %n) -> (i32) : i32 {
    %x = tile.load(%in, %mask, %zero) : i32
    %next = tile.map mul(%acc, %x) : i32
    scf.yield %next : i32
  }
  tile.store(%out, %total)
}

// -----

// Not if the loop writes.
// CHECK-LABEL: tile.kernel written_load
// CHECK:      scf.for
// CHECK-NEXT:   %x = tile.load(%in, %mask, %zero)
tile.kernel written_load() {
^bb0(%n: i32, %mask: i1, %in: !tile.ptr<i32>):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  scf.for %j = %zero to %n step %one : i32 {
    %x = tile.load(%in, %mask, %zero) : i32
    %next = tile.map add(%x, %j) : i32
    tile.store(%in, %next)
  }
}
