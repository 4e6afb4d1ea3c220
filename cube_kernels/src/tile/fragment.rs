//! How the scores of a tile are spread over the registers of its units.

use crate::rule::Offsets;

/// The scores that one unit holds: a grid at fixed offsets from its first row and column.
/// Columns come in adjacent pairs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fragment {
    pub rows: usize,
    pub columns: usize,
    /// From one of the unit's rows to its next. Zero if they are one query of consecutive heads.
    pub row_step: usize,
    /// From one of the unit's pairs of columns to its next.
    pub pair_step: usize,
    /// Rows are keys and columns are queries.
    pub transposed: bool,
}

impl Fragment {
    /// Consecutive rows and columns.
    pub fn dense(rows: usize, columns: usize, transposed: bool) -> Self {
        Self { rows, columns, row_step: 1, pair_step: 2, transposed }
    }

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

    pub fn head_offset(self, row: usize) -> i32 {
        if self.row_step == 0 { row as i32 } else { 0 }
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

    /// The offsets of the score whose [place](Self::index) is `index`.
    pub fn offsets_of(self, index: usize) -> Offsets {
        self.offsets(index / 2 % self.rows, index / (2 * self.rows) * 2 + index % 2)
    }

    /// The offsets of all its scores.
    pub fn places(self) -> Vec<Offsets> {
        (0..self.rows).flat_map(|row| (0..self.columns).map(move |column| self.offsets(row, column))).collect()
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
