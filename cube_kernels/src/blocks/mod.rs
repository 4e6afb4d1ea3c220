//! Which tiles a cube visits, and which of those need the mask.
//!
//! A band gives loop bounds. Any other mask is classified once, in square cells, and the classes are
//! turned into a list of tiles for each row of tiles that a kernel owns. In a pack, tiles lie where
//! their sequences do, so each kernel's lists are made straight from the mask.

mod cache;
mod classify;
mod list;
mod packed_list;
mod walk;

pub use cache::TableCache;
pub(crate) use walk::{Span, TileLists, Walk};

/// The side of the squares in which a mask is classified.
pub const CELL: usize = 64;

/// The tiles of one kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    /// The rows that a cube owns.
    pub rows: usize,
    /// The columns of one step.
    pub columns: usize,
    /// Rows are keys and columns are queries.
    pub transposed: bool,
}

impl Tiling {
    /// Whether the spare rows go into the first tile, which a causal mask makes the shortest. Tiles
    /// of a power of two stay where they are, in line with the columns.
    pub fn pads_in_front(self) -> bool {
        !self.transposed && !self.rows.is_power_of_two()
    }

    /// The number of tiles down and across.
    pub fn counts(self, problem: &crate::Problem) -> (usize, usize) {
        let (rows, columns) =
            if self.transposed { (problem.keys, problem.queries) } else { (problem.queries, problem.keys) };
        (rows.div_ceil(self.rows), columns.div_ceil(self.columns))
    }
}
