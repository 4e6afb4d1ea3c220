//! Joining the results of all warps that have the same rows, without another launch.
//!
//! A *part* is a warp's softmax and weighted values, stored as its lanes hold them. A cube joins its warps' parts
//! in shared memory. Cubes that share a tile form a tree: each stores its part and counts itself, and the last of a
//! group joins the group's parts and goes on for all. No cube waits for another, and parts are added in a fixed
//! order, whichever cube comes last.

use crate::{
    DeviceTensor,
    algorithm::{Scale, Softmax},
    engine::tensor_core::{
        lanes::{Warp, lane},
        ptx::{self, Registers},
    },
    launch::{Binding, Buffer, Launcher, Real},
    plan::Streams,
    sequences::{Entry, Scheduled},
};
use cubecl::prelude::*;

/// The cubes in a group of the tree.
const GROUP: u32 = 16;
const LEVELS: u32 = 3;
/// Four registers of each lane.
const QUAD_BYTES: u64 = 32 * 16;

fn quad() -> Registers {
    Registers::new("quad", 4)
}

/// Each cube that shares its tile has a *place*, and the places of a tile are adjacent.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Join {
    /// One for each place.
    parts: Buffer,
    /// For each place and level, the cubes that have arrived of the group that starts there.
    counters: Buffer,
    /// The places of one key head.
    pub shares: u32,
}

impl Join {
    pub const MOST_PARTS: usize = GROUP.pow(LEVELS) as usize;

    pub fn counters(places: usize) -> usize {
        places * LEVELS as usize
    }

    /// `places` holds the key heads, and the places of each.
    pub fn bind(launcher: &Launcher<'_>, scheduled: &Scheduled, places: [usize; 2], streams: Streams) -> JoinLaunch {
        let parts =
            DeviceTensor::empty(launcher.client, &[places[0], places[1], streams.part_bytes() / 4], launcher.real);
        JoinLaunch::new(Binding::write(&parts), scheduled.counters(), places[1] as u32)
    }
}

#[cube]
fn store_part(address: u64, softmax: &Softmax, #[comptime] output: Registers) {
    let own = address + lane() as u64 * 16;
    #[unroll]
    for r in 0..2usize {
        let (max, sum) = softmax.own_share(r);
        ptx::set::<Real>(comptime!(quad()), comptime!(2 * r), max);
        ptx::set::<Real>(comptime!(quad()), comptime!(2 * r + 1), sum);
    }
    ptx::store_quad_anywhere(own, comptime!(quad()));
    #[unroll]
    for octet in 0..comptime!(output.len / 4) {
        ptx::store_quad_anywhere(own + comptime!((octet as u64 + 1) * QUAD_BYTES), comptime!(output.chunk(octet, 4)));
    }
}

#[cube]
fn add_part(address: u64, softmax: &mut Softmax, scale: Scale, #[comptime] output: Registers) {
    let (own, other) = (address + lane() as u64 * 16, comptime!(quad()));
    let mut factors = Array::<Real>::new(2usize);
    ptx::load_quad_anywhere(other, own);
    #[unroll]
    for r in 0..2usize {
        let share = (ptx::get::<Real>(other, comptime!(2 * r)), ptx::get::<Real>(other, comptime!(2 * r + 1)));
        factors[r] = softmax.absorb::<Warp>(r, share, scale);
    }
    ptx::scale_rows(output, &softmax.correction, 2usize);
    #[unroll]
    for octet in 0..comptime!(output.len / 4) {
        ptx::load_quad_anywhere(other, own + comptime!((octet as u64 + 1) * QUAD_BYTES));
        #[unroll]
        for i in 0..4usize {
            let index = comptime!(4 * octet + i);
            let sum = fma(ptx::get::<Real>(other, i), factors[comptime!(i / 2)], ptx::get::<Real>(output, index));
            ptx::set::<Real>(output, index, sum);
        }
    }
}

/// Gathers the cube's parts in its first warp. The others leave theirs in their own buffers, which they are done with.
#[cube]
fn join_warps(arena: u32, softmax: &mut Softmax, scale: Scale, #[comptime] streams: Streams) {
    let (output, warp_bytes) = (comptime!(streams.tiles.output().result), comptime!(streams.warp_bytes() as u32));
    if UNIT_POS_X >= 32 {
        store_part(ptx::anywhere(arena + UNIT_POS_X / 32 * warp_bytes), &*softmax, output);
    }
    ptx::meet();
    if UNIT_POS_X < 32 {
        for warp in 1..comptime!(streams.warps as u32).runtime() {
            add_part(ptx::anywhere(arena + warp * warp_bytes), softmax, scale, output);
        }
    }
}

#[cube]
impl Join {
    /// Must come at the start of the kernel.
    pub fn declare() {
        ptx::declare(comptime!(quad()));
    }

    fn part(&self, place: u32, #[comptime] streams: Streams) -> u64 {
        ptx::address_of(&self.parts) + place as u64 * comptime!(streams.part_bytes() as u64)
    }

    /// Counts the cube, whose first warp has stored a part. Tells the whole cube if it is the last of `members`.
    fn is_last(&self, arena: u32, counter: u32, members: u32) -> bool {
        if UNIT_POS_X < 32 {
            ptx::warp_sync();
            if lane() == 0 {
                let earlier = ptx::arrive(ptx::address_of(&self.counters) + counter as u64 * 4, members - 1);
                ptx::set::<u32>(comptime!(quad()), 0usize, earlier);
                ptx::store_shared_registers(arena, comptime!(quad().chunk(0, 1)));
            }
        }
        ptx::meet();
        ptx::load_shared::<u32>(arena) == members - 1
    }

    /// For the whole cube. Tells one warp among all of the tile's cubes that it now holds the tile's result.
    pub fn run(
        &self,
        arena: u32,
        softmax: &mut Softmax,
        scale: Scale,
        entry: Entry,
        first_place: u32,
        #[comptime] streams: Streams,
    ) -> bool {
        let output = comptime!(streams.tiles.output().result);
        // At this level of the tree, the cube has number `own` of `count` parts, which are `spacing` places apart.
        let mut own = entry.part as u32;
        let mut count = entry.parts as u32;
        let mut spacing = 1u32;
        let mut level = 0u32;
        loop {
            join_warps(arena, softmax, scale, streams);
            if count == 1 {
                break;
            }
            if UNIT_POS_X < 32 {
                store_part(self.part(first_place + own * spacing, streams), &*softmax, output);
            }
            let first = own / GROUP * GROUP;
            let (group, members) = (first_place + first * spacing, min(count - first, GROUP));
            if !self.is_last(arena, group * LEVELS + level, members) {
                break;
            }
            softmax.clear();
            ptx::clear(output);
            for member in range_stepped(UNIT_POS_X / 32, members, comptime!(streams.warps as u32)) {
                add_part(self.part(group + member * spacing, streams), softmax, scale, output);
            }
            own /= GROUP;
            count = (count - 1) / GROUP + 1;
            spacing *= GROUP;
            level += 1;
        }
        count == 1 && UNIT_POS_X < 32
    }
}
