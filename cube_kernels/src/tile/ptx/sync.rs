//! Barriers and fences.

use super::predicate::{run_if, run_once};
use crate::launch::{Effect, evaluate, run};
use cubecl::{intrinsic, prelude::*};

/// Sets up an mbarrier, which is two words of shared memory, whose phases each take `arrivals`.
#[cube]
pub fn mbarrier_init(barrier: u32, #[comptime] arrivals: usize) {
    intrinsic!(|scope| run(
        scope,
        Effect::Memory,
        format!("mbarrier.init.shared::cta.b64 [$0], {arrivals};"),
        &[barrier.expand]
    ))
}

/// Arrives once for the warp, and makes the phase also wait for copies of `bytes` in all.
#[cube]
pub fn mbarrier_expect(barrier: u32, #[comptime] bytes: usize) {
    intrinsic!(|scope| run_once(
        scope,
        &format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};"),
        &[barrier.expand]
    ))
}

#[cube]
pub fn mbarrier_arrive_if(condition: bool, barrier: u32) {
    intrinsic!(|scope| run_if(scope, condition, "mbarrier.arrive.shared::cta.b64 _, [$1];", &[barrier.expand]))
}

/// Arrives at the same `barrier` in that `cube` of the cluster.
#[cube]
pub fn mbarrier_arrive_in_cluster_if(condition: bool, barrier: u32, cube: u32) {
    intrinsic!(|scope| {
        let text = "mapa.shared::cluster.u32 $0, $1, $2;";
        let remote = evaluate::<u32>(scope, Effect::Pure, text, &[barrier.expand, cube.expand]);
        run_if(scope, condition, "mbarrier.arrive.shared::cluster.b64 _, [$1];", &[remote.expand])
    })
}

/// Waits until every unit of the cluster has come here, and the mbarriers that they have set up can be used.
#[cube]
pub fn cluster_sync() {
    intrinsic!(|scope| {
        let text = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;";
        run(scope, Effect::Memory, text, &[])
    })
}

/// Waits until the latest phase of this parity has ended. On a new barrier, parity 1 has.
#[cube]
pub fn mbarrier_wait(barrier: u32, parity: u32) {
    intrinsic!(|scope| {
        let text = "{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra WAIT; }";
        run(scope, Effect::Memory, text, &[barrier.expand, parity.expand])
    })
}

/// Waits at named barrier `id` until two warpgroups have come to it. CubeCL uses number 0.
#[cube]
pub fn warpgroup_pair_sync(id: u32) {
    intrinsic!(|scope| run(scope, Effect::Memory, "bar.sync $0, 256;", &[id.expand]))
}

/// Counts towards [`warpgroup_pair_sync`] without waiting.
#[cube]
pub fn warpgroup_pair_arrive(id: u32) {
    intrinsic!(|scope| run(scope, Effect::Memory, "bar.arrive $0, 256;", &[id.expand]))
}

/// Waits at named barrier `id` until the whole warpgroup has come to it.
#[cube]
pub fn warpgroup_sync(id: u32) {
    intrinsic!(|scope| run(scope, Effect::Memory, "bar.sync $0, 128;", &[id.expand]))
}

/// Waits at named barrier `id` until two warps have come to it. Warps that wait in different branches `are_apart`:
/// `bar.sync` would promise that both run the same instruction.
#[cube]
pub fn warp_pair_sync(id: u32, #[comptime] are_apart: bool) {
    intrinsic!(|scope| {
        let text = if are_apart { "barrier.sync $0, 64;" } else { "bar.sync $0, 64;" };
        run(scope, Effect::Memory, text, &[id.expand])
    })
}

/// Waits for the warp's other lanes, and orders their accesses. An arrival by one then publishes the stores of all.
#[cube]
pub fn warp_sync() {
    intrinsic!(|scope| run(scope, Effect::Memory, "bar.warp.sync 0xffffffff;", &[]))
}

/// Makes this thread's stores to shared memory visible to wgmma and to TMA.
#[cube]
pub fn fence_async() {
    intrinsic!(|scope| run(scope, Effect::Memory, "fence.proxy.async.shared::cta;", &[]))
}

/// Waits until every unit of the cube has come here, and all their copies have arrived.
#[cube]
pub fn cp_async_wait_all() {
    intrinsic!(|scope| run(scope, Effect::Memory, "cp.async.wait_all; bar.sync 0;", &[]))
}

/// Makes a group of the unit's copies since the last group, even of none.
#[cube]
pub fn cp_async_commit() {
    intrinsic!(|scope| run(scope, Effect::Memory, "cp.async.commit_group;", &[]))
}

/// Waits for all the unit's groups of copies but the `pending` latest.
#[cube]
pub fn cp_async_wait(#[comptime] pending: usize) {
    intrinsic!(|scope| run(scope, Effect::Memory, format!("cp.async.wait_group {pending};"), &[]))
}

/// As [`cp_async_wait_all`], but for one warp, and the latest group may still be on its way.
#[cube]
pub fn cp_async_wait_earlier() {
    intrinsic!(|scope| run(scope, Effect::Memory, "cp.async.wait_group 1; bar.warp.sync 0xffffffff;", &[]))
}

/// Waits until every unit of the cube has come here. Copies go on.
#[cube]
pub fn cube_sync() {
    intrinsic!(|scope| run(scope, Effect::Memory, "bar.sync 0;", &[]))
}

/// Adds one to a counter in global memory, or takes it from `last` back to zero, and gives what it held.
/// If it `orders_memory`, what was stored before any earlier such increment can be loaded after this one.
#[cube]
pub fn atomic_increment(counter: u64, last: u32, #[comptime] orders_memory: bool) -> u32 {
    intrinsic!(|scope| {
        let text = format!("atom{}.global.inc.u32 $0, [$1], $2;", if orders_memory { ".acq_rel.gpu" } else { "" });
        evaluate(scope, Effect::Memory, text, &[counter.expand, last.expand])
    })
}
