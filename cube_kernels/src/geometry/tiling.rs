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
    /// It is then made of *slots*, each of which is this many consecutive queries of one head. A unit's rows lie in one
    /// slot, so a rule still sees one head and queries at fixed offsets.
    pub slot_queries: Option<usize>,
    /// Or a slot is one query of two neighbouring heads, if this is 2. The Hopper engine has that only for wide heads,
    /// and no engine in a call with a rule.
    pub slot_heads: usize,
    /// A tile's steps may be split among several cubes, whose results are then merged.
    pub is_split: bool,
}

impl Tiling {
    /// Tiles of one head.
    pub fn new(rows: usize, columns: usize, transposed: bool) -> Self {
        Self { rows, columns, transposed, slot_queries: None, slot_heads: 1, is_split: false }
    }

    pub fn packs_gqa(self) -> bool {
        self.slot_queries.is_some()
    }

    /// The queries of a slot, and the slots of a tile.
    pub fn slots(self) -> (usize, usize) {
        let queries = self.slot_queries.expect("the tiles pack GQA");
        (queries, self.rows / (queries * self.slot_heads))
    }

    /// Whether the spare rows go into the first tile, which a causal mask makes the shortest. Tiles
    /// of a power of two stay where they are, in line with the columns.
    pub fn pads_in_front(self) -> bool {
        !self.transposed && !self.packs_gqa() && !self.rows.is_power_of_two() && self.rows % CELL == 0
    }

    /// The heads that have tiles of their own.
    pub fn heads(self, problem: &Problem) -> usize {
        if self.transposed || self.packs_gqa() { problem.key_heads } else { problem.heads }
    }

    /// The rows and the columns of so many queries and keys.
    pub fn orient(self, queries: usize, keys: usize) -> (usize, usize) {
        if self.transposed { (keys, queries) } else { (queries, keys) }
    }

    /// The tiles that one of those heads has in a sequence.
    pub fn tiles(self, problem: &Problem, queries: usize, keys: usize) -> usize {
        match self.slot_queries {
            Some(each) => (queries.div_ceil(each) * problem.group() / self.slot_heads).div_ceil(self.slots().1),
            None => self.orient(queries, keys).0.div_ceil(self.rows),
        }
    }

    /// The number of tiles down and across.
    pub fn counts(self, problem: &Problem) -> (usize, usize) {
        let (queries, keys) = (problem.queries, problem.keys);
        (self.tiles(problem, queries, keys), self.orient(queries, keys).1.div_ceil(self.columns))
    }
}
