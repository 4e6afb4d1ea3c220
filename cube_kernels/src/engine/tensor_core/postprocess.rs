//! What the engines' last backward launches have in common: they scale the f32 accumulator and round it into dQ.

use super::split_gradients::{SplitSums, SplitSumsLaunch};
use crate::{
    launch::{Binding, Buffer, DeviceTensor, Real, View},
    problem::Problem,
    tile::{GlobalTile, TileLayout, ptx},
};
use cubecl::prelude::*;

/// The arguments of a kernel that has one cube for each block of the accumulator, and then some for the `sums`.
#[derive(CubeType, CubeLaunch)]
pub struct Postprocess {
    dq_accum: Buffer,
    gradient: View,
    scale: InputScalar,
    heads: u32,
    /// Of one head.
    blocks: u32,
    queries: u32,
    /// Of all heads.
    all_blocks: u32,
    /// Of dK and dV, if their tiles were split.
    sums: ComptimeOption<SplitSums>,
}

impl Postprocess {
    /// For cubes of so many `units`. Also gives the number of cubes.
    pub fn bind(
        problem: &Problem,
        dq_accum: &DeviceTensor,
        [blocks, units]: [usize; 2],
        dq: &DeviceTensor,
        sums: Option<SplitSumsLaunch>,
    ) -> (PostprocessLaunch, usize) {
        let all_blocks = problem.batch * problem.heads * blocks;
        let cubes = all_blocks + sums.as_ref().map_or(0, |sums| sums.units().div_ceil(units));
        let [heads, blocks, queries, all_blocks] =
            [problem.heads, blocks, problem.queries, all_blocks].map(|size| size as u32);
        let (scale, sums) = (InputScalar::new(problem.scale, problem.real()), sums.into());
        let (dq_accum, gradient) = (Binding::read(dq_accum), View::write(dq));
        (PostprocessLaunch { dq_accum, gradient, scale, heads, blocks, queries, all_blocks, sums }, cubes)
    }
}

/// The octet of a query from which a unit's stores are counted.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Corner {
    address: u64,
    query: u32,
    channel: u32,
}

#[cube]
impl Postprocess {
    /// Tells whether this cube has a block. If not, it takes its share of the sums.
    pub fn has_block_or_sums(&self) -> bool {
        #[comptime]
        if let ComptimeOption::Some(sums) = &self.sums {
            SplitSums::declare();
            if CUBE_POS_X >= self.all_blocks {
                sums.add(ABSOLUTE_POS - self.all_blocks as usize * CUBE_DIM as usize);
            }
        }
        CUBE_POS_X < self.all_blocks
    }

    /// This cube's block.
    pub fn block(&self, #[comptime] layout: TileLayout) -> GlobalTile {
        GlobalTile::nth(ptx::address_of(&self.dq_accum), CUBE_POS_X, layout)
    }

    /// For row `row` of this cube's block of `rows` queries.
    pub fn corner(&self, row: u32, #[comptime] rows: usize, channel: u32) -> Corner {
        let matrix = CUBE_POS_X / self.blocks;
        let query = CUBE_POS_X % self.blocks * comptime!(rows as u32) + row;
        let (batch, head) = ((matrix / self.heads) as i32, (matrix % self.heads) as i32);
        Corner { address: self.gradient.address(batch, head, query as i32, channel), query, channel }
    }

    /// Scales and stores the octet that lies `rows` and `channels` past the corner.
    pub fn store(&self, corner: Corner, rows: u32, channels: u32, sums: &Sequence<Real>) {
        let mut values = Sequence::<Real>::new();
        #[unroll]
        for i in 0..sums.len() {
            values.push(sums[i] * self.scale.get::<Real>());
        }
        let size = self.gradient.size();
        let offset = (rows as u64 * self.gradient.row_stride as u64 + channels as u64) * comptime!(size as u64);
        let inside = corner.query + rows < self.queries && self.gradient.has(corner.channel + channels);
        self.gradient.store_octet(inside, corner.address + offset, &values);
    }
}
