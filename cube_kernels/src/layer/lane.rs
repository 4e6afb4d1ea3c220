//! A unit's share of one head of one token, in the kernels that normalise and turn. A layer's norm sees a token as one head.
//!
//! A cube takes a few heads of a token, which share its sines and cosines. The *lanes* of a head each hold some *duos* of
//! its channels: first the pairs that turn, and then the other channels, two by two. There are no plane operations, so it
//! runs on any runtime.

use crate::launch::{DeviceTensor, Real, View, ViewLaunch, real};
use cubecl::prelude::*;

/// How a cube takes the heads of one tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct HeadShape {
    pub size: usize,
    /// That turn.
    pub pairs: usize,
    pub is_interleaved: bool,
    /// Of one head.
    pub lanes: usize,
    /// Of one cube.
    pub heads: usize,
}

impl HeadShape {
    /// The duos of a lane.
    fn rounds(self) -> usize {
        self.size.div_ceil(2 * self.lanes)
    }

    pub fn values(self) -> usize {
        2 * self.rounds()
    }

    /// A GPU has all a lane's loads in flight at once. On a CPU one lane has the whole head.
    pub fn unrolls(self) -> bool {
        self.lanes > 1
    }
}

/// One row of a tensor, which may lie outside it.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct HeadRow {
    pub offset: usize,
    pub exists: bool,
}

#[derive(CubeType)]
pub(super) struct HeadLane {
    /// The cosine and the sine of each pair.
    waves: Shared<[Real]>,
    sums: Shared<[Real]>,
    #[cube(comptime)]
    pub shape: HeadShape,
}

#[cube]
impl HeadLane {
    pub fn new(#[comptime] shape: HeadShape) -> HeadLane {
        let waves = Shared::<[Real]>::new_slice(comptime!(2 * shape.pairs.max(1)));
        HeadLane { waves, sums: Shared::<[Real]>::new_slice(comptime!(shape.lanes * shape.heads)), shape }
    }

    fn duo(&self, round: usize) -> usize {
        round * self.shape.lanes + UNIT_POS as usize % self.shape.lanes
    }

    /// The channel of the lane's value `i`, which may lie past the head.
    fn channel(&self, i: usize) -> usize {
        let (duo, pairs) = (self.duo(i / 2), comptime!(if self.shape.is_interleaved { 0 } else { self.shape.pairs }));
        select(duo < pairs, duo + i % 2 * pairs, 2 * duo + i % 2)
    }

    /// With zeros for what does not exist.
    pub fn load(&self, view: &View, row: HeadRow) -> Array<Real> {
        let mut values = Array::<Real>::new(comptime!(self.shape.values()));
        #[unroll(self.shape.unrolls())]
        for i in 0..comptime!(self.shape.values()) {
            let exists = row.exists && self.channel(i) < self.shape.size;
            let value = view.load(select(exists, row.offset, 0usize), select(exists, self.channel(i), 0usize));
            values[i] = select(exists, value, real(0.0));
        }
        values
    }

    /// A [vector](as_row) that all heads share.
    pub fn load_vector(&self, view: &View) -> Array<Real> {
        self.load(view, HeadRow { offset: 0usize, exists: true.runtime() })
    }

    pub fn filled(&self, value: Real) -> Array<Real> {
        let mut values = Array::<Real>::new(comptime!(self.shape.values()));
        #[unroll(self.shape.unrolls())]
        for i in 0..comptime!(self.shape.values()) {
            values[i] = value;
        }
        values
    }

    /// Adds `terms` times `factors` to `sums`.
    pub fn add_products(&self, sums: &mut Array<Real>, terms: &Array<Real>, factors: &Array<Real>) {
        #[unroll(self.shape.unrolls())]
        for i in 0..comptime!(self.shape.values()) {
            sums[i] += terms[i] * factors[i];
        }
    }

    pub fn multiply(&self, values: &mut Array<Real>, factors: &Array<Real>) {
        #[unroll(self.shape.unrolls())]
        for i in 0..comptime!(self.shape.values()) {
            values[i] *= factors[i];
        }
    }

    pub fn store(&self, view: &View, row: HeadRow, values: &Array<Real>) {
        #[unroll(self.shape.unrolls())]
        for i in 0..comptime!(self.shape.values()) {
            if row.exists && self.channel(i) < self.shape.size {
                view.store(row.offset, self.channel(i), values[i]);
            }
        }
    }

    /// For the whole cube. Turns each pair by its frequency times `position`, or back again if it `undoes`.
    pub fn turn(&mut self, values: &mut Array<Real>, frequencies: &View, position: i32, #[comptime] undoes: bool) {
        let shape = comptime!(self.shape);
        if comptime!(shape.pairs > 0) {
            // All units must be done with the last token's waves, and below, the new ones must be whole.
            sync_cube();
            for pair in range_stepped(UNIT_POS as usize, shape.pairs, comptime!(shape.lanes * shape.heads)) {
                let angle = Real::cast_from(position) * frequencies.load(0usize, pair);
                self.waves[2 * pair] = angle.cos();
                self.waves[2 * pair + 1] = if undoes { -angle.sin() } else { angle.sin() };
            }
            sync_cube();
            #[unroll(shape.unrolls())]
            for round in 0..comptime!(shape.pairs.div_ceil(shape.lanes)) {
                let pair = self.duo(round);
                if pair < shape.pairs {
                    let (cos, sin) = (self.waves[2 * pair], self.waves[2 * pair + 1]);
                    let turned = (
                        values[2 * round] * cos - values[2 * round + 1] * sin,
                        values[2 * round + 1] * cos + values[2 * round] * sin,
                    );
                    values[2 * round] = turned.0;
                    values[2 * round + 1] = turned.1;
                }
            }
        }
    }

    /// For the whole cube. The mean of `left * right` over the head's channels.
    fn mean_product(&mut self, left: &Array<Real>, right: &Array<Real>) -> Real {
        let (shape, unit) = (comptime!(self.shape), UNIT_POS as usize);
        let mut own = real(0.0);
        #[unroll(shape.unrolls())]
        for i in 0..comptime!(shape.values()) {
            own += left[i] * right[i];
        }
        // All units must have read the last sums, and below, the new ones must be whole.
        sync_cube();
        self.sums[unit] = own;
        sync_cube();
        let mut total = real(0.0);
        #[unroll]
        for lane in 0..shape.lanes {
            total += self.sums[unit / shape.lanes * shape.lanes + lane];
        }
        total / real(comptime!(shape.size as f64))
    }

    /// For the whole cube. Subtracts the head's mean.
    pub fn centre(&mut self, values: &mut Array<Real>) {
        let ones = self.filled(real(1.0));
        let mean = self.mean_product(&*values, &ones);
        #[unroll(self.shape.unrolls())]
        for i in 0..comptime!(self.shape.values()) {
            values[i] -= select(self.channel(i) < self.shape.size, mean, real(0.0));
        }
    }

    /// For the whole cube. Divides `values` by their root mean square, and gives the factor.
    pub fn normalize(&mut self, values: &mut Array<Real>, epsilon: Real) -> Real {
        let factor = real(1.0) / (self.mean_product(&*values, &*values) + epsilon).sqrt();
        self.multiply(values, &self.filled(factor));
        factor
    }

    /// For the whole cube. Takes `gradients` back through [`Self::normalize`], which gave `normed` and `factor`.
    pub fn differentiate_norm(&mut self, gradients: &mut Array<Real>, normed: &Array<Real>, factor: Real) {
        let along = self.mean_product(&*gradients, normed);
        self.add_products(gradients, normed, &self.filled(-along));
        self.multiply(gradients, &self.filled(factor));
    }
}

/// A vector as the only row of a tensor of heads.
pub(super) fn as_row(vector: &DeviceTensor) -> ViewLaunch {
    View::read(&DeviceTensor {
        shape: vec![1, 1, 1, vector.len()],
        strides: vec![0, 0, 0, vector.strides[0]],
        ..vector.clone()
    })
}
