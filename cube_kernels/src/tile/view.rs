//! A tile at an address.

use super::layout::{Swizzle, TileLayout};
use cubecl::prelude::*;

/// A tile in shared memory, or what lies below and right of some place in one.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Tile {
    pub address: u32,
    #[cube(comptime)]
    pub layout: TileLayout,
    /// Only products look at this.
    #[cube(comptime)]
    pub is_transposed: bool,
}

#[cube]
impl Tile {
    fn moved_to(&self, address: u32) -> Tile {
        Tile { address, layout: comptime!(self.layout), is_transposed: comptime!(self.is_transposed) }
    }

    /// The same tile, for a product to read transposed.
    pub fn t(&self) -> Tile {
        Tile { address: self.address, layout: comptime!(self.layout), is_transposed: comptime!(!self.is_transposed) }
    }

    /// From block number `index` on, if the tile is cut into blocks of `rows`. Chunks are taken to be in order.
    pub fn down(&self, index: u32, #[comptime] rows: usize) -> Tile {
        self.moved_to(self.address + index * comptime!(self.layout.offset(rows, 0) as u32))
    }

    /// As [`Self::down`], for blocks of `channels`.
    pub fn across(&self, index: u32, #[comptime] channels: usize) -> Tile {
        self.moved_to(self.address + index * comptime!(self.layout.offset(0, channels) as u32))
    }

    /// From one value on, wherever the swizzle has put it. In panels, `channel` must be in the first.
    pub fn from(&self, row: u32, channel: u32) -> Tile {
        let layout = comptime!(self.layout);
        let byte = channel * comptime!(layout.format.size() as u32);
        if comptime!(layout.swizzle == Swizzle::Lines) {
            // The address may lie within a line already.
            let flipped = row % 8 / comptime!(layout.rows_alike() as u32) * 16;
            self.moved_to((self.address + (row * comptime!(layout.pitch() as u32) + byte)) ^ flipped)
        } else {
            let swizzled = if comptime!(layout.is_swizzled()) { byte ^ (row % 8 * 16) } else { byte };
            self.moved_to(self.address + (row * comptime!(layout.pitch() as u32) + swizzled))
        }
    }

    /// The address of the value that lies `rows` and `channels` further on; see [`TileLayout::advance`].
    pub fn at(&self, #[comptime] rows: usize, #[comptime] channels: usize) -> u32 {
        let advance = comptime!(self.layout.advance(rows, channels));
        (self.address ^ comptime!(advance.0 as u32)) + comptime!(advance.1 as u32)
    }
}

/// An unswizzled tile at a 64-bit address: in global memory, or in either kind for generic accesses.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct GlobalTile {
    pub address: u64,
    #[cube(comptime)]
    pub layout: TileLayout,
}

#[cube]
impl GlobalTile {
    /// Number `index` of the tiles that follow each other from `first` on.
    pub fn nth(first: u64, index: u32, #[comptime] layout: TileLayout) -> GlobalTile {
        GlobalTile { address: first + index as u64 * comptime!(layout.bytes() as u64), layout }
    }

    /// From one value on.
    pub fn from(&self, row: u32, channel: u32) -> GlobalTile {
        let layout = comptime!(self.layout);
        let offset = row * comptime!(layout.pitch() as u32) + channel * comptime!(layout.format.size() as u32);
        GlobalTile { address: self.address + offset as u64, layout }
    }

    /// The address of the value that lies `rows` and `channels` further on.
    pub fn at(&self, #[comptime] rows: usize, #[comptime] channels: usize) -> u64 {
        self.address + comptime!(self.layout.offset(rows, channels) as u64)
    }
}
