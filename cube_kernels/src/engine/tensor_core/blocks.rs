//! Finding what a backward pass has prepared for each tile of queries.

use super::ptx;
use crate::{
    algorithm::{Item, Task},
    launch::Buffer,
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub struct Blocks {
    statistics: Buffer,
    q_sums: Buffer,
    tiles: u32,
}

#[cube]
impl Blocks {
    /// Of tile `tile` of the columns of `item`, which holds a query head. A block has `queries`.
    pub fn number(&self, task: &Task, item: Item, tile: i32, #[comptime] queries: usize) -> u32 {
        let first = item.segment.first_query as u32 / comptime!(queries as u32);
        (item.segment.batch * task.heads + item.head) as u32 * self.tiles + first + tile as u32
    }

    /// The address of a block of statistics, if each has `bytes`.
    pub fn statistics(&self, number: u32, #[comptime] bytes: usize) -> u64 {
        ptx::address_of(&self.statistics) + number as u64 * comptime!(bytes as u64)
    }

    pub fn q_sums(&self, number: u32, #[comptime] bytes: usize) -> u64 {
        ptx::address_of(&self.q_sums) + number as u64 * comptime!(bytes as u64)
    }
}
