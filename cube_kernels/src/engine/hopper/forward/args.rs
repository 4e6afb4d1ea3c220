//! What the producer and the consumers both see: the kernel's arguments and its shared memory.

use super::{epilogue::Epilogue, quantize::Scales};
use crate::{
    engine::{
        common::Side,
        hopper::{
            pipeline::{ItemQueue, Pipeline, Release},
            tiles::{ForwardLayout, ForwardTiles, GROUP_ROWS},
            tma::{TmaBias, TmaSide, TmaTensor, key_window},
        },
    },
    geometry::{Bounds, KernelParams, Pages, RowRange, Tiling},
    schedule::{BlockLists, Scheduler, Steps, WorkCounter, WorkItem},
    tile::{SharedMemory, Tile},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Args {
    pub q: TmaTensor,
    /// K and V, for TMA or else as the codes of an FP8 cache.
    pub maps: ComptimeOption<TmaSide>,
    pub codes: ComptimeOption<Side>,
    /// With eight bits.
    pub scales: ComptimeOption<Scales>,
    pub bias: ComptimeOption<TmaBias>,
    pub params: KernelParams,
    pub pages: Pages,
    pub lists: BlockLists,
    pub counter: WorkCounter,
    pub scheduler: Scheduler,
    pub epilogue: Epilogue,
}

#[derive(CubeType)]
pub(super) struct Memory {
    pub shared: SharedMemory,
    pub k_pipeline: Pipeline,
    pub v_pipeline: Pipeline,
    #[cube(comptime)]
    pub layout: ForwardLayout,
    #[cube(comptime)]
    pub tiles: ForwardTiles,
}

#[cube]
impl Memory {
    pub fn new(#[comptime] tiles: ForwardTiles) -> Memory {
        let layout = comptime!(tiles.layout());
        let shared = SharedMemory::new(layout.bytes);
        let release = comptime!(Release::ByWarp { cubes: tiles.cubes() });
        let k_pipeline = Pipeline::new(shared, layout.k_barriers, release);
        let v_pipeline = Pipeline::new(shared, layout.v_barriers, release);
        Memory { shared, k_pipeline, v_pipeline, layout, tiles }
    }

    pub fn queue(&self, group: u32) -> ItemQueue {
        ItemQueue::new(self.shared.piece(self.layout.queues, group), self.layout.queue)
    }

    /// A warpgroup's queries of the cube's `nth` item.
    pub fn q(&self, group: u32, nth: u32) -> Tile {
        self.shared.stage(self.layout.q_stages, nth).tile(self.layout.q, group)
    }

    pub fn k(&self, iter: u32) -> Tile {
        self.shared.staged_tile(self.layout.k, iter)
    }

    /// It comes and goes with K.
    pub fn bias(&self, iter: u32) -> Tile {
        self.shared.staged_tile(self.layout.bias, iter)
    }

    pub fn v(&self, iter: u32) -> Tile {
        self.shared.staged_tile(self.layout.v, iter)
    }
}

/// The key from which step `index` is loaded.
#[cube]
pub(super) fn first_key(args: &Args, steps: Steps, index: i32, bounds: Bounds, #[comptime] keys: usize) -> i32 {
    key_window(&args.params, steps.at(&args.lists, index).tile * comptime!(keys as i32), bounds.end_column, keys)
}

/// A warpgroup's share of an item's queries.
#[cube]
pub(super) fn own_queries(queries: RowRange, group: u32) -> RowRange {
    queries.from(queries.first + group as i32 * comptime!(GROUP_ROWS as i32))
}

/// The queries of slot number `index` of a tile that packs GQA.
#[cube]
pub(super) fn slot_queries(params: &KernelParams, item: WorkItem, index: u32, #[comptime] tiling: Tiling) -> RowRange {
    let slot = item.slot(params, index, tiling);
    item.segment.range(false, slot.head, slot.query, item.segment.queries)
}
