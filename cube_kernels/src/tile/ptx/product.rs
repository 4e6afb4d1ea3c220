//! A matrix product on the tensor cores, whichever instruction carries it out.
//!
//! It is `left x right`: the left operand is summed over its channels and the right one over its rows, unless a tile
//! is [transposed](Tile::t).

use super::registers::Registers;
use crate::tile::{
    layout::{Format, TileLayout},
    view::TileExpand,
};

/// The result of a product, and the number of terms in each of its sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Product {
    pub result: Registers,
    /// A warp's share of the rows, in strips of 16.
    pub strips: usize,
    pub depth: usize,
    /// Adds to what `result` holds.
    pub accumulate: bool,
}

impl Product {
    pub fn new(name: &'static str, strips: usize, columns: usize, depth: usize) -> Self {
        Self { result: Registers::new(name, strips * columns / 2), strips, depth, accumulate: false }
    }

    pub fn accumulating(self) -> Self {
        Self { accumulate: true, ..self }
    }

    pub fn columns(self) -> usize {
        self.result.len * 2 / self.strips
    }

    /// Registers for the result, rounded to be the left operand of another product.
    pub fn rounded(self, name: &'static str, format: Format) -> RegisterOperand {
        RegisterOperand { registers: Registers::new(name, self.result.len * format.size() / 4), format }
    }
}

/// A left operand in registers, in the order of a result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RegisterOperand {
    pub registers: Registers,
    pub format: Format,
}

/// How a product reads an operand in shared memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Read {
    pub layout: TileLayout,
    /// Whether it sums over the tile's rows, and not over its channels.
    pub is_over_rows: bool,
}

impl Read {
    pub fn left(tile: &TileExpand, format: Format) -> Self {
        assert_eq!(tile.layout.format, format, "the tensor cores multiply operands of one format");
        Self { layout: tile.layout, is_over_rows: tile.is_transposed }
    }

    pub fn right(tile: &TileExpand, format: Format) -> Self {
        let is_widened = tile.layout.format == Format::E4m3 && format.size() == 2;
        Self { is_over_rows: !tile.is_transposed, ..Self::left(tile, if is_widened { Format::E4m3 } else { format }) }
    }

    /// The row and the channel that hold term number `term` of the sum number `sum`.
    pub fn place(self, sum: usize, term: usize) -> (usize, usize) {
        if self.is_over_rows { (term, sum) } else { (sum, term) }
    }
}
