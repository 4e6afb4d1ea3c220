//! The order in which tiles are taken.
//!
//! Heads are taken one by one, so that the cubes at work stream through the same memory. Only the last few are taken
//! together, with the tiles that a causal mask makes longest first, so that a launch ends on short ones.

use crate::{
    Band,
    algorithm::{Item, Job, Segment, Task},
    blocks::{TileLists, Tiling},
    launch::Launcher,
    sequences::{Schedule, Scheduled},
};
use cubecl::prelude::*;

/// What the last heads may stream through: about half of an H100's L2 cache, which keeps a copy of shared data in
/// each of its halves.
const LAST_HEADS_BYTES: usize = 24 << 20;

#[derive(CubeType, CubeLaunch)]
pub struct Order {
    /// A pack's tiles are those of its schedule, and the next two counts do not apply.
    schedule: Schedule,
    items: u32,
    tiles: u32,
    heads: u32,
    all_heads: u32,
    last_heads: u32,
}

/// Where an item lies.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Place {
    pub batch: u32,
    pub head: u32,
    /// In a pack, an entry of the schedule.
    pub tile: u32,
}

/// The host side of an [`Order`].
pub struct Work {
    tiling: Tiling,
    scheduled: Option<Scheduled>,
    batch: usize,
    heads: usize,
    tiles: usize,
    /// What the tiles of one head all stream through.
    bytes_per_head: usize,
    /// Whether all items have the same steps.
    pub is_even: bool,
    multiprocessors: usize,
}

impl Work {
    /// `column_bytes` is what a kernel reads and adds to for each of its columns.
    pub fn new(launcher: &mut Launcher<'_>, job: Job<'_>, tiling: Tiling, column_bytes: usize) -> Self {
        let (problem, rule) = (&job.call.problem, &job.call.rule);
        let group = problem.heads / problem.key_heads;
        let (heads, bytes_per_head) = match tiling.transposed {
            true => (problem.key_heads, problem.queries * column_bytes * group),
            false => (problem.heads, (problem.keys * column_bytes).div_ceil(group)),
        };
        let scheduled = Scheduled::packed(launcher, job, tiling);
        let tiles = scheduled.as_ref().map_or(tiling.counts(problem).0, Scheduled::most_entries);
        let multiprocessors = launcher.hardware.multiprocessors;
        let is_even = scheduled.is_none() && problem.band == Band::ALL && rule.keep.or(rule.key_limit).is_none();
        Self { is_even, tiling, scheduled, batch: problem.batch, heads, tiles, bytes_per_head, multiprocessors }
    }

    /// The most items that there can be.
    pub fn items(&self) -> usize {
        self.batch * self.heads * self.tiles
    }

    /// For a kernel whose cubes each take one item, or a few in a pack.
    pub fn cubes(&self) -> usize {
        self.scheduled.as_ref().map_or(self.items(), |scheduled| self.heads * scheduled.likely_entries)
    }

    pub fn lists(&self, launcher: &mut Launcher<'_>, job: Job<'_>) -> <TileLists as LaunchArg>::RuntimeArg {
        TileLists::of(launcher, job, self.tiling, self.scheduled.as_ref())
    }

    pub fn order(&self) -> OrderLaunch {
        let all_heads = self.batch * self.heads;
        // Under a causal mask the longest tile is twice the mean. It must not outlast the rest of the last heads.
        let outlasting = (2 * self.multiprocessors).div_ceil(self.cubes() / all_heads);
        let last_heads = if self.is_even { 1 } else { outlasting.max(LAST_HEADS_BYTES / self.bytes_per_head) };
        let [items, tiles, heads, all_heads, last_heads] =
            [self.items(), self.tiles, self.heads, all_heads, last_heads.min(all_heads)]
                .map(|count| u32::try_from(count).expect("there are fewer tiles than rows, which fit in memory"));
        OrderLaunch::new(Schedule::bind(self.scheduled.as_ref()), items, tiles, heads, all_heads, last_heads)
    }
}

#[cube]
impl Order {
    pub fn is_packed(&self) -> comptime_type!(bool) {
        self.schedule.is_bound()
    }

    pub fn items(&self) -> u32 {
        let is_packed = self.is_packed();
        if comptime!(is_packed) { self.schedule.entries() * self.heads } else { self.items }
    }

    /// Of item `number`.
    pub fn place(&self, number: u32, #[comptime] tiling: Tiling) -> Place {
        let is_packed = self.is_packed();
        let tiles = if comptime!(is_packed) { self.schedule.entries() } else { self.tiles };
        let from_end = self.all_heads * tiles - 1 - number;
        let is_among_last = from_end < self.last_heads * tiles;
        let period = select(is_among_last, self.last_heads, tiles);
        let (slow, fast) = (from_end / period, from_end % period);
        let head = self.all_heads - 1 - select(is_among_last, fast, slow);
        let shorter = select(is_among_last, slow, fast);
        let tile = if comptime!(tiling.transposed) { tiles - 1 - shorter } else { shorter };
        Place { batch: head / self.heads, head: head % self.heads, tile }
    }

    pub fn item(&self, task: &Task, place: Place) -> Item {
        let (is_packed, head) = (self.is_packed(), place.head as i32);
        if comptime!(is_packed) {
            let entry = self.schedule.entry(task, place.tile);
            Item { segment: entry.segment, head, tile: entry.tile }
        } else {
            Item { segment: Segment::dense(task, place.batch as i32), head, tile: place.tile as i32 }
        }
    }
}
