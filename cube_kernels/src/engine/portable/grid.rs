//! Sharing a work item out among cubes: each takes some of its rows and a part of the channels.

use super::plan::{PortablePlan, Shape};
use crate::{
    geometry::{CELL, Job, KernelParams},
    launch::Spec,
    schedule::{Scheduler, Work, WorkItem},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Grid {
    scheduler: Scheduler,
    /// The cubes that share an item's rows, and those that share its channels.
    down: usize,
    across: usize,
}

impl Grid {
    /// For a result that has `rows` and `channels`.
    pub fn bind(
        job: Job<'_>,
        work: &Work,
        name: &'static str,
        plan: PortablePlan,
        [rows, channels]: [usize; 2],
    ) -> (Spec, GridLaunch) {
        let (down, across) = (rows.min(work.tiling.rows).div_ceil(plan.rows_per_cube()), channels.div_ceil(plan.width));
        let scheduler =
            work.scheduler(job, (job.problem.head_size + job.problem.value_size) * job.problem.dtype.size());
        (Spec { name, units: plan.units, cubes: work.cubes() * down * across }, GridLaunch { scheduler, down, across })
    }
}

/// What a unit writes.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Place {
    pub item: WorkItem,
    /// The head of its rows, and the first of them.
    pub head: i32,
    pub row: i32,
    pub channel: usize,
    /// False if all the rows of its cube lie past the sequence.
    pub has_rows: bool,
}

#[cube]
impl Grid {
    pub fn count(&self) -> usize {
        self.scheduler.count() as usize * self.down * self.across
    }

    pub fn place(&self, params: &KernelParams, number: usize, #[comptime] shape: Shape) -> Place {
        let (plan, tiling) = (comptime!(shape.plan), comptime!(shape.tiling()));
        let (block, channel) = (number / self.across, number % self.across * plan.width);
        let item = self.scheduler.item(params, self.scheduler.locate((block / self.down) as u32, tiling), tiling);
        if comptime!(tiling.packs_gqa()) {
            let slot = item.slot(params, UNIT_POS, tiling);
            Place { item, head: slot.head, row: slot.query, channel, has_rows: true }
        } else {
            let first =
                item.tile * comptime!(CELL as i32) + (block % self.down * comptime!(plan.rows_per_cube())) as i32;
            let row = first + UNIT_POS as i32 * comptime!(plan.rows as i32);
            Place { item, head: item.head, row, channel, has_rows: first < item.segment.rows(shape.transposed) }
        }
    }
}
