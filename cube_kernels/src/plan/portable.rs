//! The shape of the portable kernels.

use super::Hardware;
use crate::{CELL, Problem};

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
}

impl PortablePlan {
    pub(super) fn new(problem: &Problem, hardware: &Hardware) -> Self {
        let (rows, columns) = if hardware.is_cpu { (2, 4) } else { (1, 8) };
        let width = problem.widest_head().next_power_of_two().clamp(64, 128);
        let value_bytes = problem.real().size();
        let mut plan = Self { units: hardware.units_per_cube(CELL / rows), rows, columns, width, value_bytes };
        while plan.width > 1 && plan.shared_bytes() > hardware.shared_memory {
            plan.width /= 2;
        }
        plan
    }

    /// From one channel of the staged columns to the next; the padding spreads them over banks.
    pub(crate) fn pitch(&self) -> usize {
        self.columns + 4
    }

    pub(super) fn shared_bytes(&self) -> usize {
        self.width * self.pitch() * self.value_bytes
    }

    pub(crate) fn rows_per_cube(&self) -> usize {
        self.units * self.rows
    }
}
