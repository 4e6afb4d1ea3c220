//! The producer warp of the backward kernel. Where rows are keys:
//!
//! ```text
//! for each item that the cube takes:
//!     for each query head of the group, for each step:  load Q, dO and the statistics
//!     after the first of those loads, push the item, with K and V
//! ```

use super::args::{Args, Memory, loaded_columns, rows_of};
use crate::{
    engine::tensor_core::Warp,
    geometry::{Bounds, RowRange},
    schedule::{Steps, TileCoord, WorkItem},
    tile::ptx,
};
use cubecl::prelude::*;

/// Loads one step, once its stage is free. `item` holds a query head.
#[cube]
fn load_columns(args: &Args, memory: &Memory, iter: u32, item: WorkItem, bounds: Bounds, tile: i32) {
    let (tiling, layout) = (comptime!(memory.tiles.tiling()), comptime!(memory.layout));
    let columns = loaded_columns(&args.params, item.columns(&args.params, bounds, tile, tiling), tiling);
    let statistics_bytes = comptime!(if tiling.transposed { layout.statistics.layout.bytes() } else { 0 });
    let bias_bytes = comptime!(memory.tiles.bias.map_or(0, |_| layout.bias.layout.bytes()));
    let bytes = comptime!(layout.qk.layout.bytes() + layout.vo.layout.bytes() + statistics_bytes + bias_bytes);
    memory.pipeline.producer_acquire(iter);
    let barrier = memory.pipeline.producer_expect(iter, bytes);
    args.columns.qk.load(memory.qk(iter), columns, barrier);
    args.columns.vo.load(memory.vo(iter), columns, barrier);
    #[comptime]
    if let ComptimeOption::Some(bias) = &args.bias {
        bias.load(memory.bias(iter), columns, bounds.first_row, barrier);
    }
    if comptime!(tiling.transposed) {
        let (to, number) = (memory.statistics(iter), args.blocks.number(&args.params, item, tile, tiling.columns));
        ptx::bulk_load(
            to.address,
            args.blocks.statistics(number, layout.statistics.layout).address,
            statistics_bytes,
            barrier,
        );
    }
}

#[cube]
fn push_item(args: &Args, memory: &Memory, nth: u32, coord: TileCoord, rows: RowRange) {
    let barrier = memory.queue.push(nth, coord, comptime!(memory.row_qk.layout.bytes() + memory.row_vo.layout.bytes()));
    args.rows.qk.load(memory.row_qk, rows, barrier);
    args.rows.vo.load(memory.row_vo, rows, barrier);
}

#[cube]
pub(super) fn produce(args: &Args, memory: &Memory) {
    let (params, tiling) = (&args.params, comptime!(memory.tiles.tiling()));
    let mut number = CUBE_POS_X;
    let mut nth = 0u32;
    let mut iter = 0u32;
    while number < args.scheduler.count() {
        let coord = args.scheduler.locate(number, tiling);
        let item = args.scheduler.item(params, coord, tiling);
        let (first_head, end_head) = item.query_heads(params, tiling);
        let bounds = item.bounds(params, &params.site::<Warp>(item.segment, first_head), tiling);
        let rows = rows_of(params, item, bounds, tiling);
        if Steps::of_band(bounds, tiling).count > 0 {
            args.rows.qk.prefetch(rows, comptime!(memory.row_qk.layout));
            args.rows.vo.prefetch(rows, comptime!(memory.row_vo.layout));
        }
        // The first columns go ahead of the rows, whose buffers are the last to become free.
        let mut waiting = true;
        for head in first_head..end_head {
            let of_head = item.of_head(params, head, tiling);
            let steps = Steps::new(bounds, &args.lists, of_head, tiling);
            for index in 0..steps.count {
                load_columns(args, memory, iter, of_head, bounds, steps.at(&args.lists, index).tile);
                iter += 1;
                if waiting {
                    push_item(args, &memory.of_item(nth), nth, coord, rows);
                    waiting = false;
                }
            }
        }
        // An item with no step only needs its zeros.
        if waiting {
            memory.queue.push(nth, coord, 0usize);
        }
        nth += 1;
        number = args.counter.take_for_warp(&args.scheduler, number);
    }
    memory.queue.close(nth);
}
