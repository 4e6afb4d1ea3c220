//! A consumer warpgroup of the backward kernel. Where rows are keys and dQ lags:
//!
//! ```text
//! for each item in the queue, for each query head of the group, for each step j:
//!     wait for Q, dO and the statistics
//!     S^T = K Q^T;  dP^T = V dO^T;  P^T = exp(S^T - lse);  dS^T = P^T * (dP^T - delta)
//!     wait at the dS barrier: all warps have written dS[j - 1], and have read dS[j - 2]
//!     write dS[j] over dS[j - 2];  start dQ^T = K^T dS[j - 1]^T,  dV += P^T dO,  dK += dS^T Q
//!     wait for dQ;  arrive at the dS barrier;  add dQ to its accumulator
//!     wait for dV and dK;  release the stage
//! after an item's last step:  its last dQ;  release K and V;  store dK and dV
//! ```

use super::{
    args::{Args, Memory, loaded_columns, rows_of},
    dq::{DqTarget, PendingDq, add_dq, start_dq, wait_for_ds},
    step::{add_gradients, add_gradients_lagging, differentiate_scores},
};
use crate::{
    algorithm::Columns,
    engine::{
        hopper::tma::{clear_foreign_rows, finish_clearing},
        tensor_core::{
            Destination, Head, Warp, clear_foreign_deltas, first_column, first_row, store_gradients, warp_in_group,
        },
    },
    geometry::RowRange,
    schedule::Steps,
    tile::ptx,
};
use cubecl::prelude::*;

/// In a pack, clears the columns of a step that belong to other sequences.
#[cube]
fn clear_foreign_columns(memory: &Memory, group: u32, iter: u32, columns: RowRange) {
    if columns.is_cut(comptime!(memory.tiles.columns)) {
        memory.pipeline.consumer_wait(iter);
        clear_foreign_rows(memory.qk(iter), columns);
        clear_foreign_rows(memory.vo(iter), columns);
        if comptime!(memory.tiles.kind.is_transposed()) {
            clear_foreign_deltas(memory.statistics(iter), columns, UNIT_POS_X % 128);
        }
        finish_clearing(group);
    }
}

/// Takes the cube's `nth` item from iteration `first_iter` on, and gives the next item's first iteration.
#[cube]
fn differentiate(args: &Args, memory: &Memory, group: u32, nth: u32, first_iter: u32) -> u32 {
    let (params, tiles, tiling) = (&args.params, comptime!(memory.tiles), comptime!(memory.tiles.tiling()));
    let (products, fragment) = (comptime!(tiles.products()), comptime!(tiles.fragment()));
    let item = args.scheduler.item(params, memory.queue.coord(nth), tiling);
    // One of these tells the warpgroups apart, and the other is zero.
    let (row_half, other_half) =
        (group * comptime!(!tiles.shares_rows() as u32), group * comptime!(tiles.shares_rows() as u32));
    let (first_head, end_head) = item.query_heads(params, tiling);
    let (segment, is_varlen) = (item.segment, comptime!(params.source.is_varlen()));
    let bounds = item.bounds(params, &params.site::<Warp>(segment, first_head), tiling);
    let rows = rows_of(params, item, bounds, tiling);
    if comptime!(is_varlen && tiling.transposed) {
        // Another sequence's queries are never stored, but its keys would add to dQ.
        if rows.is_cut(tiles.rows) {
            clear_foreign_rows(memory.row_qk, rows);
            clear_foreign_rows(memory.row_vo, rows);
            finish_clearing(group);
        }
    }
    let own_row = rows.first + first_row(row_half * 4 + warp_in_group());
    let own_column = other_half as i32 * comptime!(tiles.own_columns() as i32) + first_column();
    ptx::clear(products.d_qk.result);
    ptx::clear(products.dv.result);

    let mut iter = first_iter;
    let mut pending = PendingDq::none();
    for number in first_head..end_head {
        let of_head = item.of_head(params, number, tiling);
        let steps = Steps::new(bounds, &args.lists, of_head, tiling);
        let head = Head::new(params, &args.statistics, &args.lists, of_head, bounds, own_row, fragment);
        for index in 0..steps.count {
            let step = steps.at(&args.lists, index);
            let wanted = of_head.columns(params, bounds, step.tile, tiling);
            let loaded = loaded_columns(params, wanted, tiling);
            if is_varlen {
                clear_foreign_columns(memory, group, iter, loaded);
            }
            let columns = Columns::of(wanted, loaded.first + own_column, step);
            let target =
                DqTarget { block: args.blocks.number(params, of_head, step.tile, tiles.columns), queries: loaded };
            differentiate_scores(memory, group, iter, &head, columns);
            if comptime!(tiles.dq_lags()) {
                add_gradients_lagging(args, memory, group, iter, target, &mut pending);
            } else {
                add_gradients(args, memory, group, iter, target);
            }
            memory.pipeline.consumer_release(iter);
            iter += 1;
        }
        head.finish();
    }
    if comptime!(tiles.dq_lags()) && pending.exists() {
        wait_for_ds(memory, iter);
        start_dq(memory, group, iter - 1);
        ptx::wgmma_wait(0usize);
        memory.queue.pipeline.consumer_release(nth);
        add_dq(&args.blocks, group, pending.target(segment.range(false, 0i32, 0i32, bounds.end_column)), tiles);
    } else {
        memory.queue.pipeline.consumer_release(nth);
    }

    #[unroll]
    for r in 0..2usize {
        // A window that was moved back repeats as many keys as the tile has past the sequence's end.
        // Those rows were masked, so they hold the zeros that belong there.
        let loaded = own_row + comptime!(fragment.row_offset(r));
        let row = select(loaded < bounds.first_row, loaded + comptime!(tiles.rows as i32), loaded);
        let to = Destination::new(item, row, other_half * comptime!(products.d_qk.columns() as u32), tiling);
        let dv_channel = other_half * comptime!(products.dv.columns() as u32);
        store_gradients(params, bounds, &args.gradients, to, dv_channel, products, fragment, r);
    }
    iter
}

#[cube]
pub(super) fn consume(args: &Args, memory: &Memory, group: u32) {
    let mut nth = 0u32;
    let mut iter = 0u32;
    while memory.queue.has_item(nth) {
        iter = differentiate(args, &memory.of_item(nth), group, nth, iter);
        nth += 1;
    }
}
