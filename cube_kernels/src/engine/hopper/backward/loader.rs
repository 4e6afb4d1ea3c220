//! The loading warp of the backward kernel.

use super::walk::{Args, Memory, columns_of, rows_of};
use crate::{
    algorithm::{Item, Run},
    blocks::{Span, Walk},
    engine::tensor_core::{lanes::Warp, order::Place, ptx},
    plan::BackwardTiles,
};
use cubecl::prelude::*;

/// `item` holds a query head.
#[cube]
fn load_columns(
    args: &Args,
    memory: &Memory,
    turn: u32,
    item: Item,
    span: Span,
    tile: i32,
    #[comptime] tiles: BackwardTiles,
) {
    let (bytes, statistics_bytes) = (comptime!(tiles.column_bytes()), comptime!(tiles.statistics_bytes()));
    let (columns, size) = (columns_of(&args.task, item, span, tile, tiles), comptime!((tiles.columns, tiles.width)));
    memory.ring.wait_empty(turn);
    let barrier = memory.ring.promise(turn, comptime!(2 * bytes + statistics_bytes));
    args.columns.scoring.load(memory.scoring(turn, tiles), columns, size, barrier);
    args.columns.weighting.load(memory.weighting(turn, tiles), columns, size, barrier);
    if comptime!(statistics_bytes > 0) {
        ptx::bulk_load(
            memory.statistics(turn, tiles),
            args.blocks.statistics(args.blocks.number(&args.task, item, tile, tiles.columns), statistics_bytes),
            statistics_bytes,
            barrier,
        );
    }
}

#[cube]
fn post_rows(args: &Args, memory: &Memory, count: u32, place: Place, rows: Run, #[comptime] tiles: BackwardTiles) {
    let size = comptime!((tiles.rows, tiles.width));
    let barrier = memory.mailbox.post(count, place, comptime!(2 * tiles.row_bytes()));
    args.rows.scoring.load(memory.own_scoring, rows, size, barrier);
    args.rows.weighting.load(memory.own_weighting, rows, size, barrier);
}

#[cube]
pub(super) fn load(args: &Args, memory: &Memory, #[comptime] tiles: BackwardTiles) {
    let tiling = comptime!(tiles.tiling());
    let task = &args.task;
    let mut number = CUBE_POS_X;
    let mut count = 0u32;
    let mut turn = 0u32;
    while number < args.queue.order.items() {
        let place = args.queue.order.place(number, tiling);
        let item = args.queue.order.item(task, place);
        let (first_head, end_head) = task.query_heads(item.head, tiling.transposed);
        let span = Span::new(item.segment, &task.site::<Warp>(item.segment, first_head), item.tile, tiling);
        let rows = rows_of(item, span, tiles);
        args.rows.scoring.prefetch(rows, tiles.width);
        args.rows.weighting.prefetch(rows, tiles.width);
        // The first columns go ahead of the rows, whose buffers are the last to become free.
        let mut waiting = true;
        for head in first_head..end_head {
            let walk = Walk::new(span, &args.lists, item.of_head(head), tiling);
            for index in 0..walk.steps {
                load_columns(args, memory, turn, item.of_head(head), span, walk.step(&args.lists, index).tile, tiles);
                turn += 1;
                if waiting {
                    post_rows(args, memory, count, place, rows, tiles);
                    waiting = false;
                }
            }
        }
        if waiting {
            post_rows(args, memory, count, place, rows, tiles);
        }
        count += 1;
        number = args.queue.take(number);
    }
    memory.mailbox.close(count);
}
