//! Summing the gradients of the tensors that a score rule reads.
//!
//! Scores that are known to read one element are summed inside the tile: a row, a column, a diagonal
//! or all of it, as the indices say. Each unit then keeps a running sum for as long as the element
//! stays the same, across tiles too, and only a change of element costs an atomic add. Where one element
//! serves a whole head, the units' sums meet only at the end. Where each score has its own, as in a bias, it is added at once.

// `intrinsic!` calls only the expansions of the running sums, and not the items that `#[cube]` keeps beside them.
#![allow(dead_code)]

use super::{
    lanes::{Lanes, weighted},
    rounds::{Round, rotate, rounds_for},
};
use crate::{
    launch::{Buffer, Real, real},
    rule::{Depends, Id, Leaf, LearnedLoad, Node, Offsets, Site, SiteExpand, Use},
    tile::Fragment,
};
use cubecl::{intrinsic, prelude::*};
use std::collections::BTreeMap;

type Value = NativeExpand<Real>;

/// A running sum for one element.
#[derive(CubeType)]
struct RunningSum {
    offset: RuntimeCell<usize>,
    sum: RuntimeCell<Real>,
}

#[cube]
impl RunningSum {
    fn new() -> RunningSum {
        RunningSum { offset: RuntimeCell::<usize>::new(0usize), sum: RuntimeCell::<Real>::new(real(0.0)) }
    }

    /// True for NaN, for which wgpu's `!=` is false.
    fn has_terms(&self) -> bool {
        let is_zero = self.sum.read() == real(0.0);
        !is_zero
    }

    fn flush(&self, gradient: &Buffer) {
        if self.has_terms() {
            gradient.accumulate(self.offset.read(), self.sum.read());
        }
    }

    fn add(&self, gradient: &Buffer, offset: usize, value: Real, owned: bool) {
        let moved = offset != self.offset.read();
        if moved && self.has_terms() {
            gradient.accumulate(self.offset.read(), self.sum.read());
        }
        self.sum.store(select(moved, real(0.0), self.sum.read()) + select(owned, value, real(0.0)));
        self.offset.store(offset);
    }

    /// For an element that all units read throughout.
    fn add_own(&self, value: Real) {
        self.sum.store(self.sum.read() + value);
    }

    /// Leaves the sum of all units' [own](Self::add_own) sums with one of them, to be flushed to `offset`.
    fn gather<L: Lanes>(&self, offset: usize, active: bool) {
        let total = L::column_sum(L::row_sum(self.sum.read()));
        self.sum.store(select(active && L::leads_row() && L::leads_column(), total, real(0.0)));
        self.offset.store(offset);
    }
}

/// A unit's running sums, one for each read of a learned tensor.
#[derive(CubeType)]
pub struct CaptureGradients {
    sums: Sequence<RunningSum>,
    /// Of the sink, if the kernel [sums it](Site::sums_sink).
    sink: RuntimeCell<Real>,
    /// False where another unit adds the same scores.
    active: bool,
}

#[cube]
impl CaptureGradients {
    pub fn new(site: &Site, active: bool) -> CaptureGradients {
        intrinsic!(|scope| {
            let mut sums = Sequence::__expand_new(scope);
            site.learned().iter().for_each(|_| sums.__expand_push_method(scope, RunningSum::__expand_new(scope)));
            let sink = RuntimeCell::<Real>::__expand_new(scope, real::expand(scope, 0.0));
            CaptureGradientsExpand { sums, sink, active }
        })
    }

    pub fn add_to_sink(&self, value: Real) {
        self.sink.store(self.sink.read() + value);
    }

    /// Adds one step, given its `scaled` dot products and the gradients of the rule's results. `site` is the rule at
    /// the unit's `first` row and column.
    pub fn add<L: Lanes>(
        &self,
        site: &Site,
        first: (i32, i32),
        scaled: &Array<Real>,
        to_scores: &mut Array<Real>,
        #[comptime] fragment: Fragment,
    ) {
        let rounds = rounds_for(site, comptime!(Use::Gradients), fragment);
        if comptime!(rounds.is_loop()) {
            let mut rotating = Array::<Real>::new(comptime!(fragment.len()));
            #[unroll]
            for i in 0..comptime!(fragment.len()) {
                rotating[i] = scaled[i];
            }
            for number in 0..site.unknown(comptime!(rounds.count())) {
                self.add_round::<L>(&Round::new(site, first, number, rounds).site, &rotating, &*to_scores, rounds.each);
                rotate(&mut rotating, rounds);
                rotate(to_scores, rounds);
            }
        } else {
            self.add_round::<L>(site, scaled, &*to_scores, fragment);
        }
    }

    fn add_round<L: Lanes>(
        &self,
        site: &Site,
        scaled: &Array<Real>,
        to_scores: &Array<Real>,
        #[comptime] fragment: Fragment,
    ) {
        let mut by_row = Sequence::<Real>::new();
        #[unroll]
        for r in 0..fragment.rows {
            #[unroll]
            for c in 0..fragment.columns {
                site.set_scaled(scaled[comptime!(fragment.index(r, c))], comptime!(fragment.offsets(r, c)));
                by_row.push(to_scores[comptime!(fragment.index(r, c))]);
            }
        }
        intrinsic!(|scope| {
            for (number, &LearnedLoad { load, derivative }) in site.learned().iter().enumerate() {
                let sum = self.sums.__expand_index_method(scope, number.into());
                let add = |scope: &Scope, site: &SiteExpand| {
                    let terms = terms(scope, site, derivative, &by_row, fragment);
                    if is_uniform(site, load) {
                        return terms.into_iter().for_each(|(_, term)| sum.__expand_add_own_method(scope, term));
                    }
                    let (gradient, is_pairwise) = (site.gradient(load), is_pairwise(site, load));
                    for (at, value, owned) in reduce::<L>(scope, site.graph().depends(load), terms, fragment) {
                        let (offset, owned) =
                            (site.gradient_offset(scope, load, at), both::expand(scope, owned, self.active));
                        match is_pairwise {
                            true => add_at_once::expand(scope, gradient, offset, value, owned),
                            false => sum.__expand_add_method(scope, gradient, offset, value, owned),
                        }
                    }
                };
                match site.graph().loop_count(load) {
                    Some(count) => site.for_each_index(scope, count, &[load, derivative], &fragment.places(), add),
                    None => add(scope, site),
                }
            }
        })
    }

    /// For all the units that share a tile together.
    pub fn flush<L: Lanes>(&self, site: &Site) {
        if site.sums_sink() {
            let total = L::column_sum(L::row_sum(self.sink.read()));
            if self.active && L::leads_row() && L::leads_column() {
                site.at(0i32, true).add_sink_gradient(total);
            }
        }
        intrinsic!(|scope| {
            for (number, learned) in site.learned().iter().enumerate() {
                let sum = self.sums.__expand_index_method(scope, number.into());
                if is_uniform(site, learned.load) {
                    sum.__expand_gather_method::<L>(
                        scope,
                        site.gradient_offset(scope, learned.load, (0, 0)),
                        self.active,
                    );
                }
                sum.__expand_flush_method(scope, site.gradient(learned.load));
            }
        })
    }
}

/// Whether all the scores of a head read the same element.
fn is_uniform(site: &SiteExpand, load: Id) -> bool {
    site.graph().depends(load).within_tile() == Depends::NOTHING && site.graph().loop_count(load).is_none()
}

/// Whether one of a load's indices is the query, and one the key.
fn is_pairwise(site: &SiteExpand, load: Id) -> bool {
    let indices = site.graph().node(load).operands();
    [Leaf::Query, Leaf::Key]
        .into_iter()
        .all(|leaf| indices.iter().any(|&index| *site.graph().node(index) == Node::Leaf(leaf)))
}

#[cube]
fn add_at_once(gradient: &Buffer, offset: usize, value: Real, owned: bool) {
    let is_zero = value == real(0.0);
    if owned && !is_zero {
        gradient.accumulate(offset, value);
    }
}

/// What each score adds to the element that it read, with its row and column offsets.
fn terms(
    scope: &Scope,
    site: &SiteExpand,
    derivative: Id,
    to_scores: &SequenceExpand<Real>,
    fragment: Fragment,
) -> Vec<((i32, i32), Value)> {
    let is_one = *site.graph().node(derivative) == Node::float(1.0);
    let term = |(index, to_score): (usize, Value)| {
        let (row, column) = (index / fragment.columns, index % fragment.columns);
        let value = match is_one {
            true => to_score,
            false => {
                weighted::expand(scope, to_score, site.value(scope, derivative, fragment.offsets(row, column)).into())
            }
        };
        ((fragment.row_offset(row), fragment.column_offset(column)), value)
    };
    to_scores.iter_cloned().enumerate().map(term).collect()
}

/// Sums the terms that read the same element. Gives each sum with a place that reads that element,
/// and whether this unit is the one to add it.
fn reduce<L: Lanes>(
    scope: &Scope,
    depends: Depends,
    terms: Vec<((i32, i32), Value)>,
    fragment: Fragment,
) -> Vec<(Offsets, Value, NativeExpand<bool>)> {
    let (on_rows, on_columns) = match fragment.transposed {
        true => (Depends::KEY, Depends::QUERY),
        false => (Depends::QUERY, Depends::KEY),
    };
    let depends = depends.within_tile();
    let diagonal = depends == Depends::DISTANCE;
    let [along_rows, along_columns] = [on_rows, on_columns].map(|axis| [axis, Depends::NOTHING].contains(&depends));

    let mut sums = BTreeMap::<(i32, i32), Value>::new();
    for ((row, column), term) in terms {
        let place = match diagonal {
            true => (0, column - row),
            false => (if along_columns { 0 } else { row }, if along_rows { 0 } else { column }),
        };
        sums.entry(place).and_modify(|sum| *sum = sum.__expand_add_method(scope, term)).or_insert(term);
    }
    if diagonal && fragment.is_interleaved() {
        sums = skewed::<L>(scope, &sums, fragment.pair_step as i32);
    }
    let across_units = |((row, column), mut sum): ((i32, i32), Value)| {
        let mut owned: NativeExpand<bool> = true.into();
        if along_rows {
            sum = L::__expand_row_sum(scope, sum);
            owned = L::__expand_leads_row(scope);
        }
        if along_columns || diagonal {
            sum = L::__expand_column_sum(scope, sum);
            owned = both::expand(scope, owned, L::__expand_leads_column(scope));
        }
        (fragment.orient(row, column), sum, owned)
    };
    sums.into_iter().map(across_units).collect()
}

/// Lines up the diagonals of the units that share columns. They reach one pair further left.
fn skewed<L: Lanes>(scope: &Scope, sums: &BTreeMap<(i32, i32), Value>, step: i32) -> BTreeMap<(i32, i32), Value> {
    let at = |column: i32| sums.get(&(0, column)).copied().unwrap_or_else(|| real::expand(scope, 0.0));
    let pairs: Vec<i32> = sums.keys().map(|&(_, column)| column).filter(|column| column % step == 0).collect();
    let mut lined_up = BTreeMap::new();
    for pair in std::iter::once(pairs[0] - step).chain(pairs) {
        for member in 0..2 {
            let value =
                L::__expand_skew(scope, (at(pair), at(pair + 1)), (at(pair + step), at(pair + step + 1)), member);
            lined_up.insert((0, pair + member), value);
        }
    }
    lined_up
}

#[cube]
fn both(a: bool, b: bool) -> bool {
    a && b
}
