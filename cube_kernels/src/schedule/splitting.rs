//! Splitting the steps of tiles among cubes, where whole tiles would leave much of the device idle.
//!
//! The estimates are in microseconds on an H100. Other cards are slower at everything, so the choices carry over.

use crate::{
    geometry::Tiling,
    problem::{Arrangement, Lengths, Problem},
};

/// Loading a tile's rows and storing its results.
const ITEM_TIME: f64 = 2.0;
/// The launch that merges partial results.
const MERGE_TIME: f64 = 3.0;
/// The bytes of partial results that a device writes and reads again in a microsecond.
const PARTIAL_BYTES: f64 = 2e6;
/// What each split adds to the merge, however small its result.
const SPLIT_TIME: f64 = 0.01;
/// The estimates are rough, so splitting must promise to take no more than this share of the time.
const LEAST_GAIN: f64 = 0.95;
/// With more waves than this, the last one is a small part of the whole.
const MOST_WAVES: usize = 6;
/// The most entries that a work list is asked for.
pub const MOST_WANTED: usize = 1 << 12;

/// How the tiles of a launch are split.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Splitting {
    /// Each into so many.
    Even(usize),
    /// By the work list, each according to its keys.
    Listed {
        /// The entries that would fill the device. There are no more partial results than this.
        wanted: usize,
        /// A tile with fewer steps stays whole.
        fewest_steps: usize,
        /// The floats of [`Schedule::workspace`].
        workspace: usize,
    },
}

impl Splitting {
    pub const NONE: Self = Self::Even(1);
}

/// How fast a device runs a kernel.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// The cubes that it runs at once.
    pub cubes: usize,
    /// The time of one step.
    pub step: f64,
}

/// What the host can tell of the work of one launch.
#[derive(Debug, Clone, Copy)]
pub struct Workload<'a> {
    problem: &'a Problem,
    tiling: Tiling,
    pace: Pace,
    /// Of all sequences and heads.
    tiles: usize,
    /// The query heads that a tile goes through.
    heads: usize,
    /// For one of those heads.
    mean_steps: f64,
    longest_steps: usize,
    /// Of all results, in f32.
    result_bytes: f64,
}

impl<'a> Workload<'a> {
    pub fn of(problem: &'a Problem, tiling: Tiling, pace: Pace) -> Self {
        let Lengths { sequences, queries, keys } = problem.typical();
        let ((rows, columns), (lowest, highest)) = (tiling.orient(queries, keys), problem.band.bounds(queries, keys));
        let (lowest, highest) = if tiling.transposed { (-highest, -lowest) } else { (lowest, highest) };
        let steps_from = |row: usize| {
            let first = (row as i64 + i64::from(lowest)).max(0);
            let end = (rows.min(row + tiling.rows) as i64 + i64::from(highest)).min(columns as i64);
            ((end - first).max(0) as usize).div_ceil(tiling.columns)
        };
        let [first, middle, last] = [0, 1, 2].map(|half| steps_from(rows.saturating_sub(tiling.rows) * half / 2));
        let (of_queries, of_keys) =
            (problem.heads * problem.value_size, problem.key_heads * (problem.head_size + problem.value_size));
        // Some sequences of a pack are likely to be well over its mean. A forward kernel's work list sees to those itself.
        let is_uneven = matches!(problem.arrangement, Arrangement::Packed(_)) && sequences > 1 && tiling.transposed;
        Self {
            problem,
            tiling,
            pace,
            tiles: sequences * tiling.heads(problem) * tiling.tiles(problem, queries, keys),
            heads: if tiling.transposed { problem.group() } else { 1 },
            mean_steps: (first + 2 * middle + last) as f64 / 4.0,
            longest_steps: first.max(middle).max(last) * if is_uneven { 3 } else { 2 } / 2,
            result_bytes: 4.0 * (sequences * rows) as f64 * tiling.orient(of_queries, of_keys).0 as f64,
        }
    }

    /// How long the launch takes with so many `splits` of each tile.
    pub fn duration(&self, splits: usize) -> f64 {
        let shares = splits.min(self.heads).max(1);
        let longest = self.heads / shares * self.longest_steps.div_ceil(splits / shares);
        let longest = longest as f64 * self.pace.step + ITEM_TIME;
        let mean = self.heads as f64 * self.mean_steps / splits as f64 * self.pace.step + ITEM_TIME;
        let waves = (self.tiles * splits) as f64 / self.pace.cubes as f64;
        // Items of one length end in whole waves. Others are taken longest first, and end nearly together.
        let is_even = self.mean_steps > 0.8 * self.longest_steps as f64;
        let mainloops = if is_even { waves.ceil() * longest } else { longest.max((waves + 0.5) * mean) };
        mainloops
            + if splits > 1 {
                MERGE_TIME + splits as f64 * (self.result_bytes / PARTIAL_BYTES).max(SPLIT_TIME)
            } else {
                0.0
            }
    }

    /// The splits of each tile with which the launch ends soonest.
    pub fn best_splits(&self) -> usize {
        if self.problem.is_empty() || self.tiles == 0 || self.tiles > MOST_WAVES * self.pace.cubes {
            return 1;
        }
        let most = self.heads * self.longest_steps.max(1);
        let filling = [1, 2, 4, 8, 12, 16].map(|quarters| quarters * self.pace.cubes / 4 / self.tiles);
        let by_heads = [1, 2, 4].map(|each| self.heads / each);
        // All splits have equally many heads, or all heads equally many splits.
        let choices = (2..=4).chain(filling).chain(by_heads).map(|splits| match splits.clamp(1, most) {
            splits if splits > self.heads => splits - splits % self.heads,
            splits => (1..=splits).rfind(|splits| self.heads % splits == 0).unwrap_or(1),
        });
        let whole = (1, LEAST_GAIN * self.duration(1));
        let timed = choices.map(|splits| (splits, self.duration(splits)));
        timed.fold(whole, |best, other| if other.1 < best.1 { other } else { best }).0
    }

    /// For a kernel that [splits](Tiling::is_split).
    pub fn splitting(&self) -> Splitting {
        let (splits, Pace { cubes, step }) = (self.best_splits(), self.pace);
        if self.problem.is_dense() || !self.tiling.packs_gqa() {
            return Splitting::Even(splits);
        }
        let fewest_steps = ((2.0 * (MERGE_TIME + ITEM_TIME) / step) as usize).max(4);
        // That spares a small cache the launch that merges.
        if self.problem.is_cached() && self.longest_steps < fewest_steps {
            return Splitting::NONE;
        }
        // One long sequence among short ones needs splitting, however many tiles there are.
        let items = if splits > 1 { self.tiles * splits } else { 0 };
        let wanted = (items.max(cubes) / self.problem.key_heads).clamp(1, MOST_WANTED);
        Splitting::Listed { wanted, fewest_steps, workspace: 0 }
    }
}
