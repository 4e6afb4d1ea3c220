//! The producer warp of the forward pass. It loads tiles in the order in which the consumers need them.
//!
//! ```text
//! for each item that the cube takes:
//!     push the item, with Q;  load K[0]
//!     for each further step j:  load K[j];  load V[j - 1]
//!     load the last V
//! ```

use super::args::{Args, Memory, first_key, own_queries, slot_queries};
use crate::{
    engine::{
        hopper::{
            pipeline::Pipeline,
            tiles::STRIP,
            tma::{Pieces, TmaTensor},
        },
        tensor_core::Warp,
    },
    geometry::{Pages, RowRange},
    schedule::{Steps, TileCoord, WorkItem},
    tile::Tile,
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

#[cube]
fn load_keys(args: &Args, memory: &Memory, iter: u32, queries: RowRange, keys: RowRange) {
    let more = comptime!(memory.tiles.bias.map_or(0, |_| memory.layout.bias.layout.bytes()));
    let barrier = load_step(&args.k, &args.pages, memory.k_pipeline, memory.k(iter), iter, keys, more);
    #[comptime]
    if let ComptimeOption::Some(bias) = &args.bias {
        bias.load(memory.bias(iter), queries, keys.first, barrier);
    }
}

#[cube]
fn load_values(args: &Args, memory: &Memory, iter: u32, keys: RowRange) {
    load_step(&args.v, &args.pages, memory.v_pipeline, memory.v(iter), iter, keys, 0usize);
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
            push_item(args, memory, nth, coord, item, queries);
        } else if comptime!(!tiling.packs_gqa()) {
            #[unroll]
            for group in 0..comptime!(tiles.groups as u32) {
                args.q.prefetch(own_queries(queries, group), layout.q.layout);
            }
        }
        // An item with no step gets keys from before the tensor, which arrive as zeros.
        let (has_keys, listed) = (steps.count > 0, first_key(args, steps, 0i32, bounds, tiles.keys));
        let mut first = select(has_keys, listed, -keys.origin - comptime!(tiles.keys as i32));
        load_keys(args, memory, iter, queries, keys.from(first));
        // A single stage for Q is the last to become free.
        if comptime!(tiles.q_stages == 1) {
            push_item(args, memory, nth, coord, item, queries);
        }
        for index in 1..steps.count {
            let next = first_key(args, steps, index, bounds, tiles.keys);
            load_keys(args, memory, iter + 1, queries, keys.from(next));
            load_values(args, memory, iter, keys.from(first));
            first = next;
            iter += 1;
        }
        load_values(args, memory, iter, keys.from(first));
        iter += 1;
        nth += 1;
        number = args.counter.take_for_warp(&args.scheduler, number);
    }
    #[unroll]
    for group in 0..comptime!(tiles.groups as u32) {
        memory.queue(group).close(nth);
    }
}
