//! The warpgroups of a cube: their registers, and their named barriers. CubeCL uses barrier 0.

use crate::{geometry::Job, launch::Spec, schedule::Work, tile::ptx};
use cubecl::prelude::*;

/// The first of three barriers for ping-pong. Backward has none, and synchronises its two consumers at this one.
pub const PAIR_BARRIER: u32 = 1;
/// The first of three barriers at which a warpgroup synchronises with itself.
pub const GROUP_BARRIER: u32 = 4;

/// The warps that produce. It takes all of a warpgroup's if it `widens` the codes of an FP8 cache.
pub fn producer_warps(widens: bool) -> usize {
    if widens { 4 } else { 1 }
}

/// Registers for each thread of the producer's warpgroup and of a consumer. Their sum is at most 512.
pub fn register_split(groups: usize, widens: bool) -> (usize, usize) {
    match groups {
        2 if widens => (56, 224),
        2 => (24, 240),
        3 => (32, 160),
        _ => unreachable!("a cube has two or three consumer warpgroups"),
    }
}

/// At most one cube on each multiprocessor. The producer's warpgroup follows the `groups` consumers.
pub fn persistent(job: Job<'_>, work: &Work, name: &'static str, groups: usize) -> Spec {
    Spec { name, units: 128 * (groups + 1), cubes: work.items().min(job.launcher.hardware.multiprocessors) }
}

/// The right to start products goes round the consumers, so that one's softmax falls beside another's products.
/// It protects no memory, and keeps going from item to item.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct PingPong {
    group: u32,
    #[cube(comptime)]
    groups: u32,
    #[cube(comptime)]
    is_used: bool,
}

#[cube]
impl PingPong {
    /// The last warpgroup gives the turn to the first.
    pub fn new(group: u32, #[comptime] groups: usize, #[comptime] is_used: bool) -> PingPong {
        let ping_pong = PingPong { group, groups: comptime!(groups as u32), is_used };
        if group == comptime!(groups as u32 - 1) {
            ping_pong.pass();
        }
        ping_pong
    }

    pub fn wait(&self) {
        if comptime!(self.is_used) {
            ptx::warpgroup_pair_sync(PAIR_BARRIER + self.group);
        }
    }

    pub fn pass(&self) {
        if comptime!(self.is_used) {
            let is_last = self.group == comptime!(self.groups - 1);
            ptx::warpgroup_pair_arrive(select(is_last, PAIR_BARRIER, self.group + comptime!(PAIR_BARRIER + 1)));
        }
    }

    /// The first warpgroup takes the turn back, so that the cube leaves no barrier half arrived.
    pub fn finish(&self) {
        if self.group == 0 {
            self.wait();
        }
    }
}
