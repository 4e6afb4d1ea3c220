//! The softmax of the backward pass: weights again from the saved normalizers, then their gradient.

use super::{CaptureGradients, Columns, Lanes, Layout, Rows, rows::Visible};
use crate::{
    launch::{Real, real},
    rule::Site,
};
use cubecl::prelude::*;

/// What forward saved, for each of a unit's queries.
#[derive(CubeType)]
pub(crate) struct Normalizers {
    pub max: Sequence<Real>,
    pub log_sum: Sequence<Real>,
}

/// A row with no key has no gradient, whatever comes in: even NaN, as its infinite log-sum-exp invites.
#[cube]
pub(crate) fn delta_for_keys(delta: Real, log_sum: Real) -> Real {
    select(log_sum == real(f64::INFINITY), real(0.0), delta)
}

/// The softmax weights of one step.
#[derive(CubeType)]
pub(crate) struct Weights {
    pub values: Array<Real>,
    /// The weights times the score rule's derivative, if that is not one.
    sloped: Array<Real>,
    site: Site,
    #[cube(comptime)]
    layout: Layout,
}

#[cube]
impl Weights {
    pub fn recompute<L: Lanes>(rows: &Rows, columns: Columns, products: &Array<Real>, saved: &Normalizers) -> Weights {
        let layout = comptime!(rows.layout);
        let site = rows.site(columns);
        let mut values = Array::<Real>::new(comptime!(layout.len()));
        let mut sloped = Array::<Real>::new(comptime!(layout.len()));
        // A branch after the rule would hold every slope in a register across it.
        let mut visible = Visible::everything(layout);
        if site.has_slope() {
            if columns.partial {
                rows.mask(columns, &mut visible);
            }
        }
        #[unroll]
        for c in 0..layout.columns {
            #[unroll]
            for r in 0..layout.rows {
                let (i, at) = (comptime!(layout.index(r, c)), comptime!(layout.offsets(r, c)));
                let query = comptime!(layout.query(r, c));
                let below_max = if site.has_score() {
                    rows.scale.below(site.score(products[i] * rows.scale.whole, at), saved.max[query])
                } else {
                    fma(products[i], rows.scale.sign, -saved.max[query])
                };
                let weight = L::power(fma(below_max, rows.scale.to_exponent, -saved.log_sum[query]));
                if site.has_slope() {
                    values[i] = select(visible.at(r, c), weight, real(0.0));
                    sloped[i] = weighted(values[i], site.slope(at));
                } else {
                    values[i] = weight;
                }
            }
        }
        let has_slope = site.has_slope();
        if comptime!(!has_slope) {
            if columns.partial {
                rows.hide(columns, &mut values, real(1.0), real(0.0));
            }
        }
        Weights { values, sloped, site, layout }
    }

    /// Turns the gradients of the weights into those of the scaled dot products, in place, and adds
    /// to the gradients of the rule's captures. `deltas` holds each query's mean weight gradient.
    pub fn differentiate<L: Lanes>(
        &self,
        gradients: &mut Array<Real>,
        deltas: &Sequence<Real>,
        captures: &CaptureGradients,
    ) {
        let layout = comptime!(self.layout);
        let mut to_scores = Sequence::<Real>::new();
        #[unroll]
        for r in 0..layout.rows {
            #[unroll]
            for c in 0..layout.columns {
                let i = comptime!(layout.index(r, c));
                let centred = gradients[i] - deltas[comptime!(layout.query(r, c))];
                let to_score = self.values[i] * centred;
                gradients[i] = if self.site.has_slope() { self.sloped[i] * centred } else { to_score };
                to_scores.push(to_score);
            }
        }
        captures.add::<L>(&self.site, &to_scores, layout);
    }
}

/// A product that is zero where `weight` is: a rule need not be finite where it is masked.
#[cube]
pub(super) fn weighted(weight: Real, derivative: Real) -> Real {
    select(weight == real(0.0), real(0.0), weight * derivative)
}
