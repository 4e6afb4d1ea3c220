//! The loading warp of the backward kernel.

use super::{
    Config,
    walk::{Args, Memory},
};
use crate::{
    blocks::{Span, Walk},
    engine::hopper::{lanes::Warp, ptx, schedule::Item, tile::key_window},
    plan::BackwardTiles,
};
use cubecl::prelude::*;

#[cube]
fn load_queries(
    args: &Args,
    memory: &Memory,
    turn: u32,
    batch: i32,
    head: i32,
    tile: i32,
    #[comptime] tiles: BackwardTiles,
) {
    let (bytes, statistics_bytes) = (comptime!(tiles.query_bytes()), comptime!(tiles.statistics_bytes()));
    let (first, size) = (tile * comptime!(tiles.queries as i32), comptime!((tiles.queries, tiles.width)));
    memory.ring.wait_empty(turn);
    let barrier = memory.ring.promise(turn, comptime!(2 * bytes + statistics_bytes));
    args.q.load(memory.q + memory.ring.offset(turn, bytes), batch, head, first, size, barrier);
    args.out_gradient.load(memory.out_gradient + memory.ring.offset(turn, bytes), batch, head, first, size, barrier);
    let statistics =
        ptx::address_of(&args.statistics) + args.block(batch, head, tile) * comptime!(statistics_bytes as u64);
    ptx::bulk_load(
        memory.statistics + memory.ring.offset(turn, statistics_bytes),
        statistics,
        statistics_bytes,
        barrier,
    );
}

#[cube]
fn post_keys(
    args: &Args,
    memory: &Memory,
    posted: u32,
    number: u32,
    item: Item,
    key: i32,
    #[comptime] tiles: BackwardTiles,
) {
    let barrier = memory.mailbox.post(posted, number, comptime!(2 * tiles.key_bytes()));
    args.k.load(memory.k, item.batch, item.head, key, comptime!((tiles.keys, tiles.width)), barrier);
    args.v.load(memory.v, item.batch, item.head, key, comptime!((tiles.keys, tiles.width)), barrier);
}

#[cube]
pub(super) fn load(args: &Args, memory: &Memory, #[comptime] config: Config) {
    let (tiles, tiling) = (comptime!(config.tiles), comptime!(config.tiling()));
    let task = &args.task;
    let mut number = CUBE_POS_X;
    let mut posted = 0u32;
    let mut turn = 0u32;
    while number < args.queue.items {
        let item = args.queue.item(number, false);
        let first_head = item.head * task.group;
        let span = Span::new(task, &task.site::<Warp>(item.batch, first_head), item.tile, tiling);
        let key = key_window(span.first_row, span.end_row, tiles.keys);
        // The first queries go ahead of the keys, whose buffers are the last to become free.
        let mut waiting = true;
        for head in first_head..first_head + task.group {
            let walk = Walk::new(span, &args.lists, item.batch, head, item.tile, tiling);
            for index in 0..walk.steps {
                load_queries(args, memory, turn, item.batch, head, walk.step(&args.lists, index).tile, tiles);
                turn += 1;
                if waiting {
                    post_keys(args, memory, posted, number, item, key, tiles);
                    waiting = false;
                }
            }
        }
        if waiting {
            post_keys(args, memory, posted, number, item, key, tiles);
        }
        posted += 1;
        number = args.queue.take();
    }
    memory.mailbox.post(posted, number, 0usize);
}
