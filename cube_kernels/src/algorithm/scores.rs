//! The score rule at a unit's scores of one step.

use super::{
    rounds::{rotate, rounds_for},
    rows::{Columns, Rows},
};
use crate::{
    launch::{Real, real},
    rule::{Site, Use},
    tile::Fragment,
};
use cubecl::prelude::*;

/// A large rule is evaluated at once, in [rounds](super::rounds). A small one is evaluated where each result is
/// asked for, which holds fewer registers.
#[derive(CubeType)]
pub(super) struct Scores {
    pub site: Site,
    /// These two are filled only in rounds.
    results: Array<Real>,
    slopes: Array<Real>,
    scale: Real,
    #[cube(comptime)]
    is_evaluated: bool,
    #[cube(comptime)]
    fragment: Fragment,
}

#[cube]
impl Scores {
    /// `bias` has an element for each of the `products`, or is empty if the rule reads its own.
    pub fn new(
        rows: &Rows,
        columns: Columns,
        products: &Array<Real>,
        bias: &Sequence<Real>,
        #[comptime] wanted: Use,
    ) -> Scores {
        let (fragment, site, scale) = (comptime!(rows.fragment), rows.site(columns), rows.scale.whole);
        #[unroll]
        for i in 0..bias.len() {
            site.set_bias(bias[i], comptime!(fragment.offsets_of(i)));
        }
        let rounds = rounds_for(&site, wanted, fragment);
        let has_slope = site.has_slope();
        let (each, wants_slopes) = (comptime!(rounds.each), comptime!(has_slope && wanted == Use::ScoreAndSlope));
        let mut results = Array::<Real>::new(comptime!(fragment.len()));
        let mut slopes = Array::<Real>::new(comptime!(fragment.len()));
        if comptime!(rounds.is_loop()) {
            #[unroll]
            for i in 0..comptime!(fragment.len()) {
                results[i] = products[i] * scale;
                slopes[i] = real(0.0);
            }
            for number in 0..site.unknown(comptime!(rounds.count())) {
                let here = rows.round(columns, number, rounds).site;
                here.emit_sums(comptime!(each.places()));
                #[unroll]
                for c in 0..each.columns {
                    #[unroll]
                    for r in 0..each.rows {
                        let (i, at) = (comptime!(each.index(r, c)), comptime!(each.offsets(r, c)));
                        results[i] = here.score(results[i], at);
                        if wants_slopes {
                            slopes[i] = here.slope(at);
                        }
                    }
                }
                rotate(&mut results, rounds);
                if wants_slopes {
                    rotate(&mut slopes, rounds);
                }
            }
        } else {
            site.emit_sums(comptime!(fragment.places()));
        }
        Scores { site, results, slopes, scale, is_evaluated: comptime!(rounds.is_loop()), fragment }
    }

    /// The rule's result in row `r` and column `c`, whose dot product is `product`.
    pub fn result(&self, product: Real, #[comptime] r: usize, #[comptime] c: usize) -> Real {
        if comptime!(self.is_evaluated) {
            self.results[comptime!(self.fragment.index(r, c))]
        } else {
            self.site.score(product * self.scale, comptime!(self.fragment.offsets(r, c)))
        }
    }

    /// The derivative of a [result](Self::result) that has been asked for.
    pub fn slope(&self, #[comptime] r: usize, #[comptime] c: usize) -> Real {
        if comptime!(self.is_evaluated) {
            self.slopes[comptime!(self.fragment.index(r, c))]
        } else {
            self.site.slope(comptime!(self.fragment.offsets(r, c)))
        }
    }
}
