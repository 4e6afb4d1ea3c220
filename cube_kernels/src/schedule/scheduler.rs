//! The tile scheduler: from the number of a work item to the item.
//!
//! Heads are taken one by one, so that the cubes at work stream through the same keys. Only the last few are taken
//! together, with the tiles that a causal mask makes longest first, so that a launch ends on short ones. Tiles that
//! pack GQA are taken in the order of the work list, each for all key heads.

use super::{
    cache::ScheduleCache,
    item::WorkItem,
    work_list::{Schedule, Splitting, WorkList},
};
use crate::{
    geometry::{Job, KernelParams, Tiling},
    problem::Band,
};
use cubecl::prelude::*;

/// What the last heads may stream through: about half of an H100's L2 cache, which keeps a copy of shared data in
/// each of its halves.
const LAST_HEADS_BYTES: usize = 24 << 20;

#[derive(CubeType, CubeLaunch)]
pub struct Scheduler {
    /// If it is bound, the tiles are its entries, and the next two counts do not apply.
    pub list: WorkList,
    items: u32,
    tiles: u32,
    pub heads: u32,
    /// Of all batch entries.
    all_heads: u32,
    last_heads: u32,
}

/// Which item a number stands for.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct TileCoord {
    pub batch: u32,
    pub head: u32,
    /// An entry of the work list, if there is one.
    pub tile: u32,
}

/// The work items of one launch: the host side of a [`Scheduler`].
pub struct Work {
    pub tiling: Tiling,
    /// `None` for a dense call.
    pub schedule: Option<Schedule>,
    batch: usize,
    heads: usize,
    tiles: usize,
    /// Whether all items have the same steps.
    pub is_even: bool,
}

impl Work {
    /// A dense call has no `schedules`.
    pub fn new(job: Job<'_>, schedules: Option<&ScheduleCache>, tiling: Tiling, splitting: Splitting) -> Self {
        let Job { problem, rule, .. } = job;
        let heads = if tiling.transposed || tiling.packs_gqa() { problem.key_heads } else { problem.heads };
        let schedule = schedules.map(|schedules| schedules.get(job, tiling, splitting));
        let tiles = schedule.as_ref().map_or(tiling.counts(problem).0, Schedule::most_entries);
        let is_even = schedule.is_none() && problem.band == Band::ALL && rule.keep.or(rule.key_limit).is_none();
        Self { tiling, schedule, batch: problem.batch, heads, tiles, is_even }
    }

    /// The most items that there can be.
    pub fn items(&self) -> usize {
        self.batch * self.heads * self.tiles
    }

    /// For a kernel whose cubes each take one item, or a few in a pack.
    pub fn cubes(&self) -> usize {
        self.schedule.as_ref().map_or(self.items(), |schedule| self.heads * schedule.likely_entries)
    }

    /// `column_bytes` is what the kernel reads and adds to for each of its columns.
    pub fn scheduler(&self, job: Job<'_>, column_bytes: usize) -> SchedulerLaunch {
        let (problem, all_heads) = (job.problem, self.batch * self.heads);
        let bytes_per_head = match self.tiling.transposed {
            true => problem.queries * column_bytes * problem.group(),
            false => (problem.keys * column_bytes).div_ceil(problem.group()),
        };
        // Under a causal mask the longest tile is twice the mean. It must not outlast the rest of the last heads.
        let outlasting = (2 * job.launcher.hardware.multiprocessors).div_ceil((self.cubes() / all_heads).max(1));
        let last_heads = if self.is_even { 1 } else { outlasting.max(LAST_HEADS_BYTES / bytes_per_head.max(1)) };
        let [items, tiles, heads, all_heads, last_heads] =
            [self.items(), self.tiles, self.heads, all_heads, last_heads.min(all_heads)]
                .map(|count| u32::try_from(count).expect("there are fewer tiles than rows, which fit in memory"));
        SchedulerLaunch { list: WorkList::bind(self.schedule.as_ref()), items, tiles, heads, all_heads, last_heads }
    }
}

#[cube]
impl Scheduler {
    /// The number of items.
    pub fn count(&self) -> u32 {
        if self.list.words.is_bound() { self.list.entries() * self.heads } else { self.items }
    }

    /// The order of the items, from 0 to their [count](Self::count).
    pub fn locate(&self, number: u32, #[comptime] tiling: Tiling) -> TileCoord {
        if comptime!(tiling.packs_gqa()) {
            TileCoord { batch: 0u32, tile: number / self.heads, head: number % self.heads }
        } else {
            let tiles = if self.list.words.is_bound() { self.list.entries() } else { self.tiles };
            let from_end = self.all_heads * tiles - 1 - number;
            let is_among_last = from_end < self.last_heads * tiles;
            let period = select(is_among_last, self.last_heads, tiles);
            let (slow, fast) = (from_end / period, from_end % period);
            let head = self.all_heads - 1 - select(is_among_last, fast, slow);
            let shorter = select(is_among_last, slow, fast);
            let tile = if comptime!(tiling.transposed) { tiles - 1 - shorter } else { shorter };
            TileCoord { batch: head / self.heads, head: head % self.heads, tile }
        }
    }

    /// Whether there is such an item. A varlen launch has cubes for the most entries that its list could have.
    pub fn has(&self, coord: TileCoord) -> bool {
        if self.list.words.is_bound() { coord.tile < self.list.entries() } else { true.runtime() }
    }

    pub fn item(&self, params: &KernelParams, coord: TileCoord) -> WorkItem {
        if comptime!(params.source.is_varlen()) {
            self.list.item(params, coord.tile, coord.head as i32)
        } else {
            WorkItem::whole(params.dense(coord.batch as i32), coord.head as i32, coord.tile as i32)
        }
    }
}
