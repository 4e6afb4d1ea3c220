//! A step's share of dQ, which needs both warpgroups' dS. It is computed transposed, as `K^T dS^T`.
//!
//! The accumulator has a block for each tile of queries, in the order of the registers that fill it:
//! `[16 channels, 8 queries, lane, 4]`. Lane `4 * c + p` has channels `c` and `c + 8` of the pair `p` of queries.

use super::args::Memory;
use crate::{
    engine::{
        hopper::tiles::{BackwardTiles, PANEL},
        tensor_core::{QueryBlocks, first_column, lane, warp_in_group},
    },
    geometry::RowRange,
    tile::{GlobalTile, Product, Registers, TileLayout, ptx},
};
use cubecl::prelude::*;

/// Stands for a block before an item's first step.
const NO_BLOCK: u32 = u32::MAX;

impl BackwardTiles {
    pub(super) fn dq_width(self) -> usize {
        self.width(self.operands.q)
    }

    /// Whether the warpgroups share out the panels of dQ, and not its queries.
    fn splits_dq_panels(self) -> bool {
        self.dq_width() % (2 * PANEL) == 0
    }

    /// One step's block of the accumulator. A row is four registers of a warp.
    pub(super) fn dq_block(self) -> TileLayout {
        TileLayout::floats(self.dq_width() / 16 * self.columns / 8, 4 * 32)
    }

    /// The channels and the queries that lie before those of the second warpgroup.
    fn second_dq_corner(self) -> (usize, usize) {
        if self.splits_dq_panels() { (self.dq_width() / 2, 0) } else { (0, self.columns / 2) }
    }

    /// A warpgroup's half.
    pub(super) fn dq(self) -> Registers {
        Registers::new("dq", self.columns * self.dq_width() / 256)
    }

    fn dq_panels(self) -> usize {
        self.dq_width() / PANEL / if self.splits_dq_panels() { 2 } else { 1 }
    }

    fn dq_panel(self, panel: usize) -> Product {
        let result = self.dq().chunk(panel, self.dq().len / self.dq_panels());
        Product { result, strips: 1, depth: self.rows, accumulate: false }
    }
}

/// Where a step's share belongs.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct DqTarget {
    /// The number of a block of the accumulator.
    pub block: u32,
    pub queries: RowRange,
}

/// The target of the step before, where dQ lags.
#[derive(CubeType)]
pub(super) struct PendingDq {
    block: u32,
    first_query: i32,
}

#[cube]
impl PendingDq {
    pub fn none() -> PendingDq {
        PendingDq { block: NO_BLOCK, first_query: 0i32 }
    }

    pub fn exists(&self) -> bool {
        self.block != NO_BLOCK
    }

    /// `queries` are any of the same sequence.
    pub fn target(&self, queries: RowRange) -> DqTarget {
        DqTarget { block: self.block, queries: queries.from(self.first_query) }
    }

    pub fn set(&mut self, target: DqTarget) {
        self.block = target.block;
        self.first_query = target.queries.first;
    }
}

/// Starts the dQ of iteration `iter`, whose dS both warpgroups have written.
#[cube]
pub(super) fn start_dq(memory: &Memory, group: u32, iter: u32) {
    let (tiles, corner) = (comptime!(memory.tiles), comptime!(memory.tiles.second_dq_corner()));
    let (k, ds) = (memory.row_qk.across(group, comptime!(corner.0)), memory.ds(iter).down(group, comptime!(corner.1)));
    ptx::wgmma_fence();
    #[unroll]
    for panel in 0..comptime!(tiles.dq_panels()) {
        ptx::wgmma_tiles(comptime!(tiles.dq_panel(panel)), k.across(comptime!(panel as u32), PANEL).t(), ds.t());
    }
    ptx::wgmma_commit();
}

/// Waits until every warp has published the step before `iter`.
#[cube]
pub(super) fn wait_for_ds(memory: &Memory, iter: u32) {
    ptx::mbarrier_wait(memory.ds_barrier, (iter & 1) ^ 1);
}

/// Tells all warps that this one has written this step's dS, and has read the last step's.
#[cube]
pub(super) fn publish_ds(memory: &Memory) {
    ptx::warp_sync();
    ptx::mbarrier_arrive_if(lane() == 0, memory.ds_barrier);
}

/// Adds the warpgroup's dQ to the accumulator. Going straight from the registers is a little faster than a bulk add,
/// since shared memory is what limits this kernel.
#[cube]
pub(super) fn add_dq(blocks: &QueryBlocks, group: u32, to: DqTarget, #[comptime] tiles: BackwardTiles) {
    let (block, queries) = (blocks.dq_accum(to.block, comptime!(tiles.dq_block())), to.queries);
    let (corner, warp_rows) = (comptime!(tiles.second_dq_corner()), comptime!(tiles.columns / 8));
    let group_rows = comptime!((corner.0 / 16 * warp_rows + corner.1 / 8) as u32);
    let own = block.from(group * group_rows + warp_in_group() * comptime!(warp_rows as u32), lane() * 4);
    if comptime!(queries.may_start_early) {
        // In a pack, a block at either end of the sequence holds other sequences' queries too.
        if queries.is_cut(tiles.columns) {
            let skipped = group * comptime!(corner.1 as u32);
            add_quads(own, queries.from(queries.first + skipped as i32 + first_column()), true, tiles);
        } else {
            add_quads(own, queries, false, tiles);
        }
    } else {
        add_quads(own, queries, false, tiles);
    }
}

/// Adds a lane's registers. If the block `is_cut`, `queries` start at the lane's first.
#[cube]
fn add_quads(own: GlobalTile, queries: RowRange, #[comptime] is_cut: bool, #[comptime] tiles: BackwardTiles) {
    #[unroll]
    for panel in 0..comptime!(tiles.dq_panels()) {
        let sums = comptime!(tiles.dq_panel(panel).result);
        #[unroll]
        for octet in 0..comptime!(sums.len / 4) {
            let (row, quad) = (comptime!(panel * 4 * tiles.columns / 8 + octet), comptime!(sums.chunk(octet, 4)));
            if is_cut {
                #[unroll]
                for i in 0..4usize {
                    ptx::add_if(queries.has(comptime!((octet * 8 + i % 2) as i32)), own.at(row, i), quad, i);
                }
            } else {
                ptx::add_quad(own.at(row, 0usize), quad);
            }
        }
    }
}
