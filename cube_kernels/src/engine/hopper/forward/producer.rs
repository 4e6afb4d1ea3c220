//! The producer warp of the forward pass. It loads tiles in the order in which the consumers need them.
//!
//! ```text
//! for each item that the cube takes:
//!     push the item, with Q;  load K[0]
//!     for each further step j:  load K[j];  load V[j - 1]
//!     load the last V
//! ```

use super::args::{Args, Memory, first_key, own_queries};
use crate::{
    engine::{
        hopper::{pipeline::Pipeline, tma::TmaTensor},
        tensor_core::Warp,
    },
    geometry::RowRange,
    schedule::{Steps, TileCoord},
    tile::Buffers,
};
use cubecl::prelude::*;

/// Loads one step's K or V, once its stage is free.
#[cube]
fn load_step(tensor: &TmaTensor, pipeline: Pipeline, #[comptime] buffers: Buffers, iter: u32, keys: RowRange) {
    pipeline.producer_acquire(iter);
    let to = pipeline.shared.staged_tile(buffers, iter);
    tensor.load(to, keys, pipeline.producer_expect(iter, comptime!(buffers.layout.bytes())));
}

#[cube]
fn push_item(args: &Args, memory: &Memory, nth: u32, coord: TileCoord, queries: RowRange) {
    #[unroll]
    for group in 0..comptime!(memory.tiles.groups as u32) {
        let barrier = memory.queue(group).push(nth, coord, comptime!(memory.layout.q.layout.bytes()));
        args.q.load(memory.q(group, nth), own_queries(queries, group), barrier);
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
        let item = args.scheduler.item(params, coord);
        let segment = item.segment;
        let bounds = item.bounds(params, &params.site::<Warp>(segment, item.head), tiling);
        let steps = Steps::new(bounds, &args.lists, item, tiling);
        let queries = segment.range(false, item.head, bounds.first_row, bounds.end_row);
        let keys = item.keys(params, bounds, tiling);
        if comptime!(tiles.q_stages > 1) {
            push_item(args, memory, nth, coord, queries);
        } else {
            #[unroll]
            for group in 0..comptime!(tiles.groups as u32) {
                args.q.prefetch(own_queries(queries, group), layout.q.layout);
            }
        }
        // An item with no step gets keys from before the tensor, which arrive as zeros.
        let (has_keys, listed) = (steps.count > 0, first_key(args, segment, steps, 0i32, bounds, tiles.keys));
        let mut first = select(has_keys, listed, -keys.origin - comptime!(tiles.keys as i32));
        load_step(&args.k, memory.k_pipeline, layout.k, iter, keys.from(first));
        // A single stage for Q is the last to become free.
        if comptime!(tiles.q_stages == 1) {
            push_item(args, memory, nth, coord, queries);
        }
        for index in 1..steps.count {
            let next = first_key(args, segment, steps, index, bounds, tiles.keys);
            load_step(&args.k, memory.k_pipeline, layout.k, iter + 1, keys.from(next));
            load_step(&args.v, memory.v_pipeline, layout.v, iter, keys.from(first));
            first = next;
            iter += 1;
        }
        load_step(&args.v, memory.v_pipeline, layout.v, iter, keys.from(first));
        iter += 1;
        nth += 1;
        number = args.counter.take_for_warp(&args.scheduler, number);
    }
    #[unroll]
    for group in 0..comptime!(tiles.groups as u32) {
        memory.queue(group).close(nth);
    }
}
