//! The loading warp of the backward kernel.

use super::walk::{Args, Memory, first_column, first_row};
use crate::{
    blocks::{Span, Walk},
    engine::tensor_core::{lanes::Warp, order::Item, ptx},
    plan::BackwardTiles,
};
use cubecl::prelude::*;

/// `at` holds a query head, and a tile of columns.
#[cube]
fn load_columns(args: &Args, memory: &Memory, turn: u32, at: Item, span: Span, #[comptime] tiles: BackwardTiles) {
    let (bytes, statistics_bytes) = (comptime!(tiles.column_bytes()), comptime!(tiles.statistics_bytes()));
    let (first, size) = (first_column(at.tile, span, tiles), comptime!((tiles.columns, tiles.width)));
    let head = args.task.column_head(at.head, comptime!(tiles.sweep.is_transposed()));
    let offset = memory.ring.offset(turn, bytes);
    memory.ring.wait_empty(turn);
    let barrier = memory.ring.promise(turn, comptime!(2 * bytes + statistics_bytes));
    args.columns.scoring.load(memory.scoring + offset, at.batch, head, first, size, barrier);
    args.columns.weighting.load(memory.weighting + offset, at.batch, head, first, size, barrier);
    if comptime!(statistics_bytes > 0) {
        ptx::bulk_load(
            memory.statistics + memory.ring.offset(turn, statistics_bytes),
            args.blocks.statistics(args.blocks.number(&args.task, at.batch, at.head, at.tile), statistics_bytes),
            statistics_bytes,
            barrier,
        );
    }
}

#[cube]
fn post_rows(
    args: &Args,
    memory: &Memory,
    posted: u32,
    number: u32,
    item: Item,
    first: i32,
    #[comptime] tiles: BackwardTiles,
) {
    let size = comptime!((tiles.rows, tiles.width));
    let barrier = memory.mailbox.post(posted, number, comptime!(2 * tiles.row_bytes()));
    args.rows.scoring.load(memory.own_scoring, item.batch, item.head, first, size, barrier);
    args.rows.weighting.load(memory.own_weighting, item.batch, item.head, first, size, barrier);
}

#[cube]
pub(super) fn load(args: &Args, memory: &Memory, #[comptime] tiles: BackwardTiles) {
    let tiling = comptime!(tiles.tiling());
    let task = &args.task;
    let mut number = CUBE_POS_X;
    let mut posted = 0u32;
    let mut turn = 0u32;
    while number < args.queue.order.items {
        let item = args.queue.order.item(number, tiling);
        let (first_head, end_head) = task.query_heads(item.head, tiling.transposed);
        let span = Span::new(task, &task.site::<Warp>(item.batch, first_head), item.tile, tiling);
        let first = first_row(span, tiles);
        // The first columns go ahead of the rows, whose buffers are the last to become free.
        let mut waiting = true;
        for head in first_head..end_head {
            let walk = Walk::new(span, &args.lists, item.batch, head, item.tile, tiling);
            for index in 0..walk.steps {
                let at = Item { batch: item.batch, head, tile: walk.step(&args.lists, index).tile };
                load_columns(args, memory, turn, at, span, tiles);
                turn += 1;
                if waiting {
                    post_rows(args, memory, posted, number, item, first, tiles);
                    waiting = false;
                }
            }
        }
        if waiting {
            post_rows(args, memory, posted, number, item, first, tiles);
        }
        posted += 1;
        number = args.queue.take();
    }
    memory.mailbox.post(posted, number, 0usize);
}
