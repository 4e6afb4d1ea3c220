//! Finding what the preprocess launch has left for each tile of queries.

use crate::{
    geometry::KernelParams,
    launch::Buffer,
    schedule::WorkItem,
    tile::{GlobalTile, TileLayout, ptx},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub struct QueryBlocks {
    pub statistics: Buffer,
    pub dq_accum: Buffer,
    /// Of one head.
    pub tiles: u32,
}

#[cube]
impl QueryBlocks {
    /// Of tile `tile` of the columns of `item`, which holds a query head. A block has `queries`.
    pub fn number(&self, params: &KernelParams, item: WorkItem, tile: i32, #[comptime] queries: usize) -> u32 {
        let first = item.segment.first_query as u32 / comptime!(queries as u32);
        (item.segment.batch * params.heads + item.head) as u32 * self.tiles + first + tile as u32
    }

    pub fn statistics(&self, number: u32, #[comptime] layout: TileLayout) -> GlobalTile {
        GlobalTile::nth(ptx::address_of(&self.statistics), number, layout)
    }

    pub fn dq_accum(&self, number: u32, #[comptime] layout: TileLayout) -> GlobalTile {
        GlobalTile::nth(ptx::address_of(&self.dq_accum), number, layout)
    }
}
