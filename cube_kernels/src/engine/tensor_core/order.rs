//! The order in which tiles are taken.
//!
//! Heads are taken in sections whose streamed tensors fit the L2 cache together. Within a section
//! the tiles that a causal mask makes longest come first, so that a launch ends on short ones.

use crate::{
    algorithm::{Item, Job, Segment, Task},
    blocks::{TileLists, Tiling},
    launch::Launcher,
    sequences::{Schedule, Scheduled},
};
use cubecl::prelude::*;

/// About half of an H100's L2 cache, which keeps a copy of shared data in each of its halves.
const SECTION_BYTES: usize = 24 << 20;

#[derive(CubeType, CubeLaunch)]
pub struct Order {
    /// A pack's tiles are those of its schedule, and the next two counts do not apply.
    schedule: Schedule,
    items: u32,
    tiles: u32,
    heads: u32,
    section_heads: u32,
    /// The first section takes the remainder: a short last one would leave cubes idle.
    first_section_heads: u32,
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
}

impl Work {
    /// `column_bytes` is what a kernel reads and adds to for each of its columns.
    pub fn new(launcher: &mut Launcher<'_>, job: Job<'_>, tiling: Tiling, column_bytes: usize) -> Self {
        let problem = &job.call.problem;
        let group = problem.heads / problem.key_heads;
        let (heads, bytes_per_head) = match tiling.transposed {
            true => (problem.key_heads, problem.queries * column_bytes * group),
            false => (problem.heads, (problem.keys * column_bytes).div_ceil(group)),
        };
        let scheduled = Scheduled::packed(launcher, job, tiling);
        let tiles = scheduled.as_ref().map_or(tiling.counts(problem).0, Scheduled::most_entries);
        Self { tiling, scheduled, batch: problem.batch, heads, tiles, bytes_per_head }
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
        let section = (SECTION_BYTES / self.bytes_per_head).clamp(1, all_heads);
        let first_section = (all_heads - 1) % section + 1;
        let [items, tiles, heads, section, first_section] =
            [self.items(), self.tiles, self.heads, section, first_section]
                .map(|count| u32::try_from(count).expect("there are fewer tiles than rows, which fit in memory"));
        OrderLaunch::new(Schedule::bind(self.scheduled.as_ref()), items, tiles, heads, section, first_section)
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

    pub fn item(&self, task: &Task, number: u32, #[comptime] tiling: Tiling) -> Item {
        let is_packed = self.is_packed();
        let tiles = if comptime!(is_packed) { self.schedule.entries() } else { self.tiles };
        let first_items = self.first_section_heads * tiles;
        let in_first = number < first_items;
        let heads = select(in_first, self.first_section_heads, self.section_heads);
        let rest = select(in_first, number, number - first_items);
        let line = rest / heads;
        let section = line / tiles;
        let rank = line - section * tiles;
        let head = select(in_first, 0u32, self.first_section_heads) + section * heads + (rest - line * heads);
        let tile = if comptime!(tiling.transposed) { rank } else { tiles - 1 - rank };
        if comptime!(is_packed) {
            let entry = self.schedule.entry(task, tile);
            Item { segment: entry.segment, head: head as i32, tile: entry.tile }
        } else {
            let segment = Segment::dense(task, (head / self.heads) as i32);
            Item { segment, head: (head % self.heads) as i32, tile: tile as i32 }
        }
    }
}
