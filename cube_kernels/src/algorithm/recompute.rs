//! The softmax of the backward pass: weights again from the saved normalizers, then their gradient.

use super::{CaptureGradients, Columns, Lanes, Layout, Rows, Segment, Task, rows::Visible, scores::Scores};
use crate::{
    DeviceTensor,
    launch::{Binding, Buffer, Real, real},
    rule::{Site, Use},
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

/// The statistics of all queries, for a unit that reads its own.
#[derive(CubeType, CubeLaunch)]
pub(crate) struct Statistics {
    normalizer: Buffer,
    deltas: Buffer,
}

impl Statistics {
    pub fn bind(normalizer: &DeviceTensor, deltas: &DeviceTensor) -> <Self as LaunchArg>::RuntimeArg {
        StatisticsLaunch::new(Binding::read(normalizer), Binding::read(deltas))
    }

    pub fn absent() -> <Self as LaunchArg>::RuntimeArg {
        StatisticsLaunch::new(Binding::absent(), Binding::absent())
    }
}

#[cube]
impl Statistics {
    pub fn is_bound(&self) -> comptime_type!(bool) {
        self.deltas.is_bound()
    }

    /// The normalizers and deltas of a unit's queries. Outside the sequence, the nearest query's repeat.
    pub fn load(
        &self,
        task: &Task,
        segment: Segment,
        head: i32,
        first: i32,
        #[comptime] layout: Layout,
    ) -> (Normalizers, Sequence<Real>) {
        let mut saved = Normalizers { max: Sequence::new(), log_sum: Sequence::new() };
        let mut deltas = Sequence::<Real>::new();
        #[unroll]
        for query in 0..comptime!(if layout.transposed { layout.columns } else { layout.rows }) {
            let offset =
                comptime!(if layout.transposed { layout.column_offset(query) } else { layout.row_offset(query) });
            let within = min(first + offset, segment.queries - 1);
            let row =
                task.row_index(segment, head, if comptime!(segment.is_packed) { max(within, 0i32) } else { within });
            saved.max.push(self.normalizer.load::<Real>(row * 2));
            let log_sum = self.normalizer.load::<Real>(row * 2 + 1);
            saved.log_sum.push(log_sum);
            deltas.push(delta_for_keys(self.deltas.load::<Real>(row), log_sum));
        }
        (saved, deltas)
    }
}

/// The softmax weights of one step.
#[derive(CubeType)]
pub(crate) struct Weights {
    /// Negated where dropout takes them, which costs no register of its own.
    values: Array<Real>,
    /// The weights times the score rule's derivative, if that is not one.
    sloped: Array<Real>,
    /// The scaled dot products, from which the gradients of learned tensors start.
    scaled: Array<Real>,
    site: Site,
    /// The unit's first row and column.
    first: (i32, i32),
    survivor_scale: Real,
    #[cube(comptime)]
    layout: Layout,
}

#[cube]
impl Weights {
    pub fn recompute<L: Lanes>(rows: &Rows, columns: Columns, products: &Array<Real>, saved: &Normalizers) -> Weights {
        let layout = comptime!(rows.layout);
        let rule = Scores::new(rows, columns, products, comptime!(Use::ScoreAndSlope));
        let site = &rule.site;
        let mut scaled = Array::<Real>::new(comptime!(layout.len()));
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
                let (i, query) = (comptime!(layout.index(r, c)), comptime!(layout.query(r, c)));
                if site.has_learned() {
                    scaled[i] = products[i] * rows.scale.whole;
                }
                let below_max = if site.has_score() {
                    rows.scale.below(rule.result(products[i], r, c), saved.max[query])
                } else {
                    fma(products[i], rows.scale.sign, -saved.max[query])
                };
                let weight = L::power(fma(below_max, rows.scale.to_exponent, -saved.log_sum[query]));
                if site.has_slope() {
                    values[i] = select(visible.at(r, c), weight, real(0.0));
                    sloped[i] = weighted(values[i], rule.slope(r, c));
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
        if site.has_dropout() {
            #[unroll]
            for c in 0..layout.columns {
                #[unroll]
                for r in 0..layout.rows {
                    let i = comptime!(layout.index(r, c));
                    values[i] = select(site.retains(comptime!(layout.offsets(r, c))), values[i], -values[i]);
                }
            }
        }
        Weights {
            values,
            sloped,
            scaled,
            site: rule.site,
            first: rows.first(columns),
            survivor_scale: rows.scale.survivor,
            layout,
        }
    }

    /// `value`, or zero if dropout takes weight `i`.
    fn if_retained(&self, #[comptime] i: usize, value: Real) -> Real {
        if self.site.has_dropout() { select(self.values[i] < real(0.0), real(0.0), value) } else { value }
    }

    /// The weights that dropout leaves, not yet scaled up.
    pub fn retained(&self) -> Array<Real> {
        let mut retained = Array::<Real>::new(comptime!(self.layout.len()));
        #[unroll]
        for i in 0..comptime!(self.layout.len()) {
            retained[i] = self.if_retained(i, self.values[i]);
        }
        retained
    }

    /// Turns the gradients of the weights into those of the scaled dot products, in place, and adds
    /// to the gradients of the rule's captures. `deltas` holds each query's mean weight gradient, less the
    /// gradient of its log-sum-exp.
    pub fn differentiate<L: Lanes>(
        &self,
        gradients: &mut Array<Real>,
        deltas: &Sequence<Real>,
        captures: &CaptureGradients,
    ) {
        self.differentiate_apart::<L>(gradients, deltas, &Sequence::<Real>::new(), captures);
    }

    /// The same, with the gradients of the log-sum-exp apart, unless `to_lse` is empty. Where a query has
    /// one main key, its mean all but cancels, and would take the low digits of that gradient with it.
    pub fn differentiate_apart<L: Lanes>(
        &self,
        gradients: &mut Array<Real>,
        deltas: &Sequence<Real>,
        to_lse: &Sequence<Real>,
        captures: &CaptureGradients,
    ) {
        let apart = to_lse.len();
        let layout = comptime!(self.layout);
        let mut to_scores = Array::<Real>::new(comptime!(layout.len()));
        #[unroll]
        for r in 0..layout.rows {
            #[unroll]
            for c in 0..layout.columns {
                let i = comptime!(layout.index(r, c));
                let mut weight = self.values[i];
                let mut to_weight = gradients[i];
                if self.site.has_dropout() {
                    weight = weight.abs();
                    to_weight = self.if_retained(i, to_weight * self.survivor_scale);
                }
                let query = comptime!(layout.query(r, c));
                let centred = to_weight - deltas[query];
                let centred = if comptime!(apart > 0) { centred + to_lse[query] } else { centred };
                gradients[i] = L::weigh(if self.site.has_slope() { self.sloped[i] } else { weight }, centred);
                if self.site.has_learned() {
                    // A hidden pair may read an element that belongs to another sequence, which must get no NaN from it.
                    to_scores[i] = weighted(weight, centred);
                }
            }
        }
        if self.site.has_learned() {
            captures.add::<L>(&self.site, self.first, &self.scaled, &mut to_scores, layout);
        }
    }
}

/// A product that is zero where `weight` is: a rule need not be finite where it is masked.
#[cube]
pub(crate) fn weighted(weight: Real, derivative: Real) -> Real {
    select(weight == real(0.0), real(0.0), weight * derivative)
}
