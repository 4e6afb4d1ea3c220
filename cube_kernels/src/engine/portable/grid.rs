//! Sharing a result out among cubes: each takes a run of rows and a part of the channels.

use super::tile::Shape;
use crate::{
    CELL,
    algorithm::{Item, Segment, Task},
    launch::Spec,
    plan::PortablePlan,
    sequences::{Schedule, Scheduled},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Grid {
    schedule: Schedule,
    heads: usize,
    /// Of one head in a dense call, and of one entry in a pack.
    runs: usize,
    parts: usize,
}

impl Shape {
    /// For a `[batch, heads, rows, channels]` result. A pack is `scheduled`.
    pub fn grid(
        self,
        name: &'static str,
        [batch, heads, rows, channels]: [usize; 4],
        scheduled: Option<&Scheduled>,
    ) -> (Spec, GridLaunch) {
        let (pieces, rows) = scheduled.map_or((batch, rows), |scheduled| (scheduled.likely_entries, CELL));
        let (runs, parts) = (rows.div_ceil(self.plan.rows_per_cube()), channels.div_ceil(self.plan.width));
        (
            Spec { name, units: self.plan.units, cubes: pieces * heads * runs * parts },
            GridLaunch::new(Schedule::bind(scheduled), heads, runs, parts),
        )
    }
}

/// What a unit writes.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Place {
    /// Its tile is a row of cells.
    pub item: Item,
    /// The first row of its cube.
    pub first_row: i32,
    pub row: i32,
    pub channel: usize,
}

#[cube]
impl Grid {
    pub fn places(&self, task: &Task) -> usize {
        let is_packed = self.schedule.is_bound();
        let pieces = if comptime!(is_packed) { self.schedule.entries() as usize } else { task.batch as usize };
        pieces * self.heads * self.runs * self.parts
    }

    pub fn place(&self, task: &Task, number: usize, #[comptime] plan: PortablePlan) -> Place {
        let run = number / self.parts;
        let (piece, head) = (run / self.runs / self.heads, (run / self.runs % self.heads) as i32);
        let skipped = (run % self.runs * comptime!(plan.rows_per_cube())) as i32;
        let (is_packed, channel) = (self.schedule.is_bound(), number % self.parts * plan.width);
        if comptime!(is_packed) {
            let entry = self.schedule.entry(task, piece as u32);
            Place::new(entry.segment, head, entry.tile * comptime!(CELL as i32) + skipped, channel, plan)
        } else {
            Place::new(Segment::dense(task, piece as i32), head, skipped, channel, plan)
        }
    }
}

#[cube]
impl Place {
    fn new(segment: Segment, head: i32, first_row: i32, channel: usize, #[comptime] plan: PortablePlan) -> Place {
        Place {
            item: Item { segment, head, tile: first_row / comptime!(CELL as i32) },
            first_row,
            row: first_row + UNIT_POS as i32 * comptime!(plan.rows as i32),
            channel,
        }
    }
}
