// RUN: attncc-opt %s -p attn-bound-indices --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Arithmetic on the grid and the arguments is exact within a limit, which leaves out those that it covers.
// CHECK-LABEL: tile.kernel by_launch
// CHECK-SAME: <limits = {{.}}["sub", ["constant", 2147483647], ["add", ["abs", ["arg", 1]], ["mul", ["abs", ["grid", 0]], ["constant", 128]]]]]>
// CHECK:      %start = tile.map mul(%program, %rows)
// CHECK-NEXT: %shifted = tile.map sub(%start, %n)
tile.kernel by_launch() {
^bb0(%out: !tile.ptr<i1>, %n: i32):
  %rows = tile.constant 128 : i32
  %program = tile.program_id() <axis = 0> : i32
  %start = tile.map mul_wrap(%program, %rows) : i32
  %shifted = tile.map sub_wrap(%start, %n) : i32
  %keep = tile.map gt(%shifted, %rows) : i1
  tile.store(%out, %keep)
}

// -----

// A hash stays as it is, however small each factor. So does what no comparison, loop or descriptor is made from.
// CHECK-LABEL: tile.kernel hashed
// CHECK-NOT:  limits
// CHECK:      %once = tile.map mul(%range, %prime)
// CHECK-NEXT: %twice = tile.map mul(%once, %prime)
// CHECK-NEXT: %thrice = tile.map mul_wrap(%twice, %prime)
// CHECK:      %stored = tile.map add_wrap(%n, %prime)
// REMARK: declined: this arithmetic may wrap around
tile.kernel hashed() {
^bb0(%out: tensor<8x!tile.ptr<i1>>, %other: !tile.ptr<i32>, %n: i32):
  %prime = tile.constant 4093 : i32
  %range = tile.range() : tensor<8xi32>
  %once = tile.map mul_wrap(%range, %prime) : tensor<8xi32>
  %twice = tile.map mul_wrap(%once, %prime) : tensor<8xi32>
  %thrice = tile.map mul_wrap(%twice, %prime) : tensor<8xi32>
  %keep = tile.map gt(%thrice, %n) : tensor<8xi1>
  tile.store(%out, %keep)
  %stored = tile.map add_wrap(%n, %prime) : i32
  tile.store(%other, %stored)
}

// -----

// A loaded number can be anything, and its magnitude negative, until it is clamped. A loop from it may span 2^32.
// CHECK-LABEL: tile.kernel loaded
// CHECK:      %next = tile.map add_wrap(%x, %one)
// CHECK:      %[[MINUS:.*]] = tile.map sub_wrap(%{{.*}}, %x)
// CHECK-NEXT: tile.map max(%x, %[[MINUS]])
// CHECK:      %bounded = tile.map add(%clamped, %one)
// CHECK:      } {tile.long_span}
tile.kernel loaded() {
^bb0(%p: !tile.ptr<i32>, %out: !tile.ptr<i1>, %there: i1):
  %one = tile.constant 1 : i32
  %most = tile.constant 1000 : i32
  %x = tile.load(%p, %there, %one) : i32
  %next = tile.map add_wrap(%x, %one) : i32
  %size = tile.map abs(%x) : i32
  %floored = tile.map max(%x, %one) : i32
  %clamped = tile.map min(%floored, %most) : i32
  %bounded = tile.map add_wrap(%clamped, %one) : i32
  scf.for %j = %next to %bounded step %one : i32 {
    %keep = tile.map lt(%j, %size) : i1
    tile.store(%out, %keep)
  }
}

// -----

// A counter is bounded by the number of steps.
// CHECK-LABEL: tile.kernel counters
// CHECK:      %small_next = tile.map add(%small, %little)
// CHECK-NEXT: %large_next = tile.map add_wrap(%large, %much)
tile.kernel counters() {
^bb0(%out: !tile.ptr<i1>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %little = tile.constant 64 : i32
  %much = tile.constant 1500000000 : i32
  %a, %b = scf.for %j = %zero to %n step %one iter_args(%small = %zero, %large = %zero) -> (i32, i32) : i32 {
    %keep = tile.map lt(%small, %large) : i1
    tile.store(%out, %keep)
    %small_next = tile.map add_wrap(%small, %little) : i32
    %large_next = tile.map add_wrap(%large, %much) : i32
    scf.yield %small_next, %large_next : i32, i32
  }
}
