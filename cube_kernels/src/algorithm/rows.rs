//! A unit's rows, and which of their scores the mask leaves visible.

use super::{
    lanes::Lanes,
    rounds::{Round, Rounds, rounds_for},
};
use crate::{
    geometry::{Bounds, CELL, KernelParams, RowRange},
    launch::{Real, real},
    rule::{Site, Use},
    schedule::{MatrixBits, Step},
    tile::{Fragment, ptx},
};
use cubecl::prelude::*;

/// The units in which scores are held.
///
/// With no score rule, a dot product keeps its size and the scale joins the factor that the
/// exponential needs anyway. Only the scale's sign is applied early, so that the maximum is right.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Scale {
    pub whole: Real,
    /// 1, -1 or 0. It is doubled for a scale so large that `to_exponent` would overflow.
    pub sign: Real,
    /// From a held score to a natural logarithm. Positive.
    pub to_natural: Real,
    /// From a held score to an exponent in the engine's base.
    pub to_exponent: Real,
    /// On the weights that dropout leaves.
    pub survivor: Real,
    /// 1, but not to the compiler.
    one: Real,
}

#[cube]
impl Scale {
    pub fn new<L: Lanes>(params: &KernelParams, #[comptime] has_score_rule: bool) -> Scale {
        let whole = params.scale.get::<Real>();
        let (zero, one) = (real(0.0), real(1.0));
        let early = select(whole.abs() > real(comptime!(2f64.powi(127))), real(2.0), one);
        let sign = if has_score_rule { one } else { select(whole > zero, early, select(whole < zero, -early, zero)) };
        let late = whole.abs() * select(early == one, one, real(0.5));
        let to_natural = if has_score_rule { one } else { select(whole == zero, one, late) };
        Scale {
            whole,
            sign,
            to_natural,
            to_exponent: to_natural * L::log_e(),
            survivor: params.survivor_scale.get::<Real>(),
            one: Real::cast_from(min(params.group, 1i32)),
        }
    }

    /// For merging in base e, where a maximum of one stands for a score of `unit`.
    pub fn in_units(unit: Real) -> Scale {
        let one = real(1.0);
        Scale { whole: unit, sign: one, to_natural: unit, to_exponent: unit, survivor: one, one }
    }

    /// `score - max`, which is zero where they are equal. A plain subtraction would be fused with a
    /// product that ends the score rule, and leave that product's rounding error.
    pub fn below(&self, score: Real, max: Real) -> Real {
        fma(score, self.one, -max)
    }
}

/// The columns of one step, as one unit sees them.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Columns {
    /// The unit's first column.
    pub own: i32,
    /// Columns before this one belong to another step.
    pub first: i32,
    pub step: Step,
}

#[cube]
impl Columns {
    /// Of a tile that starts where `range` does.
    pub fn of(range: RowRange, own: i32, step: Step) -> Columns {
        Columns {
            own,
            first: if comptime!(range.may_start_early) { max(range.first, 0i32) } else { range.first },
            step,
        }
    }
}

/// The rows that a unit holds for one head.
#[derive(CubeType)]
pub struct Rows {
    site: Site,
    /// The unit's first row.
    own: i32,
    bounds: Bounds,
    bits: MatrixBits,
    pub scale: Scale,
    #[cube(comptime)]
    pub fragment: Fragment,
}

/// One bit for each of a unit's scores, set where it is visible.
#[derive(CubeType)]
pub struct Visible {
    words: Array<u32>,
    #[cube(comptime)]
    words_per_row: usize,
}

#[cube]
impl Visible {
    pub fn everything(#[comptime] fragment: Fragment) -> Visible {
        let words_per_row = comptime!(fragment.columns.div_ceil(32));
        let mut words = Array::new(comptime!(fragment.rows * words_per_row));
        #[unroll]
        for word in 0..comptime!(fragment.rows * words_per_row) {
            words[word] = u32::MAX;
        }
        Visible { words, words_per_row }
    }

    /// Hides what the mask rule does not keep among the scores of a round.
    fn apply(&mut self, round: &Round, #[comptime] rounds: Rounds) {
        let (each, per_row) = (comptime!(rounds.each), comptime!(self.words_per_row));
        #[unroll]
        for r in 0..each.rows {
            #[unroll]
            for c in 0..each.columns {
                let column = round.column + comptime!(c as u32);
                let own = (round.row + comptime!(r as u32)) * comptime!(per_row as u32) + column / 32;
                let hidden = select(round.site.keep(comptime!(each.offsets(r, c))), 0u32, 1u32 << (column % 32));
                #[unroll]
                for word in 0..comptime!(rounds.all.rows * per_row) {
                    self.words[word] &= select(own == comptime!(word as u32), hidden ^ u32::MAX, u32::MAX);
                }
            }
        }
    }

    pub fn at(&self, #[comptime] row: usize, #[comptime] column: usize) -> bool {
        self.words[comptime!(row * self.words_per_row + column / 32)] & comptime!(1u32 << (column % 32)) != 0
    }
}

/// How many of a unit's columns lie less than `offset` past its first.
#[cube]
fn columns_before(offset: i32, #[comptime] fragment: Fragment) -> i32 {
    let offset = max(offset, 0i32) as u32;
    let step = comptime!(fragment.pair_step as u32);
    (offset / step * 2 + min(offset % step, 2u32)) as i32
}

/// A word whose lowest `count` bits are set.
#[cube]
fn low_bits(count: i32) -> u32 {
    select(count >= 32, u32::MAX, (1u32 << (max(count, 0i32) as u32 & 31)) - 1)
}

/// Of a word with a bit for each of 32 columns from the unit's first on, the bits of its own two in each eight.
#[cube]
fn own_byte(bits: u32) -> u32 {
    ((bits & 0x0303_0303u32) * 0x0104_1040u32) >> 24u32
}

#[cube]
impl Rows {
    pub fn new<L: Lanes>(
        params: &KernelParams,
        site: &Site,
        bounds: Bounds,
        bits: MatrixBits,
        own: i32,
        #[comptime] fragment: Fragment,
    ) -> Rows {
        Rows {
            site: site.hoisted(own, fragment.transposed, fragment.rows, fragment.row_step),
            own,
            bounds,
            bits,
            scale: Scale::new::<L>(params, site.has_score()),
            fragment,
        }
    }

    /// The rule at the unit's scores of one step.
    pub fn site(&self, columns: Columns) -> Site {
        self.site.at(columns.own, comptime!(!self.fragment.transposed))
    }

    /// Whether scores go into the softmax as they are, and its weights come out so.
    pub fn has_no_rule(&self) -> comptime_type!(bool) {
        let (has_score, has_dropout) = (self.site.has_score(), self.site.has_dropout());
        comptime!(!has_score && !has_dropout)
    }

    /// The unit's first row and first column of one step.
    pub fn first(&self, columns: Columns) -> (i32, i32) {
        (self.own, columns.own)
    }

    pub fn round(&self, columns: Columns, number: u32, #[comptime] rounds: Rounds) -> Round {
        Round::new(&self.site, self.first(columns), number, rounds)
    }

    /// Applies the whole mask: the ends of the sequences, the band and the mask rule.
    pub fn mask(&self, columns: Columns, visible: &mut Visible) {
        let fragment = comptime!(self.fragment);
        #[unroll]
        for r in 0..fragment.rows {
            let row = self.own + comptime!(fragment.row_offset(r));
            let exists = row >= self.bounds.first_row && row < self.bounds.end_row;
            let first = max(row + self.bounds.lowest, columns.first);
            let end = select(exists, min(row + self.bounds.highest + 1, self.bounds.end_column), first);
            let (skipped, reached) =
                (columns_before(first - columns.own, fragment), columns_before(end - columns.own, fragment));
            #[unroll]
            for word in 0..visible.words_per_row {
                let base = comptime!(word as i32 * 32);
                visible.words[comptime!(r * visible.words_per_row + word)] =
                    low_bits(reached - base) & (low_bits(skipped - base) ^ u32::MAX);
            }
        }
        if self.bits.is_bound() {
            self.look_up(columns, visible);
        }
        if self.site.has_keep() {
            if columns.step.evaluates {
                let is_shared = self.site.masks_rows_alike();
                if comptime!(is_shared && fragment.is_interleaved() && !fragment.transposed) {
                    self.evaluate_by_lanes(columns, visible);
                } else {
                    self.evaluate(columns, visible);
                }
            }
        }
    }

    /// Hides what the mask's bits do. The unit's rows lie in one cell, and its columns in one word or in whole words.
    fn look_up(&self, columns: Columns, visible: &mut Visible) {
        let (fragment, transposed) = (comptime!(self.fragment), comptime!(self.fragment.transposed));
        #[unroll]
        for byte in 0..comptime!(fragment.columns.div_ceil(8)) {
            let (column, place) = (columns.own + comptime!(byte as i32 * 32), comptime!(byte as u32 * 8));
            let cell = self.bits.cell(self.own, columns.own + comptime!((byte * 32 / CELL * CELL) as i32), transposed);
            #[unroll]
            for r in 0..fragment.rows {
                let bits = self.bits.row(cell, self.own + comptime!(fragment.row_offset(r)), column, transposed);
                visible.words[r] &= (own_byte(bits ^ u32::MAX) << place) ^ u32::MAX;
            }
        }
    }

    /// Hides what the mask rule does not keep.
    fn evaluate(&self, columns: Columns, visible: &mut Visible) {
        let (fragment, site) = (comptime!(self.fragment), self.site(columns));
        let rounds = rounds_for(&site, comptime!(Use::Keep), fragment);
        if comptime!(rounds.is_loop()) {
            for number in 0..site.unknown(comptime!(rounds.count())) {
                visible.apply(&self.round(columns, number, rounds), rounds);
            }
        } else {
            #[unroll]
            for r in 0..fragment.rows {
                #[unroll]
                for c in 0..fragment.columns {
                    visible.words[comptime!(r * visible.words_per_row + c / 32)] &=
                        select(site.keep(comptime!(fragment.offsets(r, c))), u32::MAX, comptime!(!(1u32 << (c % 32))));
                }
            }
        }
    }

    /// The same for a whole warp, whose rows all have one mask. Each lane evaluates one key in 32, and not one in four.
    fn evaluate_by_lanes(&self, columns: Columns, visible: &mut Visible) {
        let (fragment, lane) = (comptime!(self.fragment), UNIT_POS_X % 32);
        let (skipped, bytes) = (lane % 4 * 2, comptime!(fragment.columns.div_ceil(8)));
        let site = self.site.at(columns.own + (lane - skipped) as i32, true);
        // The loads all start before the first vote waits for one.
        let mut kept = Sequence::<bool>::new();
        #[unroll]
        for byte in 0..bytes {
            kept.push(site.keep(comptime!((0, byte as i32 * 32))));
        }
        #[unroll]
        for byte in 0..bytes {
            let hidden = own_byte(ptx::ballot(!kept[byte]) >> skipped) << comptime!(byte as u32 % 4 * 8);
            #[unroll]
            for r in 0..fragment.rows {
                visible.words[comptime!(r * visible.words_per_row + byte / 4)] &= hidden ^ u32::MAX;
            }
        }
    }

    /// Sets the values that the mask hides to `hidden`, and multiplies the others by `factor`.
    pub fn hide(&self, columns: Columns, values: &mut Array<Real>, factor: Real, hidden: Real) {
        let fragment = comptime!(self.fragment);
        let mut visible = Visible::everything(fragment);
        self.mask(columns, &mut visible);
        #[unroll]
        for r in 0..fragment.rows {
            #[unroll]
            for c in 0..fragment.columns {
                let i = comptime!(fragment.index(r, c));
                values[i] = select(visible.at(r, c), values[i] * factor, hidden);
            }
        }
    }
}
