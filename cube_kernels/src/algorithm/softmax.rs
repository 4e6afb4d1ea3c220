//! The online softmax of the forward pass.
//!
//! ```text
//! step:    m' = max(m, rowmax(S));  P = exp(S - m');  correction = exp(m - m');  l = l * correction + rowsum(P)
//! merge:   m' = max(m, m_i);        l = l * exp(m - m') + sum(l_i * exp(m_i - m'))
//! finish:  O *= 1 / l;              lse = m + ln(l)
//! ```

use super::{
    lanes::Lanes,
    rows::{Columns, Rows, Scale},
    scores::Scores,
};
use crate::{
    launch::{Real, real},
    rule::{Site, Unary, Use},
    tile::Fragment,
};
use cubecl::prelude::*;

/// The running softmax of a unit's rows.
#[derive(CubeType)]
pub struct Softmax {
    max: Array<Real>,
    /// Over this unit's columns only.
    sum: Array<Real>,
    /// What the last step asks earlier sums to be multiplied by.
    pub correction: Array<Real>,
    #[cube(comptime)]
    pub fragment: Fragment,
    /// The weights and the sums are the engine's base to this power too large.
    #[cube(comptime)]
    headroom: u32,
}

/// A finished row.
#[derive(CubeType)]
pub struct FinishedRow {
    /// What the row's weighted sum of values is multiplied by.
    pub factor: Real,
    pub lse: Real,
    /// These two are the normalizer.
    pub max: Real,
    pub log_sum: Real,
}

/// What is subtracted from a row's scores: its maximum, unless it has seen no key yet.
#[cube]
fn origin(max: Real) -> Real {
    select(max == real(f64::NEG_INFINITY), real(0.0), max)
}

#[cube]
impl Softmax {
    pub fn new(#[comptime] fragment: Fragment) -> Softmax {
        Softmax::with_headroom(fragment, 0u32)
    }

    /// For weights that are rounded to a format with few small values.
    pub fn with_headroom(#[comptime] fragment: Fragment, #[comptime] headroom: u32) -> Softmax {
        let mut softmax = Softmax {
            max: Array::new(fragment.rows),
            sum: Array::new(fragment.rows),
            correction: Array::new(fragment.rows),
            fragment,
            headroom,
        };
        #[unroll]
        for r in 0..fragment.rows {
            softmax.clear(r);
        }
        softmax
    }

    /// Takes the headroom out of the sums, after the last step of an engine whose base is two.
    pub fn drop_headroom(&mut self) {
        #[unroll]
        for r in 0..comptime!(if self.headroom > 0 { self.fragment.rows } else { 0 }) {
            self.sum[r] *= real(comptime!(0.5f64.powi(self.headroom as i32)));
        }
    }

    /// Forgets a row's keys.
    pub fn clear(&mut self, #[comptime] row: usize) {
        self.max[row] = real(f64::NEG_INFINITY);
        self.sum[row] = real(0.0);
    }

    /// A row's maximum and sum so far.
    pub fn so_far<L: Lanes>(&self, #[comptime] row: usize) -> (Real, Real) {
        (self.max[row], L::row_sum(self.sum[row]))
    }

    /// A row's maximum, and its sum over this unit's columns.
    pub fn own_share(&self, #[comptime] row: usize) -> (Real, Real) {
        (self.max[row], self.sum[row])
    }

    /// Merges in the [shares](Self::own_share) of softmaxes over other keys, and sets the row's correction. Returns
    /// what each one's weighted values are to be multiplied by. Every merge of partial results goes through here.
    pub fn merge<L: Lanes>(
        &mut self,
        #[comptime] row: usize,
        maxima: &Sequence<Real>,
        sums: &Sequence<Real>,
        scale: Scale,
    ) -> Sequence<Real> {
        let mut top = self.max[row];
        #[unroll]
        for other in 0..maxima.len() {
            top = max(top, maxima[other]);
        }
        self.correction[row] = L::power((self.max[row] - origin(top)) * scale.to_exponent);
        self.max[row] = top;
        self.sum[row] *= self.correction[row];
        let mut factors = Sequence::<Real>::new();
        #[unroll]
        for other in 0..maxima.len() {
            let factor = L::power((maxima[other] - origin(top)) * scale.to_exponent);
            self.sum[row] += sums[other] * factor;
            factors.push(factor);
        }
        factors
    }

    /// Turns one step's dot products into weights, in place. `bias` is as in [`Scores::new`].
    pub fn step<L: Lanes>(&mut self, rows: &Rows, columns: Columns, scores: &mut Array<Real>, bias: &Sequence<Real>) {
        let site = self.score(rows, columns, scores, bias);
        self.weigh::<L>(&site, rows.scale, scores, &Sequence::<Real>::new());
    }

    /// The first half of a step, which applies the score rule and the mask. Gives the rule at these scores.
    pub fn score(&self, rows: &Rows, columns: Columns, scores: &mut Array<Real>, bias: &Sequence<Real>) -> Site {
        let fragment = comptime!(self.fragment);
        let rule = Scores::new(rows, columns, &*scores, bias, comptime!(Use::Score));
        let site = &rule.site;
        if site.has_score() {
            #[unroll]
            for c in 0..fragment.columns {
                #[unroll]
                for r in 0..fragment.rows {
                    let i = comptime!(fragment.index(r, c));
                    scores[i] = rule.result(scores[i], r, c);
                }
            }
        }
        if columns.step.partial || rows.scale.sign != real(1.0) {
            rows.hide(columns, scores, rows.scale.sign, real(f64::NEG_INFINITY));
        }
        rule.site
    }

    /// Each row's maximum so far, with the unit's `scores` of a step.
    pub fn own_maxima(&self, scores: &Array<Real>) -> Sequence<Real> {
        let mut maxima = Sequence::<Real>::new();
        #[unroll]
        for r in 0..self.fragment.rows {
            maxima.push(self.own_max(scores, r));
        }
        maxima
    }

    fn own_max(&self, scores: &Array<Real>, #[comptime] row: usize) -> Real {
        let fragment = comptime!(self.fragment);
        let mut top = self.max[row];
        #[unroll]
        for c in 0..fragment.columns {
            top = max(top, scores[comptime!(fragment.index(row, c))]);
        }
        top
    }

    /// Adds the sums of a softmax over other keys that has the same maxima.
    pub fn add_sums(&mut self, sums: &Sequence<Real>) {
        #[unroll]
        for r in 0..sums.len() {
            self.sum[r] += sums[r];
        }
    }

    /// The second half. If other warps have the step's other columns, `others` are their [maxima](Self::own_maxima).
    pub fn weigh<L: Lanes>(&mut self, site: &Site, scale: Scale, scores: &mut Array<Real>, others: &Sequence<Real>) {
        let fragment = comptime!(self.fragment);
        let shifts = self.raise_maxima::<L>(scale, scores, others);
        #[unroll]
        for r in 0..fragment.rows {
            // Added one by one to a large sum, equal weights would all round the same way. Tensor cores lose more than that
            // anyway, and with a sum of the step's own, ptxas would release Hopper's values later.
            let (earlier, is_apart) = (self.sum[r] * self.correction[r], comptime!(!fragment.is_interleaved()));
            let mut sum = if is_apart { real(0.0) } else { earlier };
            #[unroll]
            for c in 0..fragment.columns {
                let i = comptime!(fragment.index(r, c));
                let weight = L::power(fma(scores[i], scale.to_exponent, shifts[r]));
                scores[i] = if site.has_dropout() {
                    select(site.retains(comptime!(fragment.offsets(r, c))), weight, real(0.0))
                } else {
                    weight
                };
                sum += weight;
            }
            self.sum[r] = if is_apart { earlier + sum } else { sum };
        }
    }

    /// Whether this unit may weigh scores up to `tops` against the maxima as they are. Their exponents may then exceed
    /// the headroom by `slack`.
    pub fn can_lag<L: Lanes>(&self, scale: Scale, tops: &Sequence<Real>, slack: Real) -> bool {
        let mut can = true;
        #[unroll]
        for r in 0..tops.len() {
            let is_huge = (self.max[r] * scale.to_exponent).abs() > L::fused_limit();
            let fits = (tops[r] - self.max[r]) * scale.to_exponent <= slack;
            can = can && !is_huge && fits;
        }
        can
    }

    /// Each row's maximum with the unit's `tops`, and whether one of those is huge.
    pub fn peek<L: Lanes>(&self, scale: Scale, tops: &Sequence<Real>) -> (Sequence<Real>, bool) {
        let mut maxima = Sequence::<Real>::new();
        let mut huge = false;
        #[unroll]
        for r in 0..tops.len() {
            let top = L::row_max(max(self.max[r], tops[r]));
            huge = huge || (top * scale.to_exponent).abs() > L::fused_limit();
            maxima.push(top);
        }
        (maxima, huge)
    }

    /// Takes the `maxima` that [`Self::peek`] gave, and sets the corrections.
    pub fn catch_up<L: Lanes>(&mut self, scale: Scale, maxima: &Sequence<Real>) {
        #[unroll]
        for r in 0..maxima.len() {
            self.raise_maximum::<L>(r, maxima[r], scale);
            self.sum[r] *= self.correction[r];
        }
    }

    /// The weight of a `score` that is held in a `unit` of its own, which spares its conversion. No rule applies, and
    /// the row's maximum is finite and not huge.
    pub fn weight<L: Lanes>(&self, scale: Scale, #[comptime] row: usize, score: Real, unit: Real) -> Real {
        let shift = fma(-self.max[row], scale.to_exponent, real(comptime!(f64::from(self.headroom))));
        L::power(fma(score, unit * scale.to_exponent, shift))
    }

    /// The step of a softmax that has no columns of its own, and keeps up with the `others`' maxima.
    pub fn follow<L: Lanes>(&mut self, scale: Scale, others: &Sequence<Real>) {
        #[unroll]
        for r in 0..others.len() {
            self.raise_maximum::<L>(r, L::row_max(others[r]), scale);
        }
    }

    /// Sets a row's maximum and its correction. Returns what to add to its exponents.
    fn raise_maximum<L: Lanes>(&mut self, #[comptime] row: usize, top: Real, scale: Scale) -> Real {
        self.correction[row] = L::power((self.max[row] - origin(top)) * scale.to_exponent);
        self.max[row] = top;
        -origin(top) * scale.to_exponent
    }

    /// Updates the maxima and corrections. Returns what to add to each row's exponents.
    fn raise_maxima<L: Lanes>(
        &mut self,
        scale: Scale,
        scores: &mut Array<Real>,
        others: &Sequence<Real>,
    ) -> Array<Real> {
        let (fragment, shared) = (comptime!(self.fragment), others.len());
        let mut shifts = Array::<Real>::new(fragment.rows);
        let mut huge = false;
        #[unroll]
        for r in 0..fragment.rows {
            let own = self.own_max(&*scores, r);
            let top = L::row_max(if comptime!(shared > 0) { max(own, others[r]) } else { own });
            shifts[r] = self.raise_maximum::<L>(r, top, scale);
            huge = huge || shifts[r].abs() > L::fused_limit();
        }
        // Rounding a huge shift would leave a residue in the exponent that is itself huge.
        if L::any(huge) {
            #[unroll]
            for r in 0..fragment.rows {
                // The other rows must round as they would without this one.
                let is_huge = shifts[r].abs() > L::fused_limit();
                let top = select(is_huge, origin(self.max[r]), real(0.0));
                shifts[r] = select(is_huge, real(0.0), shifts[r]);
                #[unroll]
                for c in 0..fragment.columns {
                    let i = comptime!(fragment.index(r, c));
                    scores[i] = scale.below(scores[i], top);
                }
            }
        }
        #[unroll]
        for r in 0..comptime!(if self.headroom > 0 { fragment.rows } else { 0 }) {
            shifts[r] += real(comptime!(f64::from(self.headroom)));
        }
        shifts
    }

    /// Finishes a row, adding the head's sink if there is one.
    pub fn finish<L: Lanes>(&self, site: &Site, scale: Scale, #[comptime] row: usize) -> FinishedRow {
        let sum = L::row_sum(self.sum[row]);
        let empty = sum == real(0.0);
        let top = origin(self.max[row]);
        let mut log_sum = L::apply(comptime!(Unary::Ln), sum);
        let mut factor = scale.survivor * L::apply(comptime!(Unary::Recip), sum);
        let mut lse = top * scale.to_natural + log_sum;
        if site.has_sink() {
            let with_sink = log_add_exp(log_sum, site.sink() - top * scale.to_natural);
            factor *= (log_sum - with_sink).exp();
            log_sum = with_sink;
            lse = log_add_exp(lse, site.sink());
        }
        FinishedRow {
            factor: select(empty, real(0.0), factor),
            lse,
            max: top,
            // An infinite sum makes every weight that backward recomputes zero.
            log_sum: select(empty, real(f64::INFINITY), log_sum * L::log_e()),
        }
    }
}

#[cube]
fn log_add_exp(a: Real, b: Real) -> Real {
    let gap = select(a == b, real(0.0), -(a - b).abs());
    max(a, b) + gap.exp().log1p()
}
