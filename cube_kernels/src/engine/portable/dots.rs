//! Summing dot products over channels.

use crate::launch::{Real, real};
use cubecl::prelude::*;

/// The channels whose products are summed plainly, before they join the total.
pub(super) const RUN: usize = 8;

#[cube]
pub(super) fn zeros(#[comptime] len: usize) -> Array<Real> {
    let mut values = Array::<Real>::new(len);
    #[unroll]
    for i in 0..len {
        values[i] = real(0.0);
    }
    values
}

/// Totals of runs, by Kahan's summation. Backward subtracts one dot product from another, which leaves
/// their rounding errors bare. Both are summed here, so that they cancel exactly for a query with one key.
#[derive(CubeType)]
pub(super) struct Dots {
    pub totals: Array<Real>,
    /// What rounding has added to each total.
    excess: Array<Real>,
    #[cube(comptime)]
    len: usize,
}

#[cube]
impl Dots {
    pub fn new(#[comptime] len: usize) -> Dots {
        Dots { totals: zeros(len), excess: zeros(len), len }
    }

    pub fn add(&mut self, runs: &Array<Real>) {
        #[unroll]
        for i in 0..self.len {
            let term = runs[i] - self.excess[i];
            let total = self.totals[i] + term;
            let excess = (total - self.totals[i]) - term;
            // An infinite total must stay so, and not become NaN.
            self.excess[i] = select(excess.abs() < real(f64::INFINITY), excess, real(0.0));
            self.totals[i] = total;
        }
    }
}
