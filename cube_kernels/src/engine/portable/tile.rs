//! The portable engine's loads and products.

use crate::{
    CELL,
    algorithm::Layout,
    blocks::Tiling,
    launch::{Real, Spec, View, real},
    plan::PortablePlan,
};
use cubecl::prelude::*;

/// Dot products are summed in runs of this many channels, which halves their rounding error.
pub(super) const RUN: usize = 8;

#[cube]
fn zeros(#[comptime] len: usize) -> Array<Real> {
    let mut values = Array::<Real>::new(len);
    #[unroll]
    for i in 0..len {
        values[i] = real(0.0);
    }
    values
}

/// A plan, and the direction in which a kernel walks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub plan: PortablePlan,
    pub transposed: bool,
}

impl Shape {
    /// The tables are by cell; a kernel takes a cell's columns a few at a time.
    pub fn tiling(self) -> Tiling {
        Tiling { rows: CELL, columns: CELL, transposed: self.transposed }
    }

    pub fn layout(self) -> Layout {
        Layout {
            rows: self.plan.rows,
            columns: self.plan.columns,
            row_step: 1,
            pair_step: 2,
            transposed: self.transposed,
        }
    }

    /// One cube for each run of rows and each part of the channels of a `[batch, heads, rows, channels]` result.
    pub fn grid(self, name: &'static str, [batch, heads, rows, channels]: [usize; 4]) -> (Spec, GridLaunch) {
        let (runs, parts) = (rows.div_ceil(self.plan.rows_per_cube()), channels.div_ceil(self.plan.width));
        (
            Spec { name, units: self.plan.units, cubes: batch * heads * runs * parts },
            GridLaunch::new(heads, runs, parts),
        )
    }
}

#[derive(CubeType, CubeLaunch)]
pub(super) struct Grid {
    heads: usize,
    runs: usize,
    parts: usize,
}

/// What this unit writes.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Place {
    pub batch: i32,
    pub head: i32,
    /// The row of cells.
    pub tile: i32,
    pub row: i32,
    pub channel: usize,
}

#[cube]
impl Grid {
    pub fn place(&self, #[comptime] plan: PortablePlan) -> Place {
        let run = CUBE_POS / self.parts;
        let head = run / self.runs;
        let first_row = run % self.runs * comptime!(plan.rows_per_cube());
        Place {
            batch: (head / self.heads) as i32,
            head: (head % self.heads) as i32,
            tile: (first_row / CELL) as i32,
            row: (first_row + UNIT_POS as usize * plan.rows) as i32,
            channel: CUBE_POS % self.parts * plan.width,
        }
    }
}

/// A run of rows of one head. Those from `end` on read as zero, whatever the memory holds.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Strip {
    pub batch: i32,
    pub head: i32,
    pub first: i32,
    pub end: i32,
}

#[cube]
impl Strip {
    fn load(&self, view: &View, row: i32, channel: usize) -> Real {
        let mut value = real(0.0);
        if self.first + row < self.end {
            value = view.load(view.offset(self.batch, self.head, self.first + row), channel);
        }
        value
    }
}

/// How many channels of `view` the part that starts at `first` has.
#[cube]
fn part_width(view: &View, first: usize, #[comptime] plan: PortablePlan) -> usize {
    min(max(view.channels, first) - first, plan.width)
}

/// One part of the channels of a unit's rows.
#[derive(CubeType)]
pub(super) struct Held {
    values: Array<Real>,
    #[cube(comptime)]
    plan: PortablePlan,
}

#[cube]
impl Held {
    pub fn zeros(#[comptime] plan: PortablePlan) -> Held {
        let mut values = Array::<Real>::new(comptime!(plan.rows * plan.width));
        for i in 0..comptime!(plan.rows * plan.width) {
            values[i] = real(0.0);
        }
        Held { values, plan }
    }

    /// The first part of some rows, which for most head sizes is the only one.
    pub fn first_part(view: &View, rows: Strip, #[comptime] plan: PortablePlan) -> Held {
        let mut held = Held { values: Array::<Real>::new(comptime!(plan.rows * plan.width)), plan };
        held.load(view, rows, 0usize);
        held
    }

    fn load(&mut self, view: &View, rows: Strip, first_channel: usize) {
        let plan = comptime!(self.plan);
        for channel in 0..part_width(view, first_channel, plan) {
            #[unroll]
            for r in 0..plan.rows {
                self.values[channel * plan.rows + r] = rows.load(view, comptime!(r as i32), first_channel + channel);
            }
        }
    }

    /// Writes the unit's row `r`, times `factor`.
    pub fn store(&self, view: &View, place: Place, #[comptime] r: usize, factor: Real) {
        let offset = view.offset(place.batch, place.head, place.row + comptime!(r as i32));
        for channel in 0..part_width(view, place.channel, self.plan) {
            view.store(offset, place.channel + channel, self.values[channel * self.plan.rows + r] * factor);
        }
    }
}

/// One part of the channels of a few columns, in shared memory. All units use it together.
#[derive(CubeType)]
pub(super) struct Stage {
    values: Shared<[Real]>,
    #[cube(comptime)]
    shape: Shape,
}

#[cube]
impl Stage {
    pub fn new(#[comptime] shape: Shape) -> Stage {
        Stage {
            values: Shared::<[Real]>::new_aligned_slice(comptime!(shape.plan.width * shape.plan.pitch()), 16usize),
            shape,
        }
    }

    fn fill(&mut self, view: &View, columns: Strip, first_channel: usize) {
        let plan = comptime!(self.shape.plan);
        sync_cube();
        for channel in range_stepped(UNIT_POS as usize, part_width(view, first_channel, plan), plan.units) {
            for column in 0..plan.columns {
                self.values[channel * comptime!(plan.pitch()) + column] =
                    columns.load(view, column as i32, first_channel + channel);
            }
        }
        sync_cube();
    }

    /// The dot products of the unit's rows with some columns.
    pub fn products(
        &mut self,
        held: &mut Held,
        row_view: &View,
        rows: Strip,
        column_view: &View,
        columns: Strip,
    ) -> Array<Real> {
        let (plan, layout) = (comptime!(self.shape.plan), comptime!(self.shape.layout()));
        let mut sums = zeros(comptime!(layout.len()));
        for part in range_stepped(0usize, row_view.channels, plan.width) {
            if row_view.channels > plan.width {
                held.load(row_view, rows, part);
            }
            self.fill(column_view, columns, part);
            let channels = part_width(row_view, part, plan);
            for run in range_stepped(0usize, channels, RUN) {
                let mut partial = zeros(comptime!(layout.len()));
                for channel in run..min(run + RUN, channels) {
                    #[unroll]
                    for r in 0..plan.rows {
                        let own = held.values[channel * plan.rows + r];
                        #[unroll]
                        for c in 0..plan.columns {
                            let other = self.values[channel * comptime!(plan.pitch()) + c];
                            partial[comptime!(layout.index(r, c))] += own * other;
                        }
                    }
                }
                #[unroll]
                for i in 0..comptime!(layout.len()) {
                    sums[i] += partial[i];
                }
            }
        }
        sums
    }

    /// Multiplies each row of `sums` by its factor, and adds the columns with the row's `weights`.
    pub fn accumulate(
        &mut self,
        sums: &mut Held,
        factors: &Array<Real>,
        weights: &Array<Real>,
        view: &View,
        columns: Strip,
        first_channel: usize,
    ) {
        let (plan, layout) = (comptime!(self.shape.plan), comptime!(self.shape.layout()));
        self.fill(view, columns, first_channel);
        for channel in 0..part_width(view, first_channel, plan) {
            #[unroll]
            for r in 0..plan.rows {
                // Summed apart from the long-running total, which would round each term away.
                let mut sum = real(0.0);
                #[unroll]
                for c in 0..plan.columns {
                    sum += weights[comptime!(layout.index(r, c))] * self.values[channel * comptime!(plan.pitch()) + c];
                }
                let at = channel * plan.rows + r;
                sums.values[at] = sums.values[at] * factors[r] + sum;
            }
        }
    }
}
