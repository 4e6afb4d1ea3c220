//! The order in which tiles are taken.
//!
//! Heads are taken in sections whose streamed tensors fit the L2 cache together. Within a section
//! the tiles that a causal mask makes longest come first, so that a launch ends on short ones.

use crate::{Problem, blocks::Tiling};
use cubecl::prelude::*;

/// About half of an H100's L2 cache, which keeps a copy of shared data in each of its halves.
const SECTION_BYTES: usize = 24 << 20;

#[derive(CubeType, CubeLaunch)]
pub struct Order {
    pub items: u32,
    tiles: u32,
    heads: u32,
    section_heads: u32,
    /// The first section takes the remainder: a short last one would leave cubes idle.
    first_section_heads: u32,
}

/// One tile of one head: a query head, or a key head where rows are keys.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Item {
    pub batch: i32,
    pub head: i32,
    pub tile: i32,
}

/// The host side of an [`Order`].
pub struct Work {
    batch: usize,
    heads: usize,
    tiles: usize,
    /// What the tiles of one head all stream through.
    bytes_per_head: usize,
}

impl Work {
    /// `column_bytes` is what a kernel reads and adds to for each of its columns.
    pub fn new(problem: &Problem, tiling: Tiling, column_bytes: usize) -> Self {
        let group = problem.heads / problem.key_heads;
        let (heads, bytes_per_head) = match tiling.transposed {
            true => (problem.key_heads, problem.queries * column_bytes * group),
            false => (problem.heads, (problem.keys * column_bytes).div_ceil(group)),
        };
        Self { batch: problem.batch, heads, tiles: tiling.counts(problem).0, bytes_per_head }
    }

    pub fn items(&self) -> usize {
        self.batch * self.heads * self.tiles
    }

    pub fn order(&self) -> OrderLaunch {
        let all_heads = self.batch * self.heads;
        let section = (SECTION_BYTES / self.bytes_per_head).clamp(1, all_heads);
        let first_section = (all_heads - 1) % section + 1;
        let [items, tiles, heads, section, first_section] =
            [self.items(), self.tiles, self.heads, section, first_section]
                .map(|count| u32::try_from(count).expect("there are fewer tiles than rows, which fit in memory"));
        OrderLaunch::new(items, tiles, heads, section, first_section)
    }
}

#[cube]
impl Order {
    pub fn item(&self, number: u32, #[comptime] tiling: Tiling) -> Item {
        let first_items = self.first_section_heads * self.tiles;
        let in_first = number < first_items;
        let heads = select(in_first, self.first_section_heads, self.section_heads);
        let rest = select(in_first, number, number - first_items);
        let line = rest / heads;
        let section = line / self.tiles;
        let rank = line - section * self.tiles;
        let head = select(in_first, 0u32, self.first_section_heads) + section * heads + (rest - line * heads);
        let tile = if comptime!(tiling.transposed) { rank } else { self.tiles - 1 - rank };
        Item { batch: (head / self.heads) as i32, head: (head % self.heads) as i32, tile: tile as i32 }
    }
}
