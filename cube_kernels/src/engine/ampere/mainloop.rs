//! One work item of the Ampere forward pass, up to its epilogue. Batches, packs and caches differ only in the loads.

use super::{
    load::{BiasView, load_keys, load_slots, load_tile},
    tiles::{Mainloop, WarpTiles},
};
use crate::{
    algorithm::{Columns, Output, Rows, Softmax, Targets},
    engine::tensor_core::{
        Attended, Warp, bias_registers, first_column, first_row, lane, read_bias, read_result, rescale, write_rounded,
    },
    geometry::{Job, KernelParams, Pages, RowRange},
    launch::{Real, View},
    schedule::{BlockLists, BlockListsLaunch, Slot, Step, Steps, WorkItem},
    tile::{Buffers, SharedMemory, Tile, ptx},
};
use cubecl::prelude::*;

/// What both forward kernels take.
#[derive(CubeType, CubeLaunch)]
pub struct Forward {
    q: View,
    k: View,
    v: View,
    bias: ComptimeOption<BiasView>,
    pub params: KernelParams,
    lists: BlockLists,
    pages: Pages,
    pub output: Output,
}

impl Forward {
    pub fn bind(job: Job<'_>, tiles: WarpTiles, lists: BlockListsLaunch, targets: Targets<'_>) -> ForwardLaunch {
        let [q, k, v] = tiles.operands.readable(job).each_ref().map(View::read);
        let (pages, output) = (Pages::bind(job.inputs), Output::bind(job, targets));
        let bias = BiasView::bind(job, tiles.bias);
        ForwardLaunch { q, k, v, bias, params: job.params(), lists, pages, output }
    }
}

/// The tiles of a cube, or of one decoding warp.
#[derive(CubeType)]
pub struct Memory {
    q: Tile,
    k: Tile,
    v: Tile,
    /// It comes and goes with V.
    bias: Tile,
    #[cube(comptime)]
    tiles: WarpTiles,
}

#[cube]
impl Memory {
    /// Also declares the registers of the products.
    pub fn new(shared: SharedMemory, #[comptime] buffers: [Buffers; 4], #[comptime] tiles: WarpTiles) -> Memory {
        ptx::declare(comptime!(tiles.forward_products().registers()));
        let (q, k) = (shared.tile(comptime!(buffers[0]), 0u32), shared.tile(comptime!(buffers[1]), 0u32));
        ptx::declare(comptime!(vec![bias_registers(tiles.bias, tiles.forward_fragment())]));
        let (v, bias) = (shared.tile(comptime!(buffers[2]), 0u32), shared.tile(comptime!(buffers[3]), 0u32));
        Memory { q, k, v, bias, tiles }
    }
}

/// The first strip of this unit's warp.
#[cube]
fn own_strip(#[comptime] tiles: WarpTiles) -> u32 {
    UNIT_POS_X / 32 * comptime!(if tiles.is_decode() { 0 } else { tiles.strips as u32 })
}

/// From a finished S to P in its registers, and O rescaled for it.
#[cube]
fn softmax_step(softmax: &mut Softmax, rows: &Rows, step: Step, memory: &Memory) {
    let tiles = comptime!(memory.tiles);
    let (products, first) = (comptime!(tiles.forward_products()), step.tile * comptime!(tiles.columns as i32));
    let bias = if comptime!(tiles.bias.is_some()) {
        read_bias(memory.bias.down(own_strip(tiles), 16usize), 0u32, comptime!(rows.fragment))
    } else {
        Sequence::<Real>::new()
    };
    let mut scores = read_result(products.s);
    softmax.step::<Warp>(rows, Columns { own: first + first_column(), first, step }, &mut scores, &bias);
    rescale(&*softmax, products.o.result, tiles.rescales_lazily);
    write_rounded(products.p, &scores);
}

#[cube]
impl Forward {
    /// Starts to load tile number `tile` of `keys` from `view`, which is K or V.
    fn load_step(&self, view: &View, keys: RowRange, tile: i32, to: Tile, #[comptime] tiles: WarpTiles) {
        load_keys(view, &self.pages, keys.from(tile * comptime!(tiles.columns as i32)), to, tiles.warps);
    }

    /// Starts to load the V of a step, and its bias.
    fn load_values(&self, memory: &Memory, queries: RowRange, keys: RowRange, tile: i32) {
        let tiles = comptime!(memory.tiles);
        self.load_step(&self.v, keys, tile, memory.v, tiles);
        #[comptime]
        if let ComptimeOption::Some(bias) = &self.bias {
            let first = tile as u32 * comptime!(tiles.columns as u32);
            bias.load(queries, first, memory.bias, tiles.warps, comptime!(tiles.pipeline == Mainloop::Short));
        }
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
    fn mainloop(
        &self,
        memory: &Memory,
        rows: &Rows,
        queries: RowRange,
        keys: RowRange,
        steps: Steps,
        softmax: &mut Softmax,
    ) {
        let (tiles, products) = (comptime!(memory.tiles), comptime!(memory.tiles.forward_products()));
        let q = memory.q.down(own_strip(tiles), 16usize);
        for index in 0..steps.count {
            let step = steps.at(&self.lists, index);
            let next = steps.at(&self.lists, min(index + 1, steps.count - 1)).tile;
            ptx::cp_async_wait_all();
            if comptime!(tiles.pipeline != Mainloop::Short) || index > 0 {
                self.load_values(memory, queries, keys, step.tile);
            }
            ptx::mma_tiles(products.s, q, memory.k.t());
            ptx::cp_async_wait_all();
            if index + 1 < steps.count {
                self.load_step(&self.k, keys, next, memory.k, tiles);
            }
            softmax_step(softmax, rows, step, memory);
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
            softmax_step(softmax, rows, step, memory);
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
            Steps::of_warp(
                bounds,
                &self.lists,
                item,
                ptx::uniform(UNIT_POS_X / 32) as i32,
                comptime!(warps as i32),
                tiling,
            )
        } else {
            Steps::new(bounds, &self.lists, item, tiling)
        };
        let keys = item.keys(params, bounds, tiling);
        let queries = item.segment.range(false, item.head, bounds.first_row, bounds.end_row);
        if steps.count > 0 {
            if comptime!(tiles.packs_gqa) {
                load_slots(&self.q, params, item, memory.q, tiles);
            } else {
                load_tile(&self.q, queries, memory.q, tiles.warps);
            }
            let first = steps.at(&self.lists, 0i32).tile;
            self.load_step(&self.k, keys, first, memory.k, tiles);
            if is_decode {
                ptx::cp_async_commit();
                self.load_step(&self.v, keys, first, memory.v, tiles);
                ptx::cp_async_commit();
            } else if comptime!(tiles.pipeline == Mainloop::Short) {
                self.load_values(memory, queries, keys, first);
            }
        }
        let query =
            if comptime!(tiles.packs_gqa) { slot.query } else { bounds.first_row + first_row(own_strip(tiles)) };
        let fragment = comptime!(tiles.forward_fragment());
        let rows =
            Rows::new::<Warp>(params, &site, bounds, self.lists.bits.of(item.segment, slot.head), query, fragment);
        let mut softmax = Softmax::new(fragment);
        ptx::clear(comptime!(tiles.forward_products().o.result));
        if is_decode {
            self.decode_mainloop(memory, &rows, keys, steps, &mut softmax);
        } else {
            self.mainloop(memory, &rows, queries, keys, steps, &mut softmax);
        }
        Attended { segment: item.segment, slot: Slot { head: slot.head, query }, site, scale: rows.scale, softmax }
    }
}
