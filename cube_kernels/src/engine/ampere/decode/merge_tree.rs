//! Merging the results of all warps that have the same rows, without another launch.
//!
//! A cube merges its warps' partial results through shared memory. Cubes that share a tile form a tree: each stores
//! its result and counts itself, and the last of a group merges the group's results and goes on for all. No cube waits
//! for another, and results are added in a fixed order, whichever cube comes last.

use super::partial::{GROUP, Group, merged_channel, store_partial};
use crate::{
    engine::{ampere::tiles::DecodeTiles, tensor_core::Attended},
    geometry::Job,
    launch::{Binding, Buffer, DeviceTensor},
    schedule::{MERGES_PER_MULTIPROCESSOR, WorkCounter, WorkItem},
    tile::{GlobalTile, SharedMemory, ptx},
};
use cubecl::prelude::*;

pub(super) const LEVELS: u32 = 3;

/// The most splits of a tile.
pub(super) const MOST_SPLITS: usize = GROUP.pow(LEVELS) as usize;

/// Each cube that shares its tile has a *place* among the partial results, and the places of a tile are adjacent. On
/// each level, a group may start at any place, and has a counter there.
#[derive(CubeType, CubeLaunch)]
pub(super) struct MergeTree {
    /// Of one key head.
    places: u32,
    partials: Buffer,
}

impl MergeTree {
    /// `partials` has room for the `places` of each key head.
    pub fn bind(Job { launcher, problem, .. }: Job<'_>, places: usize, partials: &DeviceTensor) -> MergeTreeLaunch {
        let merges = places * problem.key_heads * LEVELS as usize;
        assert!(places == 1 || merges <= MERGES_PER_MULTIPROCESSOR * launcher.hardware.multiprocessors);
        MergeTreeLaunch { places: places as u32, partials: Binding::scratch(partials, problem.real()) }
    }
}

/// Each warp leaves its result in its own buffers, which it is done with.
#[cube]
fn merge_warps(shared: SharedMemory, attended: &mut Attended, #[comptime] decode: DecodeTiles) {
    let (first, stride) =
        (ptx::generic_address(shared.word(0u32)), comptime!(decode.layout().0.stride as u64).runtime());
    let group = Group { first, stride, count: comptime!(decode.warps as u32) };
    let o = comptime!(decode.tiles.forward_products().o.result);
    store_partial(group.member(UNIT_POS_X / 32, decode), &*attended, true, 0u32, o);
    // Every warp reads all the results.
    ptx::cube_sync();
    group.merge(attended, decode.warps, decode);
}

#[cube]
impl MergeTree {
    /// For the whole cube. It is true in the one cube of a tile whose warps then hold the tile's result.
    pub fn merge(
        &self,
        counter: &WorkCounter,
        shared: SharedMemory,
        attended: &mut Attended,
        item: WorkItem,
        #[comptime] decode: DecodeTiles,
    ) -> bool {
        let first_place = (item.partial - item.split) as u32 + item.head as u32 * self.places;
        let (partials, layout) = (ptx::address_of(&self.partials), comptime!(decode.partial()));
        merge_warps(shared, attended, decode);
        // At this level of the tree, the cube has number `own` of `count` results, which are `spacing` places apart.
        let mut own = item.split as u32;
        let mut count = item.splits as u32;
        let mut spacing = 1u32;
        let mut level = 0u32;
        while count > 1 {
            let partial = GlobalTile::nth(partials, first_place + own * spacing, layout);
            // The result replaces the first of the level below, whose softmax every warp must have read.
            if level > 0 {
                ptx::cube_sync();
            }
            store_partial(partial, &*attended, UNIT_POS_X < 32, merged_channel(decode), comptime!(decode.merged()));
            let first = own / GROUP * GROUP;
            let (place, members) = (first_place + first * spacing, min(count - first, GROUP));
            if !counter.is_last(shared.word(0u32), place * LEVELS + level, members, comptime!(None)) {
                break;
            }
            let start = GlobalTile::nth(partials, place, layout).address;
            let group =
                Group { first: start, stride: spacing as u64 * comptime!(layout.bytes() as u64), count: members };
            group.merge(attended, comptime!(GROUP as usize), decode);
            own /= GROUP;
            count = (count - 1) / GROUP + 1;
            spacing *= GROUP;
            level += 1;
        }
        count == 1
    }
}
