//! How the scores of a tile are spread over units.

use crate::{
    launch::Real,
    rule::{Maths, Offsets},
};
use cubecl::prelude::*;

/// The scores that one unit holds: a grid at fixed offsets from its first row and column.
/// Columns come in adjacent pairs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub rows: usize,
    pub columns: usize,
    /// From one of the unit's rows to its next.
    pub row_step: usize,
    /// From one of the unit's pairs of columns to its next.
    pub pair_step: usize,
    /// Rows are keys and columns are queries.
    pub transposed: bool,
}

impl Layout {
    pub fn len(self) -> usize {
        self.rows * self.columns
    }

    /// The place of a score among the unit's values.
    pub fn index(self, row: usize, column: usize) -> usize {
        column / 2 * 2 * self.rows + row * 2 + column % 2
    }

    pub fn row_offset(self, row: usize) -> i32 {
        (row * self.row_step) as i32
    }

    pub fn column_offset(self, column: usize) -> i32 {
        (column / 2 * self.pair_step + column % 2) as i32
    }

    /// Turns offsets in rows and columns into offsets in queries and keys.
    pub fn orient(self, row_offset: i32, column_offset: i32) -> Offsets {
        if self.transposed { (column_offset, row_offset) } else { (row_offset, column_offset) }
    }

    pub fn offsets(self, row: usize, column: usize) -> Offsets {
        self.orient(self.row_offset(row), self.column_offset(column))
    }

    /// Which of the unit's queries a score belongs to.
    pub fn query(self, row: usize, column: usize) -> usize {
        if self.transposed { column } else { row }
    }

    /// Whether other units hold the columns between this unit's.
    pub fn is_interleaved(self) -> bool {
        self.pair_step > 2
    }
}

/// How the units that share a tile talk to each other. All of them call each function together.
#[cube]
pub(crate) trait Lanes: Maths {
    /// The exponential in the engine's own base.
    fn power(x: Real) -> Real;
    /// The logarithm of e in that base.
    fn log_e() -> Real;
    /// The largest exponent that may be rounded before the row's maximum is subtracted from it.
    fn fused_limit() -> Real;
    /// A weight times its gradient, which for a hidden pair may have overflowed.
    fn weigh(weight: Real, gradient: Real) -> Real;

    fn any(condition: bool) -> bool;
    /// Over the units that share this unit's rows.
    fn row_max(x: Real) -> Real;
    fn row_sum(x: Real) -> Real;
    /// Over the units that share this unit's columns.
    fn column_sum(x: Real) -> Real;
    /// Whether this is the first of the units that share its rows.
    fn leads_row() -> bool;
    /// Whether this is the first of the units that share its columns.
    fn leads_column() -> bool;
    /// Shifts each unit's row of values left by the row's distance from the leading unit's, so that
    /// diagonals become columns. Takes the values of a pair of columns and of the next pair, and
    /// gives the shifted value of the first pair's column `member`.
    fn skew(pair: (Real, Real), next: (Real, Real), #[comptime] member: i32) -> Real;
}
