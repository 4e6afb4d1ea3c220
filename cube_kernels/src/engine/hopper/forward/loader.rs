//! The loading warp of the forward pass.

use super::{Args, Config, Memory, own_queries, window};
use crate::{
    algorithm::Run,
    blocks::{Span, Walk},
    engine::{
        hopper::{pipeline::Ring, tile::Source},
        tensor_core::{lanes::Warp, order::Place},
    },
    plan::{ForwardTiles, GROUP_ROWS},
};
use cubecl::prelude::*;

/// Loads one step's keys or values into the next buffer of their ring.
#[cube]
fn load_step(source: &Source, ring: Ring, buffers: u32, turn: u32, keys: Run, #[comptime] tiles: ForwardTiles) {
    let bytes = comptime!(tiles.key_bytes());
    ring.wait_empty(turn);
    source.load(
        buffers + ring.offset(turn, bytes),
        keys,
        comptime!((tiles.keys, tiles.width)),
        ring.promise(turn, bytes),
    );
}

/// Keys that lie before the tensor, and so arrive as zeros.
#[cube]
fn blank(keys: Run, #[comptime] tiles: ForwardTiles) -> i32 {
    -keys.origin - comptime!(tiles.keys as i32)
}

#[cube]
fn post_queries(args: &Args, memory: &Memory, count: u32, place: Place, queries: Run, #[comptime] tiles: ForwardTiles) {
    #[unroll]
    for group in 0..comptime!(tiles.groups as u32) {
        let barrier = memory.mailbox(group, tiles).post(count, place, comptime!(tiles.group_bytes()));
        let to = memory.query_buffer(group, count, tiles);
        args.q.load(to, own_queries(queries, group), comptime!((GROUP_ROWS, tiles.width)), barrier);
    }
}

/// Loads tiles in the order of their uses: a step's values follow the next step's keys.
#[cube]
pub(super) fn load(args: &Args, memory: &Memory, #[comptime] config: Config) {
    let (tiles, tiling) = (comptime!(config.tiles), comptime!(config.tiling()));
    let mut number = CUBE_POS_X;
    let mut count = 0u32;
    let mut turn = 0u32;
    while number < args.queue.order.items() {
        let place = args.queue.order.place(number, tiling);
        let item = args.queue.order.item(&args.task, place);
        let segment = item.segment;
        let span = Span::new(segment, &args.task.site::<Warp>(segment, item.head), item.tile, tiling);
        let walk = Walk::new(span, &args.lists, item, tiling);
        let queries = segment.run(false, item.head, span.first_row, span.end_row);
        let keys = segment.run(true, args.task.column_head(item.head, false), 0i32, span.end_column);
        if comptime!(tiles.items > 1) {
            post_queries(args, memory, count, place, queries, tiles);
        } else {
            #[unroll]
            for group in 0..comptime!(tiles.groups as u32) {
                args.q.prefetch(own_queries(queries, group), tiles.width);
            }
        }
        let mut first = select(walk.steps > 0, window(args, segment, walk, 0i32, span, tiles.keys), blank(keys, tiles));
        load_step(&args.k, memory.keys, memory.k, turn, keys.from(first), tiles);
        // A single buffer for the queries is the last to become free.
        if comptime!(tiles.items == 1) {
            post_queries(args, memory, count, place, queries, tiles);
        }
        for index in 1..walk.steps {
            let next = window(args, segment, walk, index, span, tiles.keys);
            load_step(&args.k, memory.keys, memory.k, turn + 1, keys.from(next), tiles);
            load_step(&args.v, memory.values, memory.v, turn, keys.from(first), tiles);
            first = next;
            turn += 1;
        }
        load_step(&args.v, memory.values, memory.v, turn, keys.from(first), tiles);
        turn += 1;
        count += 1;
        number = args.queue.take(number);
    }
    #[unroll]
    for group in 0..comptime!(tiles.groups as u32) {
        memory.mailbox(group, tiles).close(count);
    }
}
