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
    all_heads: u32,
    section_heads: u32,
    last_section_heads: u32,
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
    multiprocessors: usize,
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
        let multiprocessors = launcher.hardware.multiprocessors;
        Self { tiling, scheduled, batch: problem.batch, heads, tiles, bytes_per_head, multiprocessors }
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
        // Under a causal mask the longest tile is twice the mean. It must not outlast the rest of the last section.
        let likely_tiles = self.cubes() / all_heads;
        let last_section = (2 * self.multiprocessors).div_ceil(likely_tiles).clamp(section, all_heads);
        let [items, tiles, heads, all_heads, section, last_section] =
            [self.items(), self.tiles, self.heads, all_heads, section, last_section]
                .map(|count| u32::try_from(count).expect("there are fewer tiles than rows, which fit in memory"));
        OrderLaunch::new(Schedule::bind(self.scheduled.as_ref()), items, tiles, heads, all_heads, section, last_section)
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

    /// Of item `number`. Sections are laid out from the end, so the first takes the remainder.
    pub fn place(&self, number: u32, #[comptime] tiling: Tiling) -> Place {
        let is_packed = self.is_packed();
        let tiles = if comptime!(is_packed) { self.schedule.entries() } else { self.tiles };
        let from_end = self.all_heads * tiles - 1 - number;
        let in_last = from_end < self.last_section_heads * tiles;
        let between = (from_end / tiles - self.last_section_heads) / self.section_heads;
        let later_heads = select(in_last, 0u32, self.last_section_heads + between * self.section_heads);
        let heads = select(in_last, self.last_section_heads, min(self.section_heads, self.all_heads - later_heads));
        let within = from_end - later_heads * tiles;
        let shorter = within / heads;
        let head = self.all_heads - 1 - later_heads - (within - shorter * heads);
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
