//! Loads, stores and bulk copies by address. Vector accesses need addresses aligned to their size.

use super::{
    predicate::{run_if, run_once},
    registers::{Registers, clear},
};
use crate::launch::{Access, Buffer, BufferExpand, Effect, Real, evaluate, run, shared_memory_clobbers};
use cubecl::{intrinsic, ir::dialect::InlineAsmOp, prelude::*};

/// Tells CubeCL, by an empty instruction, that PTX uses a buffer as its binding says.
fn announce(scope: &Scope, buffer: &BufferExpand) {
    let kind = if buffer.access() == Access::Read { InputKind::MemIn } else { InputKind::MemInout };
    let (first, spec) = (buffer.pointer(scope, 0usize.into()).value(scope), InputSpec::new(kind, RegSpec::Inferred));
    let text = "/* $0 */".into();
    scope.register(&InlineAsmOp::new(
        scope.ctx_mut(),
        vec![],
        vec![],
        text,
        shared_memory_clobbers(),
        vec![first],
        vec![spec],
    ));
}

/// The address of a buffer's first element.
#[cube]
pub fn address_of(buffer: &Buffer) -> u64 {
    intrinsic!(|scope| {
        announce(scope, buffer);
        let first: NativeExpand<u64> = buffer.pointer(scope, 0usize.into()).into();
        let address: NativeExpand<u64> = scope.create_local_mut(u64::__expand_as_type(scope), None).into();
        BuildAsmExpand::new("cvta.to.global.u64 $0, $1;".into())
            .push_input(scope, first, InputKind::In, RegSpec::Inferred)
            .push_output(scope, &address, RegSpec::Inferred)
            .pure()
            .nomem()
            .register(scope);
        address.read_value(scope).into()
    })
}

#[cube]
pub fn load_shared<T: Scalar>(address: u32) -> T {
    intrinsic!(|scope| evaluate(scope, Effect::Memory, "ld.shared.b32 $0, [$1];", &[address.expand]))
}

/// Fills two registers, or four.
#[cube]
pub fn load_shared_registers(#[comptime] into: Registers, address: u32) {
    intrinsic!(|scope| run(
        scope,
        Effect::Memory,
        format!("ld.shared.v{}.b32 {}, [$0];", into.len, into.list()),
        &[address.expand]
    ))
}

/// Stores once for the warp, from the lane that also arrives and copies for it.
#[cube]
pub fn store_shared(address: u32, value: u32) {
    intrinsic!(|scope| run_once(scope, "st.shared.b32 [$0], $1;", &[address.expand, value.expand]))
}

/// Stores for this unit alone.
#[cube]
pub fn store_own_shared(address: u32, value: u32) {
    intrinsic!(|scope| run(scope, Effect::Memory, "st.shared.b32 [$0], $1;", &[address.expand, value.expand]))
}

#[cube]
pub fn store_shared_registers(address: u32, #[comptime] from: Registers) {
    intrinsic!(|scope| {
        let vector = if from.len == 1 { String::new() } else { format!(".v{}", from.len) };
        run(scope, Effect::Memory, format!("st.shared{vector}.b32 [$0], {};", from.list()), &[address.expand])
    })
}

/// Stores one word of zeros, or four.
#[cube]
pub fn clear_shared_if(condition: bool, address: u32, #[comptime] words: usize) {
    intrinsic!(|scope| {
        let text = if words == 1 { "st.shared.b32 [$1], 0;" } else { "st.shared.v4.b32 [$1], {0, 0, 0, 0};" };
        run_if(scope, condition, text, &[address.expand])
    })
}

/// Loads the warp's four 8 x 8 blocks of 16-bit values. Lane `8 * b + i` gives the address of row `i` of block `b`.
#[cube]
pub fn ldmatrix(#[comptime] into: Registers, address: u32, #[comptime] transposes: bool) {
    intrinsic!(|scope| {
        let how = if transposes { ".trans" } else { "" };
        let text = format!("ldmatrix.sync.aligned.m8n8.x4{how}.shared.b16 {}, [$0];", into.list());
        run(scope, Effect::Memory, text, &[address.expand])
    })
}

/// Stores the warp's four 8 x 8 blocks of 16-bit values. Lane `8 * b + i` gives the address of row `i` of block `b`.
#[cube]
pub fn stmatrix(address: u32, a: u32, b: u32, c: u32, d: u32) {
    intrinsic!(|scope| {
        let text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};";
        run(scope, Effect::Memory, text, &[address.expand, a.expand, b.expand, c.expand, d.expand])
    })
}

/// Stores the warp's four 8 x 8 blocks of 16-bit values, each transposed. Lane `8 * b + i` gives the
/// address of the 16 bytes that column `i` of block `b` becomes.
#[cube]
pub fn stmatrix_transposed(address: u32, #[comptime] from: Registers) {
    intrinsic!(|scope| {
        let text = format!("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {};", from.list());
        run(scope, Effect::Memory, text, &[address.expand])
    })
}

/// Fills four registers, or leaves them as they are.
#[cube]
pub fn load_quad_if(condition: bool, #[comptime] into: Registers, address: u64) {
    intrinsic!(|scope| run_if(scope, condition, &format!("ld.global.v4.b32 {}, [$1];", into.list()), &[address.expand]))
}

/// Loads a word that a [publishing](crate::launch::Manner::Publishing) kernel has written. It bypasses the L1 cache.
#[cube]
pub fn load_published(address: u64) -> i32 {
    intrinsic!(|scope| evaluate(scope, Effect::Memory, "ld.relaxed.gpu.global.b32 $0, [$1];", &[address.expand]))
}

#[cube]
pub fn store_quad_if(condition: bool, address: u64, a: u32, b: u32, c: u32, d: u32) {
    intrinsic!(|scope| {
        run_if(
            scope,
            condition,
            "st.global.v4.b32 [$1], {$2, $3, $4, $5};",
            &[address.expand, a.expand, b.expand, c.expand, d.expand],
        )
    })
}

#[cube]
pub fn store_pair_if(condition: bool, address: u64, a: Real, b: Real) {
    intrinsic!(|scope| run_if(
        scope,
        condition,
        "st.global.v2.b32 [$1], {$2, $3};",
        &[address.expand, a.expand, b.expand]
    ))
}

/// An address in shared memory as a generic one, which may also point into global memory.
#[cube]
pub fn generic_address(shared: u32) -> u64 {
    intrinsic!(|scope| {
        let text = "{ .reg .u64 wide; cvt.u64.u32 wide, $1; cvta.shared.u64 $0, wide; }";
        evaluate(scope, Effect::Pure, text, &[shared.expand])
    })
}

/// Fills two registers, with zeros if the words do not `exist`.
#[cube]
pub fn load_pair_generic(#[comptime] into: Registers, address: u64, exist: bool) {
    clear(into);
    intrinsic!(|scope| run_if(scope, exist, &format!("ld.v2.b32 {}, [$1];", into.list()), &[address.expand]))
}

#[cube]
pub fn store_pair_generic(address: u64, a: Real, b: Real) {
    intrinsic!(|scope| run(scope, Effect::Memory, "st.v2.b32 [$0], {$1, $2};", &[address.expand, a.expand, b.expand]))
}

/// Adds a register to a float, atomically.
#[cube]
pub fn add(address: u64, #[comptime] from: Registers, #[comptime] index: usize) {
    intrinsic!(|scope| run(
        scope,
        Effect::Memory,
        format!("red.global.add.f32 [$0], {};", from.one(index)),
        &[address.expand]
    ))
}

#[cube]
pub fn add_if(condition: bool, address: u64, #[comptime] from: Registers, #[comptime] index: usize) {
    intrinsic!(|scope| run_if(
        scope,
        condition,
        &format!("red.global.add.f32 [$1], {};", from.one(index)),
        &[address.expand]
    ))
}

/// Adds four registers to four floats, each atomically.
#[cube]
pub fn add_quad(address: u64, #[comptime] from: Registers) {
    intrinsic!(|scope| run(
        scope,
        Effect::Memory,
        format!("red.global.add.v4.f32 [$0], {};", from.list()),
        &[address.expand]
    ))
}

/// What a copy leaves in the caches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fetch {
    /// Its own bytes in L2. The rest of a line may be padding, as Burn leaves it after a row.
    Sectors,
    /// The whole line in L2.
    Line,
    /// As `Line`, and its own bytes in L1, for the next cubes.
    Kept,
}

/// Starts to copy 16 bytes, or to write zeros without reading if they do not `exist`.
///
/// It must take no cache hint. With one, ptxas 13.0 makes an illegal instruction of some addresses.
#[cube]
pub fn cp_async_if(condition: bool, to: u32, from: u64, exist: bool, #[comptime] fetch: Fetch) {
    intrinsic!(|scope| {
        let [condition, exist] = [condition, exist].map(|flag| select::expand::<u32>(scope, flag, 1.into(), 0.into()));
        let level = if fetch == Fetch::Kept { "ca" } else { "cg" };
        let prefetch = if fetch == Fetch::Sectors { "" } else { ".L2::128B" };
        let text = format!(
            "{{ .reg .pred p, absent; setp.ne.u32 p, $0, 0; setp.eq.u32 absent, $3, 0; \
             @p cp.async.{level}.shared.global{prefetch} [$1], [$2], 16, absent; }}"
        );
        run(scope, Effect::Memory, text, &[condition.expand, to.expand, from.expand, exist.expand])
    })
}

/// As [`cp_async_if`], for one word.
#[cube]
pub fn cp_async_word_if(condition: bool, to: u32, from: u64, exists: bool) {
    intrinsic!(|scope| {
        let bytes = select::expand::<u32>(scope, exists, 4.into(), 0.into());
        run_if(
            scope,
            condition,
            "cp.async.ca.shared.global [$1], [$2], 4, $3;",
            &[to.expand, from.expand, bytes.expand],
        )
    })
}

/// What becomes of a box that TMA loads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Delivery {
    Plain,
    /// It is read once, so it is the first that L2 evicts.
    Streamed,
    /// It goes to the same place in both cubes of a cluster, and counts on the same barrier in each.
    Multicast,
}

/// The warp starts to copy one box of a tensor map, counting its bytes on `barrier`. What lies outside the
/// tensor, before it or behind it, arrives as zeros.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn tma_load(
    to: u32,
    map: u64,
    channel: i32,
    row: i32,
    head: i32,
    batch: i32,
    barrier: u32,
    #[comptime] delivery: Delivery,
) {
    intrinsic!(|scope| {
        let (hint, policy) = match delivery {
            Delivery::Plain => ("", ""),
            // On sm_90, this is the policy that `createpolicy` gives for `L2::evict_first`.
            Delivery::Streamed => (".L2::cache_hint", ", 0x12F0000000000000"),
            Delivery::Multicast => (".multicast::cluster", ", 3"),
        };
        let copy = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes";
        run_once(
            scope,
            &format!("{copy}{hint} [$0], [$1, {{$2, $3, $4, $5}}], [$6]{policy};"),
            &[to.expand, map.expand, channel.expand, row.expand, head.expand, batch.expand, barrier.expand],
        )
    })
}

/// The warp starts to copy contiguous bytes, counting them on `barrier`.
#[cube]
pub fn bulk_load(to: u32, from: u64, #[comptime] bytes: usize, barrier: u32) {
    intrinsic!(|scope| {
        let text =
            format!("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {bytes}, [$2];");
        run_once(scope, &text, &[to.expand, from.expand, barrier.expand])
    })
}

/// The warp starts to bring one box of a tensor map into the L2 cache.
#[cube]
pub fn tma_prefetch(map: u64, channel: i32, row: i32, head: i32, batch: i32) {
    intrinsic!(|scope| {
        let text = "cp.async.bulk.prefetch.tensor.4d.L2.global [$0, {$1, $2, $3, $4}];";
        run_once(scope, text, &[map.expand, channel.expand, row.expand, head.expand, batch.expand])
    })
}

/// The warp starts to fetch a tensor map, which each first copy through it would otherwise wait for.
#[cube]
pub fn prefetch_map(map: u64) {
    intrinsic!(|scope| run_once(scope, "prefetch.tensormap [$0];", &[map.expand]))
}

/// The warp starts to store one box of a tensor map, apart from what lies behind the tensor.
#[cube]
pub fn tma_store(from: u32, map: u64, channel: i32, row: i32, head: i32, batch: i32) {
    intrinsic!(|scope| {
        let text = "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [$1, {$2, $3, $4, $5}], [$0]; \
                    cp.async.bulk.commit_group;";
        run_once(scope, text, &[from.expand, map.expand, channel.expand, row.expand, head.expand, batch.expand])
    })
}

/// The lane that started the warp's stores waits until they have read their shared memory.
#[cube]
pub fn tma_store_wait() {
    intrinsic!(|scope| run(scope, Effect::Memory, "cp.async.bulk.wait_group.read 0;", &[]))
}
