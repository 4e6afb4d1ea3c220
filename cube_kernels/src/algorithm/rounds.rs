//! Keeping the code of a large rule in proportion to the rule.
//!
//! A unit holds up to 64 scores in registers, which code can only name one by one. A small rule is unrolled for all
//! of them. A larger one becomes a loop, each *round* of which takes as many scores as a budget of code allows. A
//! round works on the first registers and then rotates them all, so the last leaves every score where it was.

use crate::{
    launch::Real,
    rule::{Offsets, Site, Use},
    tile::Fragment,
};
use cubecl::{intrinsic, prelude::*};

/// The most instructions of a round, as [`Site`] counts them.
const BUDGET: usize = 2500;
/// A round of one score has no other work to hide its latencies behind, so it is the last resort.
const BUDGET_OF_ONE_PAIR: usize = 8000;

/// How a unit's scores are divided among rounds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rounds {
    pub all: Fragment,
    /// The scores of the first round: some pairs of columns, or a single score. They come first in `all` too.
    pub each: Fragment,
}

impl Rounds {
    /// The fewest that `cost`, of the places of one round, allows.
    fn new(all: Fragment, cost: impl Fn(&[Offsets]) -> usize) -> Self {
        let fits =
            |each: &Fragment| cost(&each.places()) <= if each.columns == 2 { BUDGET_OF_ONE_PAIR } else { BUDGET };
        let columns = (1..=all.columns).rev().filter(|columns| columns % 2 == 0 && all.columns % columns == 0);
        let each = columns.map(|columns| Fragment { columns, ..all }).find(fits);
        Self { all, each: each.unwrap_or(Fragment { rows: 1, columns: 1, ..all }) }
    }

    pub fn count(self) -> usize {
        self.all.len() / self.each.len()
    }

    pub fn is_loop(self) -> bool {
        self.count() > 1
    }
}

/// The rounds in which `site` gives what is `wanted`, for the scores of `layout`.
#[cube]
pub fn rounds_for(site: &Site, #[comptime] wanted: Use, #[comptime] fragment: Fragment) -> comptime_type!(Rounds) {
    intrinsic!(|_| Rounds::new(fragment, |places| site.cost(wanted, places)))
}

/// One round of a loop.
#[derive(CubeType)]
pub struct Round {
    /// The rule at its first score.
    pub site: Site,
    /// Which of the unit's rows and columns that score has.
    pub row: u32,
    pub column: u32,
}

#[cube]
impl Round {
    /// `site` is the rule at the unit's first score, whose row and column are `first`.
    pub fn new(site: &Site, first: (i32, i32), number: u32, #[comptime] rounds: Rounds) -> Round {
        let all = comptime!(rounds.all);
        let (index, rows) = (number * comptime!(rounds.each.len() as u32), comptime!(all.rows as u32));
        let (pair, row, member) = (index / (2 * rows), index / 2 % rows, index % 2);
        let column_offset = (pair * comptime!(all.pair_step as u32) + member) as i32;
        let along = site.at(first.1 + column_offset, comptime!(!all.transposed));
        let moved = if comptime!(rounds.each.rows < all.rows) {
            along.at(first.0 + (row * comptime!(all.row_step as u32)) as i32, all.transposed)
        } else {
            along
        };
        Round { site: moved, row, column: 2 * pair + member }
    }
}

/// Moves the values of the round that has ended to the back.
#[cube]
pub fn rotate(values: &mut Array<Real>, #[comptime] rounds: Rounds) {
    let (len, step) = (comptime!(rounds.all.len()), comptime!(rounds.each.len()));
    let mut rotated = Sequence::<Real>::new();
    #[unroll]
    for i in 0..len {
        rotated.push(values[comptime!((i + step) % len)]);
    }
    #[unroll]
    for i in 0..len {
        values[i] = rotated[i];
    }
}
