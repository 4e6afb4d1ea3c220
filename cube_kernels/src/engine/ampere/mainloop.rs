//! One work item of the Ampere forward pass, up to its epilogue. Batches, packs and caches differ only in the loads.

use super::{
    load::{load_keys, load_slots, load_tile},
    tiles::WarpTiles,
};
use crate::{
    algorithm::{Columns, Output, Rows, Softmax, Targets},
    engine::tensor_core::{Attended, Warp, first_column, first_row, lane, read_result, warp_fragment, write_rounded},
    geometry::{Job, KernelParams, Pages, RowRange},
    launch::View,
    schedule::{BlockLists, BlockListsLaunch, Slot, Step, Steps, WorkItem},
    tile::{Buffers, Fragment, SharedMemory, Tile, ptx},
};
use cubecl::prelude::*;

/// What both forward kernels take.
#[derive(CubeType, CubeLaunch)]
pub struct Forward {
    q: View,
    k: View,
    v: View,
    pub params: KernelParams,
    lists: BlockLists,
    pages: Pages,
    pub output: Output,
}

impl Forward {
    pub fn bind(job: Job<'_>, tiles: WarpTiles, lists: BlockListsLaunch, targets: Targets<'_>) -> ForwardLaunch {
        let [q, k, v] = tiles.operands.readable(job).each_ref().map(View::read);
        let (pages, output) = (Pages::bind(job.inputs), Output::bind(job, targets));
        ForwardLaunch { q, k, v, params: job.params(), lists, pages, output }
    }
}

/// The tiles of a cube, or of one decoding warp.
#[derive(CubeType)]
pub struct Memory {
    q: Tile,
    k: Tile,
    v: Tile,
    #[cube(comptime)]
    tiles: WarpTiles,
}

#[cube]
impl Memory {
    /// Also declares the registers of the products.
    pub fn new(shared: SharedMemory, #[comptime] buffers: [Buffers; 3], #[comptime] tiles: WarpTiles) -> Memory {
        ptx::declare(comptime!(tiles.forward_products().registers()));
        let (q, k) = (shared.tile(comptime!(buffers[0]), 0u32), shared.tile(comptime!(buffers[1]), 0u32));
        Memory { q, k, v: shared.tile(comptime!(buffers[2]), 0u32), tiles }
    }
}

/// The first strip of this unit's warp.
#[cube]
fn own_strip(#[comptime] tiles: WarpTiles) -> u32 {
    UNIT_POS_X / 32 * comptime!(if tiles.is_decode() { 0 } else { tiles.strips as u32 })
}

/// From a finished S to P in its registers, and O rescaled for it.
#[cube]
fn softmax_step(softmax: &mut Softmax, rows: &Rows, step: Step, #[comptime] tiles: WarpTiles) {
    let (products, first) = (comptime!(tiles.forward_products()), step.tile * comptime!(tiles.columns as i32));
    let mut scores = read_result(products.s);
    softmax.step::<Warp>(rows, Columns { own: first + first_column(), first, partial: step.partial }, &mut scores);
    ptx::scale_rows(products.o.result, &softmax.correction, comptime!(rows.fragment.rows));
    write_rounded(products.p, &scores);
}

#[cube]
impl Forward {
    /// Starts to load tile number `tile` of `keys` from `view`, which is K or V.
    fn load_step(&self, view: &View, keys: RowRange, tile: i32, to: Tile, #[comptime] tiles: WarpTiles) {
        load_keys(view, &self.pages, keys.from(tile * comptime!(tiles.columns as i32)), to, tiles.warps);
    }

    /// The warps of a cube share one buffer for K and one for V. Q and the first K are on their way.
    ///
    /// ```text
    /// for each step j:
    ///     barrier: K[j] has arrived, and no warp still reads V[j - 1];  start V[j]
    ///     S = Q K[j]^T
    ///     barrier: V[j] has arrived, and no warp still reads K[j];      start K[j + 1]
    ///     P = softmax step;  O = O * correction + P V[j]
    /// ```
    fn mainloop(&self, memory: &Memory, rows: &Rows, keys: RowRange, steps: Steps, softmax: &mut Softmax) {
        let (tiles, products) = (comptime!(memory.tiles), comptime!(memory.tiles.forward_products()));
        let q = memory.q.down(own_strip(tiles), 16usize);
        for index in 0..steps.count {
            let step = steps.at(&self.lists, index);
            let next = steps.at(&self.lists, min(index + 1, steps.count - 1)).tile;
            ptx::cp_async_wait_all();
            self.load_step(&self.v, keys, step.tile, memory.v, tiles);
            ptx::mma_tiles(products.s, q, memory.k.t());
            ptx::cp_async_wait_all();
            if index + 1 < steps.count {
                self.load_step(&self.k, keys, next, memory.k, tiles);
            }
            softmax_step(softmax, rows, step, tiles);
            ptx::mma_registers(products.o, products.p, memory.v);
        }
    }

    /// A decoding warp has its buffers to itself, so it refills each at once and always has two loads in flight.
    /// Q and the first K are one group of copies, and the first V is a second.
    ///
    /// ```text
    /// for each step j:
    ///     wait for K[j];  S = Q K[j]^T;  warp barrier: no lane still reads K[j];  start K[j + 1]
    ///     P = softmax step
    ///     wait for V[j];  O = O * correction + P V[j];  warp barrier: no lane still reads V[j];  start V[j + 1]
    /// ```
    fn decode_mainloop(&self, memory: &Memory, rows: &Rows, keys: RowRange, steps: Steps, softmax: &mut Softmax) {
        let (tiles, products) = (comptime!(memory.tiles), comptime!(memory.tiles.forward_products()));
        for index in 0..steps.count {
            let step = steps.at(&self.lists, index);
            let next = steps.at(&self.lists, min(index + 1, steps.count - 1)).tile;
            ptx::cp_async_wait_earlier();
            ptx::mma_tiles(products.s, memory.q, memory.k.t());
            ptx::warp_sync();
            if index + 1 < steps.count {
                self.load_step(&self.k, keys, next, memory.k, tiles);
            }
            softmax_step(softmax, rows, step, tiles);
            ptx::cp_async_commit();
            ptx::cp_async_wait_earlier();
            ptx::mma_registers(products.o, products.p, memory.v);
            ptx::warp_sync();
            if index + 1 < steps.count {
                self.load_step(&self.v, keys, next, memory.v, tiles);
            }
            ptx::cp_async_commit();
        }
    }

    /// The cube has `warps`, which matters if each has tiles of its own.
    pub fn attend(&self, memory: &Memory, item: WorkItem, #[comptime] warps: usize) -> Attended {
        let (params, tiles, tiling) = (&self.params, comptime!(memory.tiles), comptime!(memory.tiles.tiling(false)));
        let is_decode = comptime!(tiles.is_decode());
        let slot = item.slot(params, if is_decode { lane() / 4 } else { UNIT_POS_X / 4 }, tiling);
        let site = params.site::<Warp>(item.segment, slot.head);
        let bounds = item.bounds(params, &site, tiling);
        let steps = if is_decode {
            // The warps of all splits interleave their steps, since memory is faster when they read close to each other.
            let (warp, warps) = (ptx::uniform(UNIT_POS_X / 32) as i32, comptime!(warps as i32));
            Steps::interleaved(bounds, &self.lists, item.split * warps + warp, item.splits * warps, tiling)
        } else {
            Steps::new(bounds, &self.lists, item, tiling)
        };
        let keys = item.keys(params, bounds, tiling);
        if steps.count > 0 {
            if comptime!(tiles.packs_gqa) {
                load_slots(&self.q, params, item, memory.q, tiles);
            } else {
                load_tile(
                    &self.q,
                    item.segment.range(false, item.head, bounds.first_row, bounds.end_row),
                    memory.q,
                    tiles.warps,
                );
            }
            let first = steps.at(&self.lists, 0i32).tile;
            self.load_step(&self.k, keys, first, memory.k, tiles);
            if is_decode {
                ptx::cp_async_commit();
                self.load_step(&self.v, keys, first, memory.v, tiles);
                ptx::cp_async_commit();
            }
        }
        let query =
            if comptime!(tiles.packs_gqa) { slot.query } else { bounds.first_row + first_row(own_strip(tiles)) };
        let row_step = comptime!(if tiles.packs_gqa { 1 } else { 8 });
        let fragment = comptime!(Fragment { row_step, ..warp_fragment(tiles.strips, tiles.columns, false) });
        let rows = Rows::new::<Warp>(params, &site, bounds, query, fragment);
        let mut softmax = Softmax::new(fragment);
        ptx::clear(comptime!(tiles.forward_products().o.result));
        if is_decode {
            self.decode_mainloop(memory, &rows, keys, steps, &mut softmax);
        } else {
            self.mainloop(memory, &rows, keys, steps, &mut softmax);
        }
        Attended { segment: item.segment, slot: Slot { head: slot.head, query }, site, scale: rows.scale, softmax }
    }
}
