//! The shape of the portable kernels.

use crate::{
    geometry::{CELL, Tiling},
    problem::{Hardware, Problem},
    schedule::Pace,
    tile::Fragment,
};

/// The shape of the portable kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PortablePlan {
    /// Units in a cube.
    pub units: usize,
    /// Rows that one unit owns. A cube's rows divide a [`CELL`].
    pub rows: usize,
    /// Columns that are staged at a time.
    pub columns: usize,
    /// Channels that are held at a time. Wider heads are read in several parts and written by
    /// several cubes.
    pub width: usize,
    /// The bytes of one staged value.
    value_bytes: usize,
    /// For a cache, each unit holds one slot of a tile that packs GQA.
    packs_gqa: bool,
}

impl PortablePlan {
    pub fn new(problem: &Problem, hardware: &Hardware) -> Self {
        let width = problem.widest_head().next_power_of_two().clamp(64, 128);
        // A head of several parts loads its rows anew for each few columns.
        let (rows, columns) =
            if hardware.is_cpu { (2, 4) } else { (1, if problem.widest_head() > 2 * width { 32 } else { 8 }) };
        let columns = problem.fixed_step().map_or(columns, |most| most.min(columns));
        let (value_bytes, packs_gqa) = (problem.real().size(), problem.is_cached());
        let mut plan =
            Self { units: hardware.units_per_cube(CELL / rows), rows, columns, width, value_bytes, packs_gqa };
        while plan.width > 1 && plan.shared_bytes() > hardware.shared_memory {
            plan.width /= 2;
        }
        plan
    }

    /// Not every runtime says how many multiprocessors it has, and these kernels' cubes are small.
    pub(super) fn pace(hardware: &Hardware) -> Pace {
        Pace { cubes: (4 * hardware.multiprocessors).max(32), step: 50.0 }
    }

    /// From one channel of the staged columns to the next; the padding spreads them over banks.
    pub fn pitch(&self) -> usize {
        self.columns + 4
    }

    pub fn shared_bytes(&self) -> usize {
        self.width * self.pitch() * self.value_bytes
    }

    pub fn rows_per_cube(&self) -> usize {
        self.units * self.rows
    }
}

/// One of the kernels of a plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub plan: PortablePlan,
    /// Rows are keys.
    pub transposed: bool,
}

impl Shape {
    /// A step is a cell, as in the block lists. A kernel takes its columns a few at a time.
    pub fn tiling(self) -> Tiling {
        let (plan, cells) = (self.plan, Tiling::new(CELL, CELL, self.transposed));
        if plan.packs_gqa {
            Tiling { rows: plan.rows_per_cube(), slot_queries: Some(plan.rows), is_split: true, ..cells }
        } else {
            cells
        }
    }

    pub fn fragment(self) -> Fragment {
        Fragment::dense(self.plan.rows, self.plan.columns, self.transposed)
    }
}
