//! What the producer and the consumers both see: the kernel's arguments and its shared memory.

use crate::{
    algorithm::Statistics,
    engine::{
        common::Side,
        hopper::{
            pipeline::{ItemQueue, Pipeline, Release},
            tiles::{BackwardLayout, BackwardTiles},
            tma::{TmaBias, TmaSide, key_window},
        },
        tensor_core::QueryBlocks,
    },
    geometry::{Bounds, KernelParams, RowRange, Tiling},
    schedule::{BlockLists, Scheduler, WorkCounter, WorkItem},
    tile::{SharedMemory, Tile},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Args {
    pub rows: TmaSide,
    pub columns: TmaSide,
    pub bias: ComptimeOption<TmaBias>,
    pub params: KernelParams,
    pub lists: BlockLists,
    pub counter: WorkCounter,
    pub scheduler: Scheduler,
    pub blocks: QueryBlocks,
    pub statistics: Statistics,
    pub gradients: Side,
}

/// See [`BackwardLayout`].
#[derive(CubeType)]
pub(super) struct Memory {
    shared: SharedMemory,
    pub row_qk: Tile,
    pub row_vo: Tile,
    pub queue: ItemQueue,
    pub pipeline: Pipeline,
    pub ds_barrier: u32,
    #[cube(comptime)]
    pub layout: BackwardLayout,
    #[cube(comptime)]
    pub tiles: BackwardTiles,
}

#[cube]
impl Memory {
    pub fn new(#[comptime] tiles: BackwardTiles) -> Memory {
        let layout = comptime!(tiles.layout());
        let shared = SharedMemory::new(layout.bytes);
        let (row_qk, row_vo) = (shared.tile(layout.row_qk, 0u32), shared.tile(layout.row_vo, 0u32));
        let has_statistics = comptime!(tiles.kind.is_transposed());
        let release = comptime!(if has_statistics { Release::ByLane } else { Release::ByWarp { cubes: 1 } });
        let (queue, pipeline) = (ItemQueue::new(shared, layout.queue), Pipeline::new(shared, layout.barriers, release));
        let ds_barrier = shared.piece(layout.ds_barrier, 0u32).word(0u32);
        Memory { shared, row_qk, row_vo, queue, pipeline, ds_barrier, layout, tiles }
    }

    /// With the rows of the cube's `nth` item.
    pub fn of_item(&self, nth: u32) -> Memory {
        let (shared, layout, tiles) = (self.shared, comptime!(self.layout), comptime!(self.tiles));
        let (row_qk, row_vo) = (shared.staged_tile(layout.row_qk, nth), shared.staged_tile(layout.row_vo, nth));
        let (queue, pipeline, ds_barrier) = (self.queue, self.pipeline, self.ds_barrier);
        Memory { shared, row_qk, row_vo, queue, pipeline, ds_barrier, layout, tiles }
    }

    pub fn qk(&self, iter: u32) -> Tile {
        self.shared.staged_tile(self.layout.qk, iter)
    }

    pub fn vo(&self, iter: u32) -> Tile {
        self.shared.staged_tile(self.layout.vo, iter)
    }

    pub fn statistics(&self, iter: u32) -> Tile {
        self.shared.staged_tile(self.layout.statistics, iter)
    }

    pub fn bias(&self, iter: u32) -> Tile {
        self.shared.staged_tile(self.layout.bias, iter)
    }

    pub fn ds(&self, iter: u32) -> Tile {
        self.shared.stage(self.layout.exchanges, iter).tile(self.layout.ds, 0u32)
    }

    pub fn p(&self, iter: u32) -> Tile {
        self.shared.stage(self.layout.exchanges, iter).tile(self.layout.p, 0u32)
    }
}

/// The rows that a cube's own tiles are loaded from.
#[cube]
pub(super) fn rows_of(params: &KernelParams, item: WorkItem, bounds: Bounds, #[comptime] tiling: Tiling) -> RowRange {
    let (start, end) = (bounds.first_row, bounds.end_row);
    let first = if comptime!(tiling.transposed) { key_window(params, start, end, tiling.rows) } else { start };
    item.segment.range(tiling.transposed, item.head, first, end)
}

/// Where a step's `columns` are loaded from.
#[cube]
pub(super) fn loaded_columns(params: &KernelParams, columns: RowRange, #[comptime] tiling: Tiling) -> RowRange {
    if comptime!(tiling.transposed) {
        columns
    } else {
        columns.from(key_window(params, columns.first, columns.end, tiling.columns))
    }
}
