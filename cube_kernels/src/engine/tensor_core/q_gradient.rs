//! What the engines' last backward launches have in common: they turn f32 sums into the gradient of q.

use crate::{
    DeviceTensor, Problem,
    launch::{Binding, Buffer, Real, View},
};
use cubecl::prelude::*;

/// The arguments of a kernel that has one cube for each block of sums.
#[derive(CubeType, CubeLaunch)]
pub struct Finish {
    pub sums: Buffer,
    gradient: View,
    scale: InputScalar,
    heads: u32,
    /// Of one head.
    blocks: u32,
    queries: u32,
}

impl Finish {
    pub fn bind(problem: &Problem, sums: &DeviceTensor, blocks: usize, gradient: &DeviceTensor) -> FinishLaunch {
        FinishLaunch::new(
            Binding::read(sums),
            View::write(gradient),
            InputScalar::new(problem.scale, problem.real()),
            problem.heads as u32,
            blocks as u32,
            problem.queries as u32,
        )
    }
}

#[cube]
impl Finish {
    /// Scales and stores an octet of row `row` of this cube's block of `rows` queries.
    pub fn store(&self, row: u32, #[comptime] rows: usize, channel: u32, sums: &Sequence<Real>) {
        let matrix = CUBE_POS_X / self.blocks;
        let query = CUBE_POS_X % self.blocks * comptime!(rows as u32) + row;
        let mut values = Sequence::<Real>::new();
        #[unroll]
        for i in 0..sums.len() {
            values.push(sums[i] * self.scale.get::<Real>());
        }
        let address =
            self.gradient.address((matrix / self.heads) as i32, (matrix % self.heads) as i32, query as i32, channel);
        self.gradient.store_octet(query < self.queries && self.gradient.has(channel), address, &values);
    }
}
