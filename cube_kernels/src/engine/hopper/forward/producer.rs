//! The producer warp of the forward pass. It loads tiles in the order in which the consumers need them.
//!
//! ```text
//! for each item that the cube takes:
//!     push the item, with Q;  load K[0]
//!     for each further step j:  load K[j];  load V[j - 1]
//!     load the last V
//! ```
//!
//! TMA cannot widen the codes of an FP8 cache. For one of those, all four warps of the producer's warpgroup go through
//! these steps. They start the copies of a line above, and then widen each tile and hand it over.

use super::args::{Args, Memory, first_key, own_queries, slot_queries};
use crate::{
    engine::{
        hopper::{
            pipeline::Pipeline,
            tiles::{SCALED_KEYS, STRIP},
            tma::{Pieces, TmaTensor},
            warpgroups::GROUP_BARRIER,
        },
        tensor_core::{Fp8Rows, Sharing, Warp, warp_in_group, widen_tile},
    },
    geometry::{Pages, RowRange},
    launch::View,
    schedule::{Steps, TileCoord, WorkItem},
    tile::{Tile, ptx},
};
use cubecl::prelude::*;

/// Loads one step's K or V, once its stage is free. Gives its barrier, which also expects `more` bytes.
#[cube]
fn load_step(
    tensor: &TmaTensor,
    pages: &Pages,
    pipeline: Pipeline,
    to: Tile,
    iter: u32,
    keys: RowRange,
    #[comptime] more: usize,
) -> u32 {
    let (bytes, is_paged) = (comptime!(to.layout.bytes() + more), pages.is_bound());
    if comptime!(is_paged) {
        let pieces = Pieces::locate(pages, keys, comptime!(to.layout.rows));
        pipeline.producer_acquire(iter);
        let barrier = pipeline.producer_expect(iter, bytes);
        tensor.load_pieces(to, keys.head, pieces, 0i32, barrier);
        barrier
    } else {
        pipeline.producer_acquire(iter);
        let barrier = pipeline.producer_expect(iter, bytes);
        tensor.load(to, keys, barrier);
        barrier
    }
}

/// Starts to copy the codes of one step's K (`side` 0) or V, once its stage is free.
#[cube]
fn copy_codes(args: &Args, #[comptime] side: usize, pipeline: Pipeline, to: Tile, iter: u32, keys: RowRange) {
    #[comptime]
    if let ComptimeOption::Some(codes) = &args.codes {
        let rows = Fp8Rows::locate(&args.pages, keys, comptime!(Sharing { layout: to.layout, units: 128 }));
        pipeline.producer_acquire(iter);
        rows.copy(&codes.view(side), &args.pages, side, 0usize, to, true);
        ptx::cp_async_commit();
    }
}

/// Ends what [`copy_codes`] has started. So many later copies are still `pending`.
#[cube]
fn widen_codes(args: &Args, pipeline: Pipeline, tile: Tile, iter: u32, #[comptime] pending: usize) {
    if args.codes.is_some() {
        ptx::cp_async_wait(pending);
        widen_tile(tile, 128usize);
        pipeline.producer_commit(iter);
    }
}

#[cube]
fn load_keys(args: &Args, memory: &Memory, iter: u32, item: WorkItem, queries: RowRange, keys: RowRange) {
    copy_codes(args, 0usize, memory.k_pipeline, memory.k(iter), iter, keys);
    #[comptime]
    if let ComptimeOption::Some(maps) = &args.maps {
        let more = comptime!(memory.layout.bias.bytes() + memory.layout.k_scales.bytes());
        let barrier = load_step(&maps.qk, &args.pages, memory.k_pipeline, memory.k(iter), iter, keys, more);
        #[comptime]
        if let ComptimeOption::Some(bias) = &args.bias {
            let (to, tiling) = (memory.bias(iter), comptime!(memory.tiles.tiling()));
            if comptime!(tiling.packs_gqa()) {
                let mut slot = 0u32;
                while slot < comptime!(tiling.slots().1 as u32) {
                    bias.load(
                        to.down(slot, STRIP),
                        slot_queries(&args.params, item, slot, tiling),
                        keys.first,
                        barrier,
                    );
                    // Unrolled, this would take more registers than the producer has.
                    slot = ptx::uniform(slot + 1);
                }
            } else {
                bias.load(to, queries, keys.first, barrier);
            }
        }
        #[comptime]
        if let ComptimeOption::Some(scales) = &args.scales {
            load_scales_of(&scales.k, keys, memory.shared.staged_tile(memory.layout.k_scales, iter), barrier);
        }
    }
}

#[cube]
fn load_values(args: &Args, memory: &Memory, iter: u32, keys: RowRange) {
    let to = memory.v(iter);
    copy_codes(args, 1usize, memory.v_pipeline, to, iter, keys);
    #[comptime]
    if let ComptimeOption::Some(maps) = &args.maps {
        let rows = if comptime!(memory.tiles.operands.has_eight_bits()) {
            keys.from(keys.first / comptime!(SCALED_KEYS as i32) * comptime!(to.layout.rows as i32))
        } else {
            keys
        };
        let barrier = load_step(
            &maps.vo,
            &args.pages,
            memory.v_pipeline,
            to,
            iter,
            rows,
            comptime!(memory.layout.v_scales.bytes()),
        );
        #[comptime]
        if let ComptimeOption::Some(scales) = &args.scales {
            load_scales_of(&scales.v, keys, memory.shared.staged_tile(memory.layout.v_scales, iter), barrier);
        }
    }
}

/// The scales of a step of eight bits. An item with no step takes the first.
#[cube]
fn load_scales_of(scales: &View, keys: RowRange, to: Tile, barrier: u32) {
    let from = scales.address(keys.batch, keys.head, max(keys.first, 0i32) / comptime!(SCALED_KEYS as i32), 0u32);
    ptx::bulk_load(to.address, from, comptime!(to.layout.bytes()), barrier);
}

/// Of several producer warps, the first alone deals with items.
#[cube]
fn leads(memory: &Memory) -> bool {
    if comptime!(memory.tiles.widens) { ptx::uniform(warp_in_group()) == 0 } else { true.runtime() }
}

/// The number of the item after the cube's `nth`, which had number `last`.
#[cube]
fn take_item(args: &Args, memory: &Memory, nth: u32, last: u32) -> u32 {
    if comptime!(memory.tiles.widens) {
        // Two words take turns, so that no warp is still reading the one that is written.
        let word = memory.shared.stage(memory.layout.next_items, nth).word(0u32);
        if leads(memory) {
            ptx::store_shared(word, args.counter.take_for_warp(&args.scheduler, last));
        }
        ptx::warpgroup_sync(comptime!(GROUP_BARRIER + memory.tiles.groups as u32));
        ptx::uniform(ptx::load_shared::<u32>(word))
    } else {
        args.counter.take_for_warp(&args.scheduler, last)
    }
}

#[cube]
fn push_item(args: &Args, memory: &Memory, nth: u32, coord: TileCoord, item: WorkItem, queries: RowRange) {
    let tiling = comptime!(memory.tiles.tiling());
    #[unroll]
    for group in 0..comptime!(memory.tiles.groups as u32) {
        let barrier = memory.queue(group).push(nth, coord, comptime!(memory.layout.q.layout.bytes()));
        if comptime!(tiling.packs_gqa()) {
            for strip in 0..4u32 {
                let slot = slot_queries(&args.params, item, 4 * group + strip, tiling);
                args.q.load(memory.q(group, nth).down(strip, STRIP), slot, barrier);
            }
        } else {
            args.q.load(memory.q(group, nth), own_queries(queries, group), barrier);
        }
    }
}

#[cube]
pub(super) fn produce(args: &Args, memory: &Memory) {
    let (params, tiles, layout) = (&args.params, comptime!(memory.tiles), comptime!(memory.layout));
    let tiling = comptime!(tiles.tiling());
    let mut number = CUBE_POS_X;
    let mut nth = 0u32;
    let mut iter = 0u32;
    while number < args.scheduler.count() {
        let coord = args.scheduler.locate(number, tiling);
        let item = args.scheduler.item(params, coord, tiling);
        let segment = item.segment;
        let bounds = item.bounds(params, &params.site::<Warp>(segment, item.head), tiling);
        let steps = Steps::new(bounds, &args.lists, item, tiling);
        let queries = segment.range(false, item.head, bounds.first_row, bounds.end_row);
        let keys = item.keys(params, bounds, tiling);
        if comptime!(tiles.q_stages > 1) {
            if leads(memory) {
                push_item(args, memory, nth, coord, item, queries);
            }
        } else if comptime!(!tiling.packs_gqa()) {
            #[unroll]
            for group in 0..comptime!(tiles.groups as u32) {
                args.q.prefetch(own_queries(queries, group), layout.q.layout);
            }
        }
        // An item with no step gets keys from before the tensor, which arrive as zeros.
        let (has_keys, listed) = (steps.count > 0, first_key(args, steps, 0i32, bounds, tiles.keys));
        let mut first = select(has_keys, listed, -keys.origin - comptime!(tiles.keys as i32));
        load_keys(args, memory, iter, item, queries, keys.from(first));
        widen_codes(args, memory.k_pipeline, memory.k(iter), iter, 0usize);
        // A single stage for Q is the last to become free.
        if comptime!(tiles.q_stages == 1) {
            if leads(memory) {
                push_item(args, memory, nth, coord, item, queries);
            }
        }
        for index in 1..steps.count {
            let next = first_key(args, steps, index, bounds, tiles.keys);
            load_keys(args, memory, iter + 1, item, queries, keys.from(next));
            load_values(args, memory, iter, keys.from(first));
            widen_codes(args, memory.k_pipeline, memory.k(iter + 1), iter + 1, 1usize);
            widen_codes(args, memory.v_pipeline, memory.v(iter), iter, 0usize);
            first = next;
            iter += 1;
        }
        load_values(args, memory, iter, keys.from(first));
        widen_codes(args, memory.v_pipeline, memory.v(iter), iter, 0usize);
        iter += 1;
        number = take_item(args, memory, nth, number);
        nth += 1;
    }
    if leads(memory) {
        #[unroll]
        for group in 0..comptime!(tiles.groups as u32) {
            memory.queue(group).close(nth);
        }
    }
    memory.k_pipeline.producer_tail(iter);
    memory.v_pipeline.producer_tail(iter);
}
