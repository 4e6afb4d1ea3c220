//! The softmax of the backward pass, which recomputes the weights from what forward saved.
//!
//! ```text
//! P  = exp(S - max - log_sum)
//! dS = P * (dP - delta) * slope      delta = rowsum(O * dO) - dlse;  slope is the score rule's derivative
//! ```

use super::{
    capture_gradient::CaptureGradients,
    lanes::{Lanes, weighted},
    rows::{Columns, Rows, Visible},
    scores::Scores,
};
use crate::{
    geometry::{KernelParams, Segment},
    launch::{Binding, Buffer, DeviceTensor, Real, real},
    rule::{Site, Use},
    tile::Fragment,
};
use cubecl::prelude::*;

/// What forward saved, for each of a unit's queries.
#[derive(CubeType)]
pub struct Normalizers {
    pub max: Sequence<Real>,
    pub log_sum: Sequence<Real>,
}

/// A row with no key has no gradient, whatever comes in: even NaN, as its infinite log-sum-exp invites.
#[cube]
pub fn delta_for_keys(delta: Real, log_sum: Real) -> Real {
    select(log_sum == real(f64::INFINITY), real(0.0), delta)
}

/// The statistics of all queries, for a unit that reads its own.
#[derive(CubeType, CubeLaunch)]
pub struct Statistics {
    normalizer: Buffer,
    deltas: Buffer,
}

impl Statistics {
    pub fn bind(normalizer: &DeviceTensor, deltas: &DeviceTensor) -> StatisticsLaunch {
        StatisticsLaunch { normalizer: Binding::read(normalizer), deltas: Binding::read(deltas) }
    }

    pub fn absent() -> StatisticsLaunch {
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
        params: &KernelParams,
        segment: Segment,
        head: i32,
        first: i32,
        #[comptime] fragment: Fragment,
    ) -> (Normalizers, Sequence<Real>) {
        let mut saved = Normalizers { max: Sequence::new(), log_sum: Sequence::new() };
        let mut deltas = Sequence::<Real>::new();
        #[unroll]
        for query in 0..comptime!(if fragment.transposed { fragment.columns } else { fragment.rows }) {
            let offset =
                comptime!(if fragment.transposed { fragment.column_offset(query) } else { fragment.row_offset(query) });
            let within = min(first + offset, segment.queries - 1);
            let row = params.row_index(
                segment,
                head,
                if comptime!(segment.source.is_varlen()) { max(within, 0i32) } else { within },
            );
            saved.max.push(self.normalizer.load::<Real>(row * 2));
            let log_sum = self.normalizer.load::<Real>(row * 2 + 1);
            saved.log_sum.push(log_sum);
            deltas.push(delta_for_keys(self.deltas.load::<Real>(row), log_sum));
        }
        (saved, deltas)
    }
}

/// P, the softmax weights of one step.
#[derive(CubeType)]
pub struct Weights {
    /// Negated where dropout takes them, which costs no register of its own.
    values: Array<Real>,
    /// The weights times the score rule's derivative, if that is not one.
    sloped: Array<Real>,
    /// The scaled dot products, from which the gradients of learned tensors start.
    scaled: Array<Real>,
    /// The sink's weight for each of the unit's queries, if the kernel sums its gradient.
    of_sink: Sequence<Real>,
    site: Site,
    /// The unit's first row and column.
    first: (i32, i32),
    survivor_scale: Real,
    #[cube(comptime)]
    fragment: Fragment,
}

#[cube]
impl Weights {
    /// `bias` is as in [`Scores::new`].
    pub fn recompute<L: Lanes>(
        rows: &Rows,
        columns: Columns,
        products: &Array<Real>,
        bias: &Sequence<Real>,
        saved: &Normalizers,
    ) -> Weights {
        let fragment = comptime!(rows.fragment);
        let rule = Scores::new(rows, columns, products, bias, comptime!(Use::ScoreAndSlope));
        let site = &rule.site;
        let mut scaled = Array::<Real>::new(comptime!(fragment.len()));
        let mut values = Array::<Real>::new(comptime!(fragment.len()));
        let mut sloped = Array::<Real>::new(comptime!(fragment.len()));
        // A branch after the rule would hold every slope in a register across it.
        let mut visible = Visible::everything(fragment);
        if site.has_slope() {
            if columns.step.partial {
                rows.mask(columns, &mut visible);
            }
        }
        #[unroll]
        for c in 0..fragment.columns {
            #[unroll]
            for r in 0..fragment.rows {
                let (i, query) = (comptime!(fragment.index(r, c)), comptime!(fragment.query(r, c)));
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
            if columns.step.partial {
                rows.hide(columns, &mut values, real(1.0), real(0.0));
            }
        }
        if site.has_dropout() {
            #[unroll]
            for c in 0..fragment.columns {
                #[unroll]
                for r in 0..fragment.rows {
                    let i = comptime!(fragment.index(r, c));
                    values[i] = select(site.retains(comptime!(fragment.offsets(r, c))), values[i], -values[i]);
                }
            }
        }
        let mut of_sink = Sequence::<Real>::new();
        let (queries, sums_sink) = (saved.max.len(), site.sums_sink());
        #[unroll]
        for query in 0..comptime!(if sums_sink { queries } else { 0 }) {
            let above_max = site.sink() - saved.max[query] * rows.scale.to_natural;
            of_sink.push(L::power(min(fma(above_max, L::log_e(), -saved.log_sum[query]), real(0.0))));
        }
        Weights {
            of_sink,
            values,
            sloped,
            scaled,
            site: rule.site,
            first: rows.first(columns),
            survivor_scale: rows.scale.survivor,
            fragment,
        }
    }

    /// `value`, or zero if dropout takes weight `i`.
    fn if_retained(&self, #[comptime] i: usize, value: Real) -> Real {
        if self.site.has_dropout() { select(self.values[i] < real(0.0), real(0.0), value) } else { value }
    }

    /// The weights that dropout leaves, not yet scaled up.
    pub fn retained(&self) -> Array<Real> {
        let mut retained = Array::<Real>::new(comptime!(self.fragment.len()));
        #[unroll]
        for i in 0..comptime!(self.fragment.len()) {
            retained[i] = self.if_retained(i, self.values[i]);
        }
        retained
    }

    /// Weight `i` and its gradient, given its element of dP.
    fn before_dropout(&self, #[comptime] i: usize, gradient: Real) -> (Real, Real) {
        let has_dropout = self.site.has_dropout();
        let weight = if comptime!(has_dropout) { self.values[i].abs() } else { self.values[i] };
        (weight, if comptime!(has_dropout) { self.if_retained(i, gradient * self.survivor_scale) } else { gradient })
    }

    /// Adds the gradients of the score rule's results to `sums`, given dP. There is a sum for each score, or `by_query`.
    pub fn add_to(
        &self,
        sums: &mut Array<Real>,
        gradients: &Array<Real>,
        deltas: &Sequence<Real>,
        #[comptime] by_query: bool,
    ) {
        let fragment = comptime!(self.fragment);
        #[unroll]
        for r in 0..fragment.rows {
            #[unroll]
            for c in 0..fragment.columns {
                let i = comptime!(fragment.index(r, c));
                let (weight, to_weight) = self.before_dropout(i, gradients[i]);
                let query = comptime!(fragment.query(r, c));
                sums[comptime!(if by_query { query } else { i })] += weighted(weight, to_weight - deltas[query]);
            }
        }
    }

    /// Turns dP into dS, in place, and adds to the gradients of the rule's captures.
    ///
    /// Unless `to_lse` is empty, it holds each query's dlse and `deltas` lack that term. That is more accurate: where a
    /// query has one main key, `dP - delta` all but cancels, and would take the low digits of dlse with it.
    pub fn differentiate<L: Lanes>(
        &self,
        gradients: &mut Array<Real>,
        deltas: &Sequence<Real>,
        to_lse: &Sequence<Real>,
        captures: &CaptureGradients,
    ) {
        let apart = to_lse.len();
        let fragment = comptime!(self.fragment);
        let mut to_scores = Array::<Real>::new(comptime!(fragment.len()));
        #[unroll]
        for r in 0..fragment.rows {
            #[unroll]
            for c in 0..fragment.columns {
                let i = comptime!(fragment.index(r, c));
                let (weight, to_weight) = self.before_dropout(i, gradients[i]);
                let query = comptime!(fragment.query(r, c));
                let centred = to_weight - deltas[query];
                let centred = if comptime!(apart > 0) { centred + to_lse[query] } else { centred };
                gradients[i] = L::weigh(if self.site.has_slope() { self.sloped[i] } else { weight }, centred);
                if self.site.sums_sink() {
                    captures.add_to_sink(weighted(weight, -self.of_sink[query] * to_weight));
                }
                if self.site.has_learned() {
                    // A hidden pair may read an element that belongs to another sequence, which must get no NaN from it.
                    to_scores[i] = weighted(weight, centred);
                }
            }
        }
        if self.site.has_learned() {
            captures.add::<L>(&self.site, self.first, &self.scaled, &mut to_scores, fragment);
        }
    }
}
