//! How a kernel cuts the score matrix into tiles.

use crate::problem::Problem;

/// The side of the squares in which a mask is classified.
pub const CELL: usize = 64;

/// The tiles of one kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows that a cube owns.
    pub rows: usize,
    /// The columns of one step.
    pub columns: usize,
    /// Rows are keys and columns are queries.
    pub transposed: bool,
    /// PackGQA: a tile holds the queries of all query heads of one key head, so that their keys are read once.
    /// It is then made of *slots*, each of which is this many consecutive queries of one head. One unit holds a slot,
    /// so a rule still sees one head and queries at fixed offsets.
    pub slot_queries: Option<usize>,
}

impl Tiling {
    /// Tiles of one head.
    pub fn new(rows: usize, columns: usize, transposed: bool) -> Self {
        Self { rows, columns, transposed, slot_queries: None }
    }

    pub fn packs_gqa(self) -> bool {
        self.slot_queries.is_some()
    }

    /// The queries of a slot, and the slots of a tile.
    pub fn slots(self) -> (usize, usize) {
        let queries = self.slot_queries.expect("the tiles pack GQA");
        (queries, self.rows / queries)
    }

    /// Whether the spare rows go into the first tile, which a causal mask makes the shortest. Tiles
    /// of a power of two stay where they are, in line with the columns.
    pub fn pads_in_front(self) -> bool {
        !self.transposed && !self.rows.is_power_of_two()
    }

    /// The number of tiles down and across.
    pub fn counts(self, problem: &Problem) -> (usize, usize) {
        let (rows, columns) =
            if self.transposed { (problem.keys, problem.queries) } else { (problem.queries, problem.keys) };
        (rows.div_ceil(self.rows), columns.div_ceil(self.columns))
    }
}
