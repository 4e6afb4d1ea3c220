//! The tile scheduler: from the number of a work item to the item.
//!
//! Heads are taken one by one, so that the cubes at work stream through the same keys. Only the last few are taken
//! together, with the tiles that a causal mask makes longest first, so that a launch ends on short ones. Tiles that
//! pack GQA are taken in the order of the work list, each for all key heads; a dense call has such a list in name only.
//! The splits of a backward kernel's tiles count as heads.

use super::{
    cache::ScheduleCache,
    item::WorkItem,
    splitting::Splitting,
    work_list::{Schedule, WorkList},
};
use crate::{
    geometry::{Job, KernelParams, Tiling},
    problem::{Band, Bias, Problem},
    rule::Rule,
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
    /// The batch entries, if all take one head before any takes the next, and else zero.
    interleaved_batch: u32,
    /// Of each tile, unless the list has a say.
    splits: u32,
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
    /// Of each tile, unless the schedule has a say.
    pub splits: usize,
    /// Whether all items have the same steps.
    pub is_even: bool,
}

/// Whether all items have the same steps.
pub fn has_even_items(problem: &Problem, rule: &Rule) -> bool {
    problem.is_dense() && problem.band == Band::ALL && rule.keep.or(rule.key_limit).is_none()
}

impl Work {
    /// A dense call has no `schedules`.
    pub fn new(job: Job<'_>, schedules: Option<&ScheduleCache>, tiling: Tiling, splitting: Splitting) -> Self {
        let Job { problem, rule, .. } = job;
        let (heads, splits) = (tiling.heads(problem), if let Splitting::Even(splits) = splitting { splits } else { 1 });
        let schedule = schedules.map(|schedules| schedules.get(job, tiling, splitting));
        let tiles = schedule.as_ref().map_or(tiling.counts(problem).0, Schedule::most_entries);
        Self { tiling, schedule, batch: problem.batch, heads, tiles, splits, is_even: has_even_items(problem, rule) }
    }

    /// The most items that one head can have.
    pub fn entries(&self) -> usize {
        self.batch * self.tiles * self.splits
    }

    /// The most items that there can be.
    pub fn items(&self) -> usize {
        self.heads * self.entries()
    }

    /// The most partial results that one head of a forward kernel can have, or one if it has none.
    pub fn most_partials(&self) -> usize {
        match &self.schedule {
            Some(schedule) => (schedule.partials.len() - 1).max(1),
            None if self.splits > 1 => self.entries(),
            None => 1,
        }
    }

    /// For a kernel whose cubes each take one item, or a few in a pack.
    pub fn cubes(&self) -> usize {
        self.schedule.as_ref().map_or(self.items(), |schedule| self.heads * self.splits * schedule.likely_entries)
    }

    /// `column_bytes` is what the kernel reads and adds to for each of its columns.
    pub fn scheduler(&self, job: Job<'_>, column_bytes: usize) -> SchedulerLaunch {
        let heads = if self.tiling.packs_gqa() { self.heads } else { self.heads * self.splits };
        let (problem, all_heads) = (job.problem, self.batch * heads);
        let bytes_per_head = match self.tiling.transposed {
            true => problem.queries * column_bytes * problem.group() / self.splits,
            false => (problem.keys * column_bytes).div_ceil(problem.group()),
        };
        // Under a causal mask the longest tile is twice the mean. It must not outlast the rest of the last heads.
        let outlasting = (2 * job.launcher.hardware.multiprocessors).div_ceil((self.cubes() / all_heads).max(1));
        let last_heads = if self.is_even { 1 } else { outlasting.max(LAST_HEADS_BYTES / bytes_per_head.max(1)) };
        // A large bias stays in the L2 cache only if the batch entries that share it follow each other.
        let is_large =
            |bias: Bias| problem.heads * problem.queries * problem.keys * bias.dtype.size() > LAST_HEADS_BYTES / 2;
        let interleaved_batch =
            if problem.bias.is_some_and(|bias| bias.is_shared && is_large(bias)) { self.batch } else { 0 };
        let [items, tiles, heads, all_heads, last_heads, interleaved_batch, splits] =
            [self.items(), self.tiles, heads, all_heads, last_heads.min(all_heads), interleaved_batch, self.splits]
                .map(|count| u32::try_from(count).expect("there are fewer tiles than rows, which fit in memory"));
        SchedulerLaunch {
            list: WorkList::bind(self.schedule.as_ref()),
            items,
            tiles,
            heads,
            all_heads,
            last_heads,
            interleaved_batch,
            splits,
        }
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
            let is_interleaved = self.interleaved_batch > 0;
            let inner = select(is_interleaved, self.interleaved_batch, self.heads);
            let (outer, rest) = (head / inner, head % inner);
            TileCoord { batch: select(is_interleaved, rest, outer), head: select(is_interleaved, outer, rest), tile }
        }
    }

    pub fn item(&self, params: &KernelParams, coord: TileCoord, #[comptime] tiling: Tiling) -> WorkItem {
        let (head, splits) = (coord.head as i32, self.splits as i32);
        if comptime!(tiling.is_split && !tiling.packs_gqa()) {
            let (own, split) = ((coord.head / self.splits) as i32, (coord.head % self.splits) as i32);
            let whole = self.listed_or_whole(params, coord, own);
            WorkItem { segment: whole.segment, head: own, tile: whole.tile, split, splits, partial: head, entry: 0u32 }
        } else if comptime!(tiling.packs_gqa() && !params.source.is_varlen()) {
            let (entry, whole) = (coord.tile, coord.tile / self.splits);
            let (segment, tile) =
                (params.dense((whole / self.tiles) as i32), (self.tiles - 1 - whole % self.tiles) as i32);
            WorkItem { segment, head, tile, split: (entry % self.splits) as i32, splits, partial: entry as i32, entry }
        } else {
            self.listed_or_whole(params, coord, head)
        }
    }

    fn listed_or_whole(&self, params: &KernelParams, coord: TileCoord, head: i32) -> WorkItem {
        if comptime!(params.source.is_varlen()) {
            self.list.item(params, coord.tile, head)
        } else {
            WorkItem::whole(params.dense(coord.batch as i32), head, coord.tile as i32)
        }
    }

    /// The [count](Self::count), and item `number` if it lies below that. For a whole warp, which waits for memory once.
    pub fn count_and_item(&self, params: &KernelParams, number: u32, #[comptime] tiling: Tiling) -> (u32, WorkItem) {
        let coord = self.locate(number, tiling);
        if comptime!(params.source.is_varlen()) {
            let (entries, item) = self.list.entries_and_item(params, coord.tile, coord.head as i32);
            (entries * self.heads, item)
        } else {
            (self.items, self.item(params, coord, tiling))
        }
    }
}
