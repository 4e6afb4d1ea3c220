//! One work item of the Ampere forward pass, up to its epilogue. Batches, packs and caches differ only in the loads.

use super::{
    load::{BiasView, StepKeys, load_keys, load_scales, load_slots, load_tile, read_scales},
    tiles::{ForwardBuffers, Mainloop, WarpTiles, Widening},
};
use crate::{
    algorithm::{Columns, Output, Rows, Softmax, Targets},
    engine::tensor_core::{
        Attended, Fp8Rows, Sharing, Warp, bias_registers, first_column, first_row, lane, piece_registers, read_bias,
        read_result, rescale, widen_tile, write_rounded,
    },
    geometry::{Job, KernelParams, Pages, RowRange},
    launch::{Manner, Real, View, after_wait},
    problem::Arrangement,
    schedule::{BlockLists, BlockListsLaunch, Slot, Step, Steps, WorkItem},
    tile::{SharedMemory, Tile, ptx},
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
    /// The kernel finds its first item while the one before it still runs.
    #[cube(comptime)]
    is_early: bool,
}

impl Forward {
    pub fn bind(job: Job<'_>, tiles: WarpTiles, lists: BlockListsLaunch, targets: Targets<'_>) -> ForwardLaunch {
        let [q, k, v] = tiles.operands.readable(job).each_ref().map(View::read);
        let (pages, output) = (Pages::bind(job), Output::bind(job, targets));
        let bias = BiasView::bind(job, tiles.bias);
        // Nothing would keep the loads of a rule, of its lists or of a pack's items behind the wait.
        let is_packed = matches!(job.problem.arrangement, Arrangement::Packed(_));
        let is_early = job.inputs.captures.is_empty() && job.rule.keep.is_none() && !is_packed;
        ForwardLaunch { q, k, v, bias, params: job.params(), lists, pages, output, is_early }
    }
}

impl ForwardLaunch {
    pub fn manner(&self) -> Manner {
        if self.is_early { Manner::Early } else { Manner::Plain }
    }
}

/// The tiles of a cube, or of one decoding warp.
#[derive(CubeType)]
pub struct Memory {
    q: Tile,
    k: Tile,
    v: Tile,
    /// If K and V are widened in registers.
    k_scales: Tile,
    v_scales: Tile,
    /// It comes and goes with V.
    bias: Tile,
    #[cube(comptime)]
    tiles: WarpTiles,
}

#[cube]
impl Memory {
    /// Also declares the registers of the products.
    pub fn new(shared: SharedMemory, #[comptime] buffers: ForwardBuffers, #[comptime] tiles: WarpTiles) -> Memory {
        ptx::declare(comptime!(tiles.forward_products().registers()));
        ptx::declare(comptime!(vec![bias_registers(tiles.bias, tiles.forward_fragment())]));
        ptx::declare(comptime!(vec![piece_registers(), ptx::factor_registers(tiles.columns)]));
        let (k_scales, v_scales) = (shared.tile(buffers.scales, 0u32), shared.tile(buffers.scales, 1u32));
        let (q, k, v) = (shared.tile(buffers.q, 0u32), shared.tile(buffers.k, 0u32), shared.tile(buffers.v, 0u32));
        Memory { q, k, v, k_scales, v_scales, bias: shared.tile(buffers.bias, 0u32), tiles }
    }

    /// K if `side` is 0, and else V.
    fn side(&self, #[comptime] side: usize) -> Tile {
        if comptime!(side == 0) { self.k } else { self.v }
    }

    fn scales(&self, #[comptime] side: usize) -> Tile {
        if comptime!(side == 0) { self.k_scales } else { self.v_scales }
    }

    /// Waits until the whole cube's copies have arrived, and K or V is ready for its product.
    fn wait_for_cube(&self, #[comptime] side: usize) {
        if comptime!(self.tiles.widening.is_some()) {
            ptx::cp_async_commit();
            ptx::cp_async_wait(0usize);
            widen_tile(self.side(side), comptime!(32 * self.tiles.warps));
        }
        ptx::cp_async_wait_all();
    }

    /// The same for a decoding warp, whose latest copies may still be on their way.
    fn wait_for_warp(&self, #[comptime] side: usize) {
        ptx::cp_async_wait_earlier();
        if comptime!(self.tiles.widening == Some(Widening::InRegisters)) {
            read_scales(self.scales(side), side, comptime!(self.tiles.operands.k.format));
        } else if comptime!(self.tiles.widening.is_some()) {
            widen_tile(self.side(side), 32usize);
            ptx::warp_sync();
        }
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
    /// Starts to load a step's K if `side` is 0, and else its V.
    fn load_step(&self, memory: &Memory, #[comptime] side: usize, own: StepKeys) {
        let (tiles, to) = (comptime!(memory.tiles), memory.side(side));
        let view = if comptime!(side == 0) { self.k.alias() } else { self.v.alias() };
        if comptime!(tiles.widening == Some(Widening::InPlace)) {
            let rows = Fp8Rows::locate(
                &self.pages,
                own.range,
                comptime!(Sharing { layout: to.layout, units: 32 * tiles.warps }),
            );
            rows.copy(&view, &self.pages, side, 0usize, to, true);
        } else {
            load_keys(&view, &self.pages, own, to, tiles.warps);
        }
        if comptime!(tiles.widening == Some(Widening::InRegisters)) {
            load_scales(&self.pages, side, own, memory.scales(side));
        }
    }

    /// Starts to load the V of a step, and its bias.
    fn load_values(&self, memory: &Memory, queries: RowRange, keys: RowRange, tile: i32) {
        let tiles = comptime!(memory.tiles);
        self.load_step(memory, 1usize, StepKeys::new(&self.pages, keys, tile, tiles));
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
            memory.wait_for_cube(0usize);
            if comptime!(tiles.pipeline != Mainloop::Short) || index > 0 {
                self.load_values(memory, queries, keys, step.tile);
            }
            ptx::mma_tiles(products.s, q, memory.k.t());
            memory.wait_for_cube(1usize);
            if index + 1 < steps.count {
                self.load_step(memory, 0usize, StepKeys::new(&self.pages, keys, next, tiles));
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
        let products = comptime!(memory.tiles.forward_products());
        for index in 0..steps.count {
            let step = steps.at(&self.lists, index);
            let next = steps.at(&self.lists, min(index + 1, steps.count - 1)).tile;
            let next = StepKeys::new(&self.pages, keys, next, comptime!(memory.tiles));
            memory.wait_for_warp(0usize);
            ptx::mma_tiles(products.s, memory.q, memory.k.t());
            ptx::warp_sync();
            if index + 1 < steps.count {
                self.load_step(memory, 0usize, next);
            }
            softmax_step(softmax, rows, step, memory);
            ptx::cp_async_commit();
            memory.wait_for_warp(1usize);
            ptx::mma_registers(products.o, products.p, memory.v);
            ptx::warp_sync();
            if index + 1 < steps.count {
                self.load_step(memory, 1usize, next);
            }
            ptx::cp_async_commit();
        }
    }

    /// An early kernel waits here, and finds the pages of the `keys` only afterwards.
    fn waited(&self, keys: RowRange, steps: Steps) -> RowRange {
        let batch = if comptime!(self.is_early) { after_wait(keys.batch, steps.count) } else { keys.batch };
        keys.moved(batch, keys.first)
    }

    /// For a cube that has no item. If all ended without a wait, the next kernel could overtake the one before.
    pub fn idle(&self) {
        if comptime!(self.is_early) {
            after_wait(0i32, 0i32);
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
        let keys = self.waited(item.keys(params, bounds, tiling), steps);
        let queries = item.segment.range(false, item.head, bounds.first_row, bounds.end_row);
        if steps.count > 0 {
            let first = steps.at(&self.lists, 0i32).tile;
            let own = StepKeys::new(&self.pages, keys, first, tiles);
            if comptime!(tiles.packs_gqa) {
                load_slots(&self.q, params, item, memory.q, tiles);
            } else {
                load_tile(&self.q, queries, memory.q, tiles.warps);
            }
            self.load_step(memory, 0usize, own);
            if is_decode {
                ptx::cp_async_commit();
                self.load_step(memory, 1usize, own);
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
