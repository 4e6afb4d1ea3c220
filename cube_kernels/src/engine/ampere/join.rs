//! Joining the results of all warps that have the same rows, without another launch.
//!
//! A *part* is a softmax and its weighted values, stored as a warp's lanes hold them. A cube joins its warps' parts
//! through shared memory, and each warp takes a run of the channels. Cubes that share a tile form a tree: each stores
//! its part and counts itself, and the last of a group joins the group's parts and goes on for all. No cube waits for
//! another, and parts are added in a fixed order, whichever cube comes last.

use super::cached::Walked;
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
/// What a lane may fill with parts that it has asked for at once.
const BURST_REGISTERS: usize = 160;

impl Streams {
    /// Where a warp has its run of the joined channels.
    pub(super) fn joined(self) -> Registers {
        self.tiles.output().result.chunk(0, self.joined_channels() / 2)
    }

    /// The parts that a warp asks for at once. A join is a chain of waits for memory, and little else.
    fn burst(self) -> usize {
        (BURST_REGISTERS / (4 + self.joined().len)).clamp(1, GROUP as usize / 2)
    }

    /// For each part of a burst, the softmax and then the warp's channels.
    fn fetched(self) -> Registers {
        Registers::new("fetched", self.burst() * (4 + self.joined().len))
    }

    fn fetched_quad(self, part: usize, quad: usize) -> Registers {
        self.fetched().chunk(part, 4 + self.joined().len).chunk(quad, 4)
    }
}

/// Each cube that shares its tile has a *place*, and the places of a tile are adjacent.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Join {
    /// One for each place.
    parts: Buffer,
    /// For each place and level, the cubes that have arrived of the group that starts there.
    counters: Buffer,
    /// The places of one key head.
    shares: u32,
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

/// The first of the channels that this unit's warp joins.
#[cube]
pub(super) fn own_channel(#[comptime] streams: Streams) -> u32 {
    UNIT_POS_X / 32 * comptime!(streams.joined_channels() as u32)
}

/// Where a part has this lane's softmax.
#[cube]
fn softmax_in(part: u64) -> u64 {
    part + lane() as u64 * 16
}

/// Where a part has this lane's values of the octet that starts at `channel`.
#[cube]
fn values_in(part: u64, channel: u32) -> u64 {
    softmax_in(part) + (1 + channel / 8) as u64 * QUAD_BYTES
}

#[cube]
fn store_softmax(part: u64, softmax: &Softmax, #[comptime] streams: Streams) {
    let quad = comptime!(streams.fetched_quad(0, 0));
    #[unroll]
    for r in 0..2usize {
        let (max, sum) = softmax.own_share(r);
        ptx::set::<Real>(quad, comptime!(2 * r), max);
        ptx::set::<Real>(quad, comptime!(2 * r + 1), sum);
    }
    ptx::store_quad_anywhere(softmax_in(part), quad);
}

#[cube]
fn store_values(part: u64, channel: u32, #[comptime] values: Registers) {
    let own = values_in(part, channel);
    #[unroll]
    for octet in 0..comptime!(values.len / 4) {
        ptx::store_quad_anywhere(own + comptime!(octet as u64 * QUAD_BYTES), comptime!(values.chunk(octet, 4)));
    }
}

/// Loads part number `slot` of a burst.
#[cube]
fn fetch(part: u64, #[comptime] slot: usize, #[comptime] streams: Streams) {
    ptx::load_quad_anywhere(comptime!(streams.fetched_quad(slot, 0)), softmax_in(part));
    let own = values_in(part, own_channel(streams));
    #[unroll]
    for octet in 0..comptime!(streams.joined().len / 4) {
        let quad = comptime!(streams.fetched_quad(slot, 1 + octet));
        ptx::load_quad_anywhere(quad, own + comptime!(octet as u64 * QUAD_BYTES));
    }
}

#[cube]
fn add_fetched(softmax: &mut Softmax, scale: Scale, #[comptime] slot: usize, #[comptime] streams: Streams) {
    let (joined, other) = (comptime!(streams.joined()), comptime!(streams.fetched_quad(slot, 0)));
    let mut factors = Array::<Real>::new(2usize);
    #[unroll]
    for r in 0..2usize {
        let share = (ptx::get::<Real>(other, comptime!(2 * r)), ptx::get::<Real>(other, comptime!(2 * r + 1)));
        factors[r] = softmax.absorb::<Warp>(r, share, scale);
    }
    ptx::scale_rows(joined, &softmax.correction, 2usize);
    #[unroll]
    for i in 0..joined.len {
        let value = ptx::get::<Real>(comptime!(streams.fetched_quad(slot, 1 + i / 4)), comptime!(i % 4));
        ptx::set::<Real>(joined, i, fma(value, factors[comptime!(i / 2 % 2)], ptx::get::<Real>(joined, i)));
    }
}

/// Replaces the warp's result with its channels of the join of `count` parts, which lie `spacing` bytes apart.
#[cube]
fn gather(first: u64, spacing: u64, count: u32, softmax: &mut Softmax, scale: Scale, #[comptime] streams: Streams) {
    let burst = comptime!(streams.burst());
    softmax.clear();
    ptx::clear(comptime!(streams.joined()));
    for done in range_stepped(0u32, count, comptime!(burst as u32)) {
        #[unroll]
        for slot in 0..burst {
            if done + comptime!(slot as u32) < count {
                fetch(first + (done + comptime!(slot as u32)) as u64 * spacing, slot, streams);
            }
        }
        #[unroll]
        for slot in 0..burst {
            if done + comptime!(slot as u32) < count {
                add_fetched(softmax, scale, slot, streams);
            }
        }
    }
}

/// Each warp leaves its part in its own buffers, which it is done with.
#[cube]
fn join_warps(arena: u32, softmax: &mut Softmax, scale: Scale, #[comptime] streams: Streams) {
    let (first, spacing) = (ptx::anywhere(arena), comptime!(streams.warp_bytes() as u64));
    let own = first + (UNIT_POS_X / 32) as u64 * spacing;
    store_softmax(own, &*softmax, streams);
    store_values(own, 0u32, comptime!(streams.tiles.output().result));
    ptx::meet();
    gather(first, spacing, comptime!(streams.warps as u32), softmax, scale, streams);
}

#[cube]
impl Join {
    /// Must come at the start of the kernel.
    pub fn declare(#[comptime] streams: Streams) {
        ptx::declare(comptime!(streams.fetched()));
    }

    /// Counts the cube, which has stored a part. Tells the whole cube if it is the last of `members`.
    fn is_last(&self, arena: u32, counter: u32, members: u32, #[comptime] streams: Streams) -> bool {
        let word = comptime!(streams.fetched().chunk(0, 1));
        ptx::meet();
        if UNIT_POS_X == 0 {
            let earlier = ptx::arrive(ptx::address_of(&self.counters) + counter as u64 * 4, members - 1);
            ptx::set::<u32>(word, 0usize, earlier);
            ptx::store_shared_registers(arena, word);
        }
        ptx::meet();
        ptx::load_shared::<u32>(arena) == members - 1
    }

    /// For the whole cube. Tells one of the tile's cubes that its warps now hold the tile's result.
    pub fn run(
        &self,
        arena: u32,
        walked: &mut Walked,
        entry: Entry,
        key_head: i32,
        #[comptime] streams: Streams,
    ) -> bool {
        let first_place = (entry.share - entry.part) as u32 + key_head as u32 * self.shares;
        // With one query for each head most lanes have no row, and the last cube loads all parts by itself.
        let (has_rows, scale) = (walked.live_rows(entry) > 0, walked.scale);
        let softmax = &mut walked.softmax;
        let (parts, part_bytes) = (ptx::address_of(&self.parts), comptime!(streams.part_bytes() as u64));
        join_warps(arena, softmax, scale, streams);
        // At this level of the tree, the cube has number `own` of `count` parts, which are `spacing` places apart.
        let mut own = entry.part as u32;
        let mut count = entry.parts as u32;
        let mut spacing = 1u32;
        let mut level = 0u32;
        while count > 1 {
            let part = parts + (first_place + own * spacing) as u64 * part_bytes;
            // The part replaces the first of the level below, whose softmax every warp must have read.
            if level > 0 {
                ptx::meet();
            }
            if has_rows {
                if UNIT_POS_X < 32 {
                    store_softmax(part, &*softmax, streams);
                }
                store_values(part, own_channel(streams), comptime!(streams.joined()));
            }
            let first = own / GROUP * GROUP;
            let (group, members) = (first_place + first * spacing, min(count - first, GROUP));
            if !self.is_last(arena, group * LEVELS + level, members, streams) {
                break;
            }
            if has_rows {
                gather(
                    parts + group as u64 * part_bytes,
                    spacing as u64 * part_bytes,
                    members,
                    softmax,
                    scale,
                    streams,
                );
            }
            own /= GROUP;
            count = (count - 1) / GROUP + 1;
            spacing *= GROUP;
            level += 1;
        }
        count == 1
    }
}
