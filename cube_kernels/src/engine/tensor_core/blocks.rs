//! Finding what a backward pass has prepared for each tile of queries.

use super::ptx;
use crate::{algorithm::Task, launch::Buffer};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub struct Blocks {
    statistics: Buffer,
    q_sums: Buffer,
    tiles: u32,
}

#[cube]
impl Blocks {
    pub fn number(&self, task: &Task, batch: i32, head: i32, tile: i32) -> u32 {
        (batch * task.heads + head) as u32 * self.tiles + tile as u32
    }

    /// The address of a block of statistics, if each has `bytes`.
    pub fn statistics(&self, number: u32, #[comptime] bytes: usize) -> u64 {
        ptx::address_of(&self.statistics) + number as u64 * comptime!(bytes as u64)
    }

    pub fn q_sums(&self, number: u32, #[comptime] bytes: usize) -> u64 {
        ptx::address_of(&self.q_sums) + number as u64 * comptime!(bytes as u64)
    }
}
