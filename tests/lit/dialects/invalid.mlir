// RUN: attncc-opt %s --split-input-file --verify-diagnostics | filecheck %s

// A case for each message of a verifier.

// CHECK: expected an entry for each of 2 parameters
tile.kernel bad_kernel() <divisors = [1]> {
^bb0(%a: i32, %b: i32):
}

// -----

// CHECK: i32 is no condition
tile.kernel bad_assertion() {
^bb0(%a: i32):
  tile.assert positive(%a)
}

// -----

// CHECK: tensor<4xf32> is no limit for tensor<4x8xf32>
tile.kernel bad_limit() {
^bb0(%s: tensor<4x8xf32>, %limits: tensor<4xf32>):
  %any = attn.any_above(%s, %limits) : i1
}

// -----

// CHECK: a warp does not hold its own rows
tile.kernel vote_on_other_rows() {
^bb0(%v: tensor<64xf32, #layout.blocked<[1 : i64], [32 : i64], [4 : i64], [0 : i64]>>, %limit: f32):
  %any = attn.any_above(%v, %limit) : i1
}

// -----

// CHECK: 1.0 is no constant of type tensor<4xf32>
tile.kernel bad_constant() {
  %c = "tile.constant"() <{value = 1.0 : f64}> : () -> tensor<4xf32>
}

// -----

// CHECK: 0.5 is no constant of type i32
tile.kernel bad_constant() {
  %c = "tile.constant"() <{value = 0.5 : f64}> : () -> i32
}

// -----

// CHECK: a grid has axes 0 to 2, not 3
tile.kernel bad_program_id() {
  %id = tile.program_id() <axis = 3> : i32
}

// -----

// CHECK: a range is a vector, not tensor<4x8xi32>
tile.kernel bad_range() {
  %r = tile.range() : tensor<4x8xi32>
}

// -----

// CHECK: shapes [(4,), (8,)] do not give tensor<8xf32>
tile.kernel bad_map() {
^bb0(%a: tensor<4xf32>, %b: tensor<8xf32>):
  %c = tile.map add(%a, %b) : tensor<8xf32>
}

// -----

// CHECK: unknown function tan
tile.kernel bad_map() {
^bb0(%a: f32):
  %c = tile.map tan(%a) : f32
}

// -----

// CHECK: add takes 2 operands
tile.kernel bad_map() {
^bb0(%a: f32):
  %c = tile.map add(%a) : f32
}

// -----

// CHECK: add of f32, i32 does not give f32
tile.kernel bad_map() {
^bb0(%a: f32, %b: i32):
  %c = tile.map add(%a, %b) : f32
}

// -----

// CHECK: lt of f32, f32 does not give f32
tile.kernel bad_map() {
^bb0(%a: f32):
  %c = tile.map lt(%a, %a) : f32
}

// -----

// CHECK: select of f32, f32, f32 does not give f32
tile.kernel bad_map() {
^bb0(%a: f32):
  %c = tile.map select(%a, %a, %a) : f32
}

// -----

// CHECK: offset of !tile.ptr<f32>, f32 does not give !tile.ptr<f32>
tile.kernel bad_map() {
^bb0(%p: !tile.ptr<f32>, %a: f32):
  %c = tile.map offset(%p, %a) : !tile.ptr<f32>
}

// -----

// CHECK: tile.broadcast of tensor<4xf32> does not give tensor<8xf32>
tile.kernel bad_broadcast() {
^bb0(%a: tensor<4xf32>):
  %c = tile.broadcast(%a) : tensor<8xf32>
}

// -----

// CHECK: tile.expand of tensor<4xf32> does not give tensor<4x1xf32>
tile.kernel bad_expand() {
^bb0(%a: tensor<4xf32>):
  %c = tile.expand(%a) <axis = 0> : tensor<4x1xf32>
}

// -----

// CHECK: tile.reshape of tensor<4xf32> does not give tensor<2x2xi32>
tile.kernel bad_reshape() {
^bb0(%a: tensor<4xf32>):
  %c = tile.reshape(%a) : tensor<2x2xi32>
}

// -----

// CHECK: tile.permute of tensor<4x8xf32> does not give tensor<4x8xf32>
tile.kernel bad_permute() {
^bb0(%a: tensor<4x8xf32>):
  %c = tile.permute(%a) <order = [1, 0]> : tensor<4x8xf32>
}

// -----

// CHECK: tile.repeat of tensor<4x8xf32> does not give tensor<8x16xf32>
tile.kernel bad_repeat() {
^bb0(%a: tensor<4x8xf32>):
  %c = tile.repeat(%a) : tensor<8x16xf32>
}

// -----

// CHECK: tile.first_rows of tensor<4x8xf32> does not give tensor<4x4xf32>
tile.kernel bad_first_rows() {
^bb0(%a: tensor<4x8xf32>):
  %c = tile.first_rows(%a) : tensor<4x4xf32>
}

// -----

// CHECK: expected a value of type i32 to compare with
tile.kernel bad_compare_exchange() {
^bb0(%p: !tile.ptr<i32>, %x: i32, %mask: i1):
  %c = tile.atomic compare_exchange(%p, %x, %mask) <ordering = "acquire", scope = "gpu"> : i32
}

// -----

// CHECK: tile.piece of tensor<4x8xf32> does not give tensor<4x4xf32>
tile.kernel bad_piece() {
^bb0(%a: tensor<4x8xf32>):
  %c = tile.piece(%a) <index = 2> : tensor<4x4xf32>
}

// -----

// CHECK: cannot reduce with sub
tile.kernel bad_reduce() {
^bb0(%a: tensor<4xf32>):
  %c = tile.reduce sub(%a) <axis = 0> : f32
}

// -----

// CHECK: reducing axis 0 of tensor<4x8xf32> does not give tensor<4xf32>
tile.kernel bad_reduce() {
^bb0(%a: tensor<4x8xf32>):
  %c = tile.reduce add(%a) <axis = 0> : tensor<4xf32>
}

// -----

// CHECK: unknown way to combine: sort
tile.kernel bad_combine() {
^bb0(%a: tensor<4xf32>):
  %c = tile.combine sort(%a) <axis = 0> : tensor<4xf32> {
  ^bb0(%x: f32, %y: f32):
    tile.combined(%x)
  }
}

// -----

// CHECK: the region takes two scalars for each tile
tile.kernel bad_combine() {
^bb0(%a: tensor<4xf32>):
  %c = tile.combine scan(%a) <axis = 0> : tensor<4xf32> {
  ^bb0(%x: f32):
    tile.combined(%x)
  }
}

// -----

// CHECK: cannot multiply (4, 8) by (4, 8) into (4, 8)
tile.kernel bad_dot() {
^bb0(%a: tensor<4x8xf32>):
  %c = tile.dot(%a, %a, %a) : tensor<4x8xf32>
}

// -----

// CHECK: tensor<4x!tile.ptr<f32>> does not address tensor<4xi32>
tile.kernel bad_store() {
^bb0(%p: tensor<4x!tile.ptr<f32>>, %a: tensor<4xi32>):
  tile.store(%p, %a)
}

// -----

// CHECK: tensor<8xi1> cannot mask tensor<4xf32>
tile.kernel bad_load() {
^bb0(%p: tensor<4x!tile.ptr<f32>>, %a: tensor<4xf32>, %mask: tensor<8xi1>):
  %c = tile.load(%p, %mask, %a) : tensor<4xf32>
}

// -----

// CHECK: expected 2 sizes and 2 strides
tile.kernel bad_describe() {
^bb0(%p: !tile.ptr<f32>, %n: i32):
  %d = tile.describe(%p, %n, %n) : !tile.descriptor<tensor<4x8xf32>>
}

// -----

// CHECK: expected 2 coordinates, got 1
tile.kernel bad_load_box() {
^bb0(%d: !tile.descriptor<tensor<4x8xf32>>, %i: i32):
  %c = tile.load_box(%d, %i) : tensor<4x8xf32>
}

// -----

// CHECK: tensor<4xf32> does not hold a box of !tile.descriptor<tensor<4x8xf32>>
tile.kernel bad_store_box() {
^bb0(%d: !tile.descriptor<tensor<4x8xf32>>, %a: tensor<4xf32>, %i: i32):
  tile.store_box(%d, %a, %i, %i)
}

// -----

// CHECK: expected a matrix and one maximum per row, got tensor<4x8xf32> and tensor<8xf32>
tile.kernel bad_softmax() {
^bb0(%s: tensor<4x8xf32>, %k: f32, %m: tensor<8xf32>):
  %raised, %p, %alpha = attn.softmax(%s, %k, %k, %m) : tensor<4xf32>, tensor<4x8xf32>, tensor<4xf32>
}

// -----

// CHECK: folding tensor<4x8xf32> does not give tensor<4x4xf32>
tile.kernel bad_fold() {
^bb0(%a: tensor<4x8xf32>):
  %c = attn.fold add(%a) : tensor<4x4xf32>
}

// -----

// CHECK: !pipe.slot<tensor<4x8xf32>> and tensor<4xf32> hold different tiles
tile.kernel bad_read() {
^bb0(%slot: !pipe.slot<tensor<4x8xf32>>):
  %c = pipe.read(%slot) : tensor<4xf32>
}

// -----

// CHECK: tensor<4x!tile.ptr<f32>> cannot fill !pipe.channel<tensor<4x8xf32>>
tile.kernel bad_put_gather() {
^bb0(%c: !pipe.channel<tensor<4x8xf32>>, %p: tensor<4x!tile.ptr<f32>>, %mask: tensor<4xi1>):
  pipe.put_gather(%c, %p, %mask) <axis = 0, run = 4>
}

// -----

// CHECK: a role has 1, 4 or 8 warps, not 2
tile.kernel bad_role() {
  pipe.role producer() <warps = 2> {
    tile.sync()
  }
}

// -----

// CHECK: only other roles may follow a role
tile.kernel bad_role() {
  pipe.role producer() <warps = 1> {
    tile.sync()
  }
  tile.sync()
}

// -----

// CHECK: a role has 24 to 256 registers in steps of 8, not 100
tile.kernel bad_role() {
  pipe.role producer() <registers = 100, warps = 1> {
    tile.sync()
  }
}

// -----

// CHECK: the channel has 2 readers, but 1 roles get from it
tile.kernel bad_channel() {
^bb0(%a: tensor<4x8xf32>):
  %c = pipe.channel() <held = 1, readers = 2> : !pipe.channel<tensor<4x8xf32>>
  pipe.role consumer0() <warps = 4> {
    pipe.put(%c, %a)
    %slot = pipe.get(%c) : !pipe.slot<tensor<4x8xf32>>
  }
}

// -----

// CHECK: one role must put into a channel, but 0 do
tile.kernel bad_channel() {
  %c = pipe.channel() <held = 1, readers = 1> : !pipe.channel<tensor<4x8xf32>>
  pipe.role consumer0() <warps = 4> {
    %slot = pipe.get(%c) : !pipe.slot<tensor<4x8xf32>>
  }
}

// -----

// CHECK: tensor<4x8xf32> and tensor<4x8xf16> hold different tiles
tile.kernel bad_convert() {
^bb0(%a: tensor<4x8xf32>):
  %c = layout.convert(%a) : tensor<4x8xf16>
}

// -----

// CHECK: a barrier needs at least one arrival
tile.kernel bad_barriers() {
  %full = hw.barriers() <arrivals = 0, slots = 2> : !hw.barriers
}

// -----

// CHECK: the right operand must be in shared memory, not tensor<8x8xf32>
tile.kernel bad_mma() {
^bb0(%a: tensor<4x8xf32>, %b: tensor<8x8xf32>):
  %c = hw.mma(%a, %b, %a) : !hw.future<tensor<4x8xf32>>
}

// -----

// CHECK: the result must be a future, not tensor<4x8xf32>
tile.kernel bad_mma() {
^bb0(%a: tensor<4x8xf32>, %b: !pipe.slot<tensor<8x8xf32>>):
  %c = hw.mma(%a, %b, %a) : tensor<4x8xf32>
}

// -----

// CHECK: expected operands, and one result for each
tile.kernel bad_mma_wait() {
^bb0(%a: !hw.future<tensor<4x8xf32>>):
  hw.mma_wait(%a) <pending = 0>
}

// -----

// CHECK: turns are for consumers 0 to 3, not 4
tile.kernel bad_give_turn() {
  hw.give_turn() <consumer = 4>
}

// -----

// CHECK: an allocation is a power of 2 from 32 to 512 columns, not 96
tile.kernel bad_allocate() {
  %memory = tmem.allocate() <columns = 96> : !tmem.memory
}

// -----

// CHECK: a view has 64 or 128 rows, not shape (32, 32)
tile.kernel bad_view() {
  %memory = tmem.allocate() <columns = 32> : !tmem.memory
  %s = tmem.view(%memory) <column = 0> : !tmem.view<tensor<32x32xf32>>
}

// -----

// CHECK: the view ends at column 48, past its allocation
tile.kernel bad_view() {
  %memory = tmem.allocate() <columns = 32> : !tmem.memory
  %s = tmem.view(%memory) <column = 16> : !tmem.view<tensor<128x64xf16>>
}

// -----

// CHECK: cannot multiply (128, 16) by (32, 32), from row 32, into (128, 32)
tile.kernel bad_issue() {
^bb0(%a: !tmem.view<tensor<128x16xf16>>, %b: !pipe.slot<tensor<32x32xf16>>, %c: !tmem.view<tensor<128x32xf32>>, %adds: i1):
  tmem.mma(%a, %b, %c, %adds) <offset = 32>
}

// -----

// CHECK: has no tensor<128x32xf32> from column 48
tile.kernel bad_update() {
^bb0(%slot: !pipe.slot<tensor<128x64xf32>>, %x: tensor<128x32xf32>):
  pipe.update(%slot, %x) <column = 48>
}

// -----

// CHECK: a fence is `before` or `after`, not during
tile.kernel bad_fence() {
  tmem.fence during()
}

// -----

// CHECK: tensor<64x64xf16> is not part 2 of !pipe.slot<tensor<128x64xf16>>
tile.kernel bad_part() {
^bb0(%slot: !pipe.slot<tensor<128x64xf16>>, %x: tensor<64x64xf16>):
  hw.write(%slot, %x) <part = 2>
}

// -----

// CHECK: halves of tensor<128x64xf16> do not make tensor<256x64xf16>
tile.kernel bad_swap() {
^bb0(%x: tensor<128x64xf16>):
  %both = cluster.swap(%x) : tensor<256x64xf16>
}

// -----

// CHECK: a stand-in has the type of its operands
tile.kernel bad_stand_in() {
^bb0(%x: tensor<4xf32>, %y: tensor<8xf32>):
  %z = grad.stand_in(%x, %y) : tensor<4xf32>
}
