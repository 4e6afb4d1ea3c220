//! The ring through which the chunks of each step pass, and the products that use them up.
//!
//! ```text
//! Hopper, for each chunk:  wait for its stage;  start its products;  wait for those of the chunk before;  release that
//! Ampere, for each chunk:  barrier: it has arrived, and no warp still reads the one before;  refill that one;  multiply
//! ```

use super::{
    args::{CopiedRows, WideArgs},
    exchange::Exchange,
    tiles::{Chunk, WIDE_UNITS, WideTiles},
};
use crate::{
    engine::{
        hopper::{PAIR_BARRIER, Pipeline, Release, clear_foreign_rows, finish_clearing},
        tensor_core::{Fp8Rows, Sharing, lane, warp_in_group, widen_tile},
    },
    geometry::{Bounds, RowRange},
    schedule::{Step, Steps, WorkItem},
    tile::{Product, RegisterOperand, SharedMemory, Tile, ptx},
};
use cubecl::prelude::*;

#[derive(CubeType)]
pub(super) struct Ring {
    pub shared: SharedMemory,
    pub exchange: Exchange,
    /// On Hopper.
    pub pipeline: Pipeline,
    /// The chunks so far.
    pub iter: u32,
    /// This unit's warpgroup.
    pub group: u32,
    #[cube(comptime)]
    pub tiles: WideTiles,
}

/// Where the chunks of a step come from.
#[derive(CubeType)]
pub(super) struct StepSource {
    pub step: Step,
    pub columns: RowRange,
    /// Ampere's loads run on into the next step, if there is one.
    copied: CopiedRows,
    next: CopiedRows,
    has_next: bool,
    /// The same two, in an FP8 cache.
    codes: Fp8Rows,
    next_codes: Fp8Rows,
}

#[cube]
impl StepSource {
    /// Of step `index`, which exists. `item` holds a query head, unless its tile packs GQA.
    pub fn new(
        args: &WideArgs,
        item: WorkItem,
        bounds: Bounds,
        steps: Steps,
        index: i32,
        #[comptime] tiles: WideTiles,
    ) -> StepSource {
        let tiling = comptime!(tiles.tiling());
        let (step, next) = (steps.at(&args.lists, index), steps.at(&args.lists, min(index + 1, steps.count - 1)));
        let (columns, next_columns) =
            (args.columns_of(item, bounds, step.tile, tiling), args.columns_of(item, bounds, next.tile, tiling));
        let sharing = comptime!(Sharing { layout: tiles.layout().panels.layout, units: WIDE_UNITS });
        let (codes, next_codes) =
            (Fp8Rows::locate(&args.pages, columns, sharing), Fp8Rows::locate(&args.pages, next_columns, sharing));
        let is_paged = args.pages.is_bound();
        let (copied, next) =
            (CopiedRows::of(columns, &args.pages, is_paged), CopiedRows::of(next_columns, &args.pages, is_paged));
        StepSource { step, columns, copied, next, has_next: index + 1 < steps.count, codes, next_codes }
    }
}

#[cube]
impl Ring {
    pub fn new(#[comptime] tiles: WideTiles) -> Ring {
        let layout = comptime!(tiles.layout());
        let shared = SharedMemory::new(layout.bytes);
        Ring {
            shared,
            exchange: Exchange { shared, tiles },
            pipeline: Pipeline::new(shared, layout.barriers, comptime!(Release::ByWarp { cubes: 1 })),
            iter: 0u32,
            group: ptx::uniform(UNIT_POS_X / 128),
            tiles,
        }
    }

    /// One of the two places of a stage.
    pub fn panel(&self, iter: u32, place: u32) -> Tile {
        let layout = comptime!(self.tiles.layout());
        self.shared.stage(layout.stages, iter).tile(layout.panels, place)
    }

    /// On Hopper, a panel of the cube's rows.
    fn row_panel(&self, #[comptime] side: usize, #[comptime] panel: usize) -> Tile {
        let rows = self.shared.tile(comptime!(self.tiles.layout().rows[side]), 0u32);
        rows.across(comptime!(panel as u32), comptime!(self.tiles.line()))
    }

    /// Before an item's first step. On Hopper, it loads the rows.
    pub fn start_item(&self, args: &WideArgs, rows: &CopiedRows) {
        let tiles = comptime!(self.tiles);
        if comptime!(tiles.is_hopper) {
            // The other warpgroup may still be reading the last item's.
            ptx::warpgroup_pair_sync(PAIR_BARRIER);
            #[unroll]
            for side in 0..comptime!(tiles.scored_sides()) {
                #[unroll]
                for panel in 0..comptime!(tiles.channels(side).div_ceil(tiles.line())) {
                    rows.copy(&args.rows, side, panel, self.row_panel(side, panel), true);
                }
            }
            // All units' copies must be visible to the products.
            ptx::cp_async_commit();
            ptx::cp_async_wait(0usize);
            ptx::fence_async();
            ptx::warpgroup_pair_sync(PAIR_BARRIER);
            let own = self.row_panel(0usize, 0usize).down(warp_in_group(), 16usize).from(lane() % 16, lane() / 16 * 8);
            #[unroll]
            for square in 0..comptime!(tiles.held().len / 4) {
                ptx::ldmatrix(comptime!(tiles.held().chunk(square, 4)), own.at(0usize, comptime!(16 * square)), false);
            }
        }
    }

    /// Before the first of some `steps`. On Ampere, it fills all stages but one.
    pub fn start_steps(&self, args: &WideArgs, rows: &CopiedRows, item: WorkItem, bounds: Bounds, steps: Steps) {
        let tiles = comptime!(self.tiles);
        if comptime!(!tiles.is_hopper) {
            // Other warps may still be reading the last step's stages, or this warp's statistics.
            ptx::cube_sync();
            if steps.count > 0 {
                let source = StepSource::new(args, item, bounds, steps, 0i32, tiles);
                #[unroll]
                for number in 0..comptime!(tiles.stages - 1) {
                    self.copy(args, rows, &source, number, self.iter + comptime!(number as u32));
                }
            }
        }
    }

    /// On Ampere, starts to load chunk `number`. Numbers past a step's last count on in the next step.
    fn copy(&self, args: &WideArgs, rows: &CopiedRows, source: &StepSource, #[comptime] number: usize, iter: u32) {
        let chunks = comptime!(self.tiles.chunks());
        let (chunk, is_own) = (comptime!(chunks[number % chunks.len()]), comptime!(number < chunks.len()));
        if comptime!(self.tiles.widens && is_own) {
            self.copy_codes(args, &source.codes, chunk, iter, true);
        } else if comptime!(self.tiles.widens) {
            self.copy_codes(args, &source.next_codes, chunk, iter, source.has_next);
        }
        #[unroll]
        for place in 0..comptime!(if self.tiles.widens { 0 } else { chunk.panels.iter().flatten().count() }) {
            let (to, panel) = (self.panel(iter, comptime!(place as u32)), comptime!(chunk.panels[place].unwrap()));
            if is_own {
                source.copied.copy(&args.columns, chunk.side, panel, to, true);
            } else {
                source.next.copy(&args.columns, chunk.side, panel, to, source.has_next);
            }
        }
        if comptime!(chunk.has_rows) {
            let panel = comptime!(chunk.panels[0].unwrap());
            rows.copy(&args.rows, chunk.side, panel, self.panel(iter, 1u32), is_own || source.has_next);
        }
        ptx::cp_async_commit();
    }

    /// Starts to copy the columns of a chunk from an FP8 cache, if they are `wanted`.
    pub fn copy_codes(&self, args: &WideArgs, rows: &Fp8Rows, #[comptime] chunk: Chunk, iter: u32, wanted: bool) {
        #[unroll]
        for place in 0..comptime!(chunk.panels.iter().flatten().count()) {
            let (to, first) = (
                self.panel(iter, comptime!(place as u32)),
                comptime!(chunk.panels[place].unwrap() * self.tiles.line()),
            );
            rows.copy(&args.columns.view(chunk.side), &args.pages, chunk.side, first, to, wanted);
        }
    }

    /// Widens them, once this unit's copies have arrived. So many `units` have made them.
    pub fn widen(&self, #[comptime] chunk: Chunk, iter: u32, #[comptime] units: usize) {
        #[unroll]
        for place in 0..comptime!(chunk.panels.iter().flatten().count() as u32) {
            widen_tile(self.panel(iter, place), units);
        }
    }

    /// On Hopper, clears the foreign rows of so many chunks from the next on, once they have arrived. TMA pads only outside
    /// a tensor, and a weight of zero does not cancel a NaN.
    fn clear(&self, args: &WideArgs, columns: RowRange, #[comptime] chunks: usize) {
        let has_limit = args.params.rule.has_key_limit();
        if comptime!((args.params.source.is_varlen() || has_limit) && !self.tiles.widens && chunks > 0) {
            if columns.is_cut(comptime!(self.tiles.columns)) {
                for place in 0..ptx::uniform(comptime!(2 * chunks as u32)) {
                    self.pipeline.consumer_wait(self.iter + place / 2);
                    clear_foreign_rows(self.panel(self.iter + place / 2, place % 2), columns);
                }
                finish_clearing(self.group);
            }
        }
    }

    /// Waits for chunk `number` of a step, and gives its iteration.
    fn take(&mut self, args: &WideArgs, rows: &CopiedRows, source: &StepSource, #[comptime] number: usize) -> u32 {
        let tiles = comptime!(self.tiles);
        if comptime!(tiles.is_hopper) {
            // Where the ring holds a whole step, that is cleared at once. Less code lies between its products then.
            let all = comptime!(tiles.chunks().len());
            self.clear(
                args,
                source.columns,
                comptime!(if tiles.stages < all {
                    1
                } else if number == 0 {
                    all
                } else {
                    0
                }),
            );
        }
        self.iter += 1;
        let iter = self.iter - 1;
        if comptime!(tiles.is_hopper) {
            self.pipeline.consumer_wait(iter);
        } else {
            ptx::cp_async_wait(comptime!(tiles.stages - 2));
            if comptime!(tiles.widens) {
                self.widen(comptime!(tiles.chunks()[number]), iter, WIDE_UNITS);
            }
            ptx::cube_sync();
            self.copy(
                args,
                rows,
                source,
                comptime!(number + tiles.stages - 1),
                iter + comptime!(tiles.stages as u32 - 1),
            );
        }
        iter
    }

    /// On Hopper, waits for all products but those of the `pending` last chunks, and releases stage `iter` unless it `stays`.
    fn finish(&self, iter: u32, #[comptime] pending: usize, #[comptime] stays: bool) {
        if comptime!(self.tiles.is_hopper) {
            ptx::wgmma_wait(pending);
            if comptime!(!stays) {
                self.pipeline.consumer_release(iter);
            }
        }
    }

    /// Adds the share of S or dP that scored chunk `number` gives. On Hopper it only starts that.
    fn multiply_chunk(&self, #[comptime] number: usize, iter: u32) {
        let (tiles, chunk) = (comptime!(self.tiles), comptime!(self.tiles.scored()[number]));
        #[unroll]
        for place in 0..comptime!(chunk.panels.iter().flatten().count()) {
            let product = comptime!(tiles.score_product(number, place));
            let own = self.panel(iter, comptime!(place as u32)).down(self.group, comptime!(tiles.second_column())).t();
            if comptime!(tiles.is_hopper) {
                if comptime!(place == 0) {
                    ptx::wgmma_fence();
                }
                let panel = comptime!(chunk.panels[place].unwrap());
                if comptime!(chunk.side == 0 && panel < tiles.held_panels) {
                    let held = comptime!(RegisterOperand {
                        registers: tiles.held().chunk(panel, tiles.line() / 4),
                        format: tiles.operands.q.format
                    });
                    ptx::wgmma_registers(product, held, own);
                } else {
                    ptx::wgmma_tiles(product, self.row_panel(chunk.side, panel), own);
                }
            } else {
                ptx::mma_tiles(product, self.panel(iter, 1u32).down(warp_in_group(), 16usize), own);
            }
        }
        if comptime!(tiles.is_hopper) {
            ptx::wgmma_commit();
        }
    }

    /// The first half of a step: the warp's share of S, and of dP if the kernel has one.
    pub fn multiply_scores(&mut self, args: &WideArgs, rows: &CopiedRows, source: &StepSource) {
        let (tiles, count) = (comptime!(self.tiles), comptime!(self.tiles.scored().len()));
        let first_staying = comptime!(count - if tiles.has_values_in_keys { tiles.summed().len() } else { 0 });
        #[unroll]
        for number in 0..count {
            let iter = self.take(args, rows, source, number);
            self.multiply_chunk(number, iter);
            if comptime!(number > 0 && number <= first_staying) {
                self.finish(iter - 1, 1usize, false);
            }
        }
        self.finish(self.iter - 1, 0usize, tiles.has_values_in_keys);
    }

    /// In place of that, for the warpgroup that follows a [leader](WideTiles::has_leader).
    pub fn pass_scores(&mut self, args: &WideArgs, rows: &CopiedRows, source: &StepSource) {
        let (tiles, count) = (comptime!(self.tiles), comptime!(self.tiles.scored().len()));
        #[unroll]
        for number in 0..count {
            let iter = self.take(args, rows, source, number);
            if comptime!(!tiles.has_values_in_keys || number + tiles.summed().len() < count) {
                self.pipeline.consumer_release(iter);
            }
        }
    }

    /// The second half: adds the columns, with both warpgroups' [weights](WideTiles::weights), to the warp's sums.
    pub fn add_columns(&mut self, args: &WideArgs, rows: &CopiedRows, source: &StepSource) {
        let (tiles, count) = (comptime!(self.tiles), comptime!(self.tiles.summed().len()));
        if comptime!(!tiles.has_leader) {
            self.exchange.send_weights();
        }
        #[unroll]
        for number in 0..count {
            let iter = if comptime!(tiles.has_values_in_keys) {
                self.iter - comptime!((count - number) as u32)
            } else {
                self.take(args, rows, source, comptime!(tiles.scored().len() + number))
            };
            let product =
                comptime!(Product { result: tiles.sums().result.chunk(number, tiles.line() / 2), ..tiles.sums() });
            #[unroll]
            for half in 0..comptime!(tiles.columns / tiles.own_columns()) {
                let columns = self
                    .panel(iter, self.group)
                    .down(self.group ^ comptime!(half as u32), comptime!(tiles.second_column()));
                // The warp's own weights go first, which covers the wait for the others.
                if comptime!(number == 0 && half == 1) {
                    self.exchange.receive_weights();
                }
                if comptime!(tiles.is_hopper) {
                    if comptime!(half == 0 || number == 0) {
                        ptx::wgmma_fence();
                    }
                    ptx::wgmma_registers(product, comptime!(tiles.weights()[half]), columns);
                } else {
                    ptx::mma_registers(product, comptime!(tiles.weights()[half]), columns);
                }
            }
            if comptime!(tiles.is_hopper) {
                ptx::wgmma_commit();
            }
            if comptime!(number > 0) {
                self.finish(iter - 1, 1usize, false);
            }
        }
        self.finish(self.iter - 1, 0usize, false);
    }
}
