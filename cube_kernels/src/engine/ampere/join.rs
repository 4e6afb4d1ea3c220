//! Joining the results of all warps that have the same rows, without another launch.
//!
//! A cube joins its warps' [parts](super::part) through shared memory. Cubes that share a tile form a tree: each stores
//! its part and counts itself, and the last of a group joins the group's parts and goes on for all. No cube waits for
//! another, and parts are added in a fixed order, whichever cube comes last.

use super::{
    cached::Walked,
    part::{GROUP, Group, own_channel, store_part},
    tally::Tally,
};
use crate::{
    algorithm::{Scale, Softmax},
    engine::tensor_core::ptx,
    plan::Streams,
    sequences::{Entry, Workspace},
};
use cubecl::prelude::*;

const LEVELS: u32 = 3;

/// Each cube that shares its tile has a *place*, and the places of a tile are adjacent.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Join {
    /// The places of one key head.
    shares: u32,
    /// The word of the workspace at which the parts start, one for each place.
    first_word: u32,
}

impl Join {
    pub const MOST_PARTS: usize = GROUP.pow(LEVELS) as usize;

    pub fn workspace(places: usize, streams: Streams) -> Workspace {
        // On each level, a group may start at any place. The parts start on a line of the cache.
        let counters = Tally::counters(places * LEVELS as usize).next_multiple_of(32);
        Workspace { counters, words: counters + places * streams.part_bytes() / 4 }
    }

    pub fn bind(workspace: Workspace, shares: usize) -> JoinLaunch {
        JoinLaunch::new(shares as u32, workspace.counters as u32)
    }
}

/// Each warp leaves its part in its own buffers, which it is done with.
#[cube]
fn join_warps(arena: u32, softmax: &mut Softmax, scale: Scale, live: i32, #[comptime] streams: Streams) {
    let (first, spacing) = (ptx::anywhere(arena), comptime!(streams.warp_bytes() as u64).runtime());
    let own = first + (UNIT_POS_X / 32) as u64 * spacing;
    store_part(own, &*softmax, true, live, 0u32, comptime!(streams.tiles.output().result), streams);
    ptx::meet();
    let group = Group { first, spacing, count: comptime!(streams.warps as u32) };
    group.join(softmax, scale, live, streams.warps, streams);
}

#[cube]
impl Join {
    /// Must come at the start of the kernel.
    pub fn declare(#[comptime] streams: Streams) {
        ptx::declare(comptime!(streams.fetched()));
    }

    /// For the whole cube. Tells one of the tile's cubes that its warps now hold the tile's result.
    pub fn run(
        &self,
        tally: &Tally,
        arena: u32,
        walked: &mut Walked,
        entry: Entry,
        key_head: i32,
        #[comptime] streams: Streams,
    ) -> bool {
        let first_place = (entry.share - entry.part) as u32 + key_head as u32 * self.shares;
        let (live, scale) = (walked.live_rows(entry), walked.scale);
        let softmax = &mut walked.softmax;
        let (parts, part_bytes) = (tally.word(self.first_word), comptime!(streams.part_bytes() as u64));
        join_warps(arena, softmax, scale, live, streams);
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
            store_part(
                part,
                &*softmax,
                UNIT_POS_X < 32,
                live,
                own_channel(streams),
                comptime!(streams.joined()),
                streams,
            );
            let first = own / GROUP * GROUP;
            let (place, members) = (first_place + first * spacing, min(count - first, GROUP));
            if !tally.is_last(arena, place * LEVELS + level, members) {
                break;
            }
            let group = Group {
                first: parts + place as u64 * part_bytes,
                spacing: spacing as u64 * part_bytes,
                count: members,
            };
            group.join(softmax, scale, live, comptime!(GROUP as usize), streams);
            own /= GROUP;
            count = (count - 1) / GROUP + 1;
            spacing *= GROUP;
            level += 1;
        }
        count == 1
    }
}
