//! A step's share of the gradient of q, which needs both warpgroups' gradients of the scores.

use super::walk::{Args, Memory};
use crate::{
    algorithm::Run,
    engine::tensor_core::{
        lanes,
        ptx::{self, ROW_BYTES, Sum},
    },
    plan::BackwardTiles,
};
use cubecl::prelude::*;

/// The bytes of one register quad for each lane of a warp: eight queries of the gradient of q.
const OCTET_BYTES: usize = 32 * 16;

/// Stands for a block of sums before an item's first step.
const NO_BLOCK: u32 = u32::MAX;

/// Where a step's share belongs.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Target {
    /// The number of a block of sums.
    pub block: u32,
    pub queries: Run,
}

/// The target of the step before, in a walk whose shares lag.
#[derive(CubeType)]
pub(super) struct Pending {
    block: u32,
    first_query: i32,
}

#[cube]
impl Pending {
    pub fn none() -> Pending {
        Pending { block: NO_BLOCK, first_query: 0i32 }
    }

    pub fn exists(&self) -> bool {
        self.block != NO_BLOCK
    }

    /// `queries` are any of the same sequence.
    pub fn target(&self, queries: Run) -> Target {
        Target { block: self.block, queries: queries.from(self.first_query) }
    }

    pub fn set(&mut self, target: Target) {
        self.block = target.block;
        self.first_query = target.queries.first;
    }
}

/// Starts the share of the step `turn`, whose gradients of the scores both warpgroups have written.
#[cube]
pub(super) fn start(memory: &Memory, group: u32, turn: u32, #[comptime] tiles: BackwardTiles) {
    let by_queries = comptime!(tiles.width == ptx::PANEL);
    let channels = memory.own_scoring + group * comptime!(if by_queries { 0 } else { tiles.row_bytes() as u32 / 2 });
    let queries = memory.exchange(turn, tiles)
        + group * comptime!(if by_queries { (tiles.columns / 2 * ROW_BYTES) as u32 } else { 0 });
    ptx::begin_products();
    #[unroll]
    for panel in 0..comptime!(tiles.q_gradient_panels()) {
        let left = channels + comptime!((panel * tiles.rows * ROW_BYTES) as u32);
        ptx::multiply_tiles(
            comptime!(tiles.q_gradient_panel(panel)),
            left,
            comptime!(Sum::OverRows { rows: tiles.rows }),
            queries,
            comptime!(Sum::OverChannels { rows: tiles.columns }),
        );
    }
    ptx::commit_products();
}

/// Waits until every warp has handed over the step before `turn`.
#[cube]
pub(super) fn wait_for_handover(memory: &Memory, turn: u32) {
    ptx::barrier_wait(memory.handover, (turn & 1) ^ 1);
}

/// Tells all warps that this one has written this step's gradients of the scores, and has read the last step's.
#[cube]
pub(super) fn hand_over(memory: &Memory) {
    ptx::warp_sync();
    ptx::barrier_arrive_if(lanes::lane() == 0, memory.handover);
}

/// Adds the warpgroup's share to the sums. Going straight from the registers
/// is a little faster than a bulk add, since shared memory is what limits this kernel.
#[cube]
pub(super) fn add(args: &Args, group: u32, to: Target, #[comptime] tiles: BackwardTiles) {
    let (block, queries) = (args.blocks.q_sums(to.block, comptime!(tiles.q_sum_bytes())), to.queries);
    let warp_bytes = comptime!((tiles.columns / 8 * OCTET_BYTES) as u32);
    let group_bytes =
        comptime!(if tiles.width == ptx::PANEL { warp_bytes / 2 } else { tiles.q_sum_bytes() as u32 / 2 });
    let own = block + (group * group_bytes + lanes::warp() * warp_bytes + lanes::lane() * 16) as u64;
    if comptime!(queries.may_start_early) {
        // In a pack, a block at either end of the sequence holds other sequences' queries too.
        if queries.is_cut(tiles.columns) {
            let skipped = group * comptime!(if tiles.width == ptx::PANEL { tiles.columns as u32 / 2 } else { 0 });
            add_quads(own, queries.from(queries.first + skipped as i32 + lanes::first_column()), true, tiles);
        } else {
            add_quads(own, queries, false, tiles);
        }
    } else {
        add_quads(own, queries, false, tiles);
    }
}

/// Adds a lane's sums. If the block `is_cut`, `queries` start at the lane's first.
#[cube]
fn add_quads(own: u64, queries: Run, #[comptime] is_cut: bool, #[comptime] tiles: BackwardTiles) {
    #[unroll]
    for panel in 0..comptime!(tiles.q_gradient_panels()) {
        let sums = comptime!(tiles.q_gradient_panel(panel).result);
        #[unroll]
        for octet in 0..comptime!(sums.len / 4) {
            let address = own + comptime!(((panel * 4 * tiles.columns / 8 + octet) * OCTET_BYTES) as u64);
            let quad = comptime!(sums.chunk(octet, 4));
            if is_cut {
                #[unroll]
                for i in 0..4usize {
                    ptx::add_if(
                        queries.has(comptime!((octet * 8 + i % 2) as i32)),
                        address + comptime!(4 * i as u64),
                        quad,
                        i,
                    );
                }
            } else {
                ptx::add_quad(address, quad);
            }
        }
    }
}
