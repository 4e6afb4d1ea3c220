//! The softmax side of a backward mainloop: from S to P, and from dP to dS, for one query head.

use super::{
    products::{BackwardProducts, read_result, statistic_pair, write_rounded},
    warp::{Warp, first_column},
};
use crate::{
    algorithm::{CaptureGradients, Columns, Normalizers, Rows, Statistics, Weights},
    geometry::{Bounds, KernelParams, RowRange},
    launch::Real,
    rule::Site,
    schedule::{BlockLists, WorkItem},
    tile::{Fragment, Tile, ptx},
};
use cubecl::prelude::*;

/// Clears the deltas of other sequences' queries, since a weight of zero does not cancel a NaN there. `unit` must count
/// at least as many units as there are `columns`, and they must synchronise before they read the deltas.
#[cube]
pub fn clear_foreign_deltas(statistics: Tile, columns: RowRange, unit: u32) {
    let is_foreign = unit < comptime!(statistics.layout.channels as u32) && !columns.has(unit as i32);
    ptx::clear_shared_if(is_foreign, statistics.across(unit, 1usize).at(2usize, 0usize), 1usize);
}

/// What a unit holds while its cube goes through one query head.
#[derive(CubeType)]
pub struct Head {
    rows: Rows,
    captures: CaptureGradients,
    site: Site,
    /// If rows are queries, their maxima, log-sums and deltas.
    own: Sequence<Sequence<Real>>,
}

#[cube]
impl Head {
    /// `item` holds a query head, and `row` is the unit's first.
    pub fn new(
        params: &KernelParams,
        statistics: &Statistics,
        lists: &BlockLists,
        item: WorkItem,
        bounds: Bounds,
        row: i32,
        #[comptime] fragment: Fragment,
    ) -> Head {
        let (segment, head) = (item.segment, item.head);
        let site = params.site::<Warp>(segment, head);
        let mut own = Sequence::<Sequence<Real>>::new();
        if comptime!(!fragment.transposed) {
            let (saved, deltas) = statistics.load(params, segment, head, row, fragment);
            own.push(saved.max);
            own.push(saved.log_sum);
            own.push(deltas);
        }
        let rows = Rows::new::<Warp>(params, &site, bounds, lists.bits.of(segment, head), row, fragment);
        Head { rows, captures: CaptureGradients::new(&site, true), site, own }
    }

    /// Row `which` of the statistics, at each of the unit's queries. If those are columns, the unit's warp has the
    /// ones from number `first` on.
    fn statistic(&self, statistics: Tile, #[comptime] which: usize, first: u32) -> Sequence<Real> {
        let (fragment, pair) = (comptime!(self.rows.fragment), comptime!(statistic_pair()));
        let mut values = Sequence::<Real>::new();
        if comptime!(fragment.transposed) {
            let own = statistics.across(first + first_column() as u32, 1usize);
            #[unroll]
            for octet in 0..comptime!(fragment.columns / 2) {
                ptx::load_shared_registers(pair, own.at(which, comptime!(octet * 8)));
                values.push(ptx::get::<Real>(pair, 0usize));
                values.push(ptx::get::<Real>(pair, 1usize));
            }
        } else {
            #[unroll]
            for r in 0..fragment.rows {
                values.push(self.own[which][r]);
            }
        }
        values
    }

    /// P, from a finished S. If rows are keys, it is also left in its registers for dV. `bias` is as in [`Weights::recompute`].
    pub fn weights(
        &self,
        #[comptime] products: BackwardProducts,
        statistics: Tile,
        first: u32,
        columns: Columns,
        bias: &Sequence<Real>,
    ) -> Weights {
        let max = self.statistic(statistics, 0usize, first);
        let saved = Normalizers { max, log_sum: self.statistic(statistics, 1usize, first) };
        let weights = Weights::recompute::<Warp>(&self.rows, columns, &read_result(products.s), bias, &saved);
        if comptime!(self.rows.fragment.transposed) {
            write_rounded(products.p, &weights.retained());
        }
        weights
    }

    /// Leaves dS in its registers, from a finished dP.
    pub fn differentiate(
        &self,
        #[comptime] products: BackwardProducts,
        statistics: Tile,
        first: u32,
        weights: &Weights,
    ) {
        let mut gradients = read_result(products.dp);
        let deltas = self.statistic(statistics, 2usize, first);
        weights.differentiate::<Warp>(&mut gradients, &deltas, &Sequence::<Real>::new(), &self.captures);
        write_rounded(products.ds, &gradients);
    }

    /// After the head's last step.
    pub fn finish(&self) {
        self.captures.flush::<Warp>(&self.site);
    }
}
