//! A consumer warpgroup of the forward pass. The softmax of one step overlaps the `P V` of the step before.
//!
//! ```text
//! for each item in the queue:
//!     S = Q K[0]^T, in turn;  release K[0];  P = softmax step
//!     for each further step j:
//!         wait for K[j] and for the ping-pong turn
//!         start S = Q K[j]^T;  wait for V[j - 1];  start O += P V[j - 1];  pass the turn
//!         wait for S;  release K[j], and after the last S, Q and its place in the queue;  softmax step
//!         wait for O;  release V[j - 1];  round P;  O *= correction
//!     O += P V[last];  release it;  store O
//! ```

use super::{
    args::{Args, Memory, first_key, own_queries, slot_queries},
    eight_bits::RowScales,
    step::{Iteration, finish_output, start_output},
};
use crate::{
    algorithm::{Columns, Rows, Softmax},
    engine::{
        hopper::{
            tiles::{GROUP_ROWS, HEADROOM, STRIP},
            tma::{clear_foreign_rows, clear_rows, finish_clearing, key_window},
            warpgroups::PingPong,
        },
        tensor_core::{Attended, Warp, first_column, first_row, warp_in_group},
    },
    geometry::{Bounds, Tiling},
    schedule::{Slot, Step, Steps, WorkItem},
    tile::{Tile, ptx},
};
use cubecl::prelude::*;

#[cube]
fn columns(args: &Args, steps: Steps, index: i32, bounds: Bounds, #[comptime] keys: usize) -> Columns {
    let step = steps.at(&args.lists, index);
    let first = step.tile * comptime!(keys as i32);
    Columns { own: key_window(&args.params, first, bounds.end_column, keys) + first_column(), first, step }
}

/// The steps that a warpgroup takes, whose queries lie before `end`. It leaves out a last one that the band hides from
/// them all.
#[cube]
fn own_count(args: &Args, steps: Steps, bounds: Bounds, end: i32, #[comptime] keys: usize) -> i32 {
    let last_first_key = steps.at(&args.lists, max(steps.count - 1, 0i32)).tile * comptime!(keys as i32);
    let is_hidden = steps.count > 1 && last_first_key >= end + bounds.highest;
    ptx::uniform((steps.count - select(is_hidden, 1i32, 0i32)) as u32) as i32
}

/// Finds the queries of a warpgroup in its tile `q`, and gives this unit's first and the end of them all. Another
/// sequence's queries are never stored, but huge ones would change how their warp rounds, so they are cleared.
#[cube]
fn take_queries(
    args: &Args,
    item: WorkItem,
    bounds: Bounds,
    q: Tile,
    group: u32,
    #[comptime] tiling: Tiling,
) -> (i32, i32) {
    let is_varlen = comptime!(args.params.source.is_varlen());
    if comptime!(tiling.packs_gqa()) {
        let own = slot_queries(&args.params, item, UNIT_POS_X / 32, tiling);
        let last = slot_queries(&args.params, item, 4 * group + 3, tiling);
        if is_varlen {
            if last.is_cut(STRIP) {
                clear_rows(q.down(warp_in_group(), STRIP), own, STRIP, 32u32);
                finish_clearing(group);
            }
        }
        (own.first + first_row(0u32), last.first + comptime!(STRIP as i32))
    } else {
        let queries = own_queries(item.segment.range(false, item.head, bounds.first_row, bounds.end_row), group);
        if is_varlen {
            if queries.is_cut(GROUP_ROWS) {
                clear_foreign_rows(q, queries);
                finish_clearing(group);
            }
        }
        (queries.first + first_row(warp_in_group()), queries.first + comptime!(GROUP_ROWS as i32))
    }
}

/// Takes the cube's `nth` item from iteration `first_iter` on, and gives the next item's first iteration.
/// An item with no key takes one step all the same, over zeros that are all masked.
#[cube]
fn attend(args: &Args, memory: &Memory, group: u32, ping_pong: PingPong, nth: u32, first_iter: u32) -> u32 {
    let (params, tiles, tiling) = (&args.params, comptime!(memory.tiles), comptime!(memory.tiles.tiling()));
    let (queue, q) = (memory.queue(group), memory.q(group, nth));
    let item = args.scheduler.item(params, queue.coord(nth), tiling);
    let (segment, is_varlen) = (item.segment, comptime!(params.source.is_varlen()));
    let head = item.slot(params, UNIT_POS_X / 32, tiling).head;
    let site = params.site::<Warp>(segment, head);
    let bounds = item.bounds(params, &site, tiling);
    let (query, end_query) = take_queries(args, item, bounds, q, group, tiling);

    let first = Iteration { iter: first_iter, is_first: true };
    let mut scales = RowScales::new(args, segment.batch, head, query);
    first.start(memory, ping_pong, q);
    let steps = Steps::new(bounds, &args.lists, item, tiling);
    let (count, has_keys) = (own_count(args, steps, bounds, end_query, tiles.keys), steps.count > 0);
    let fragment = comptime!(tiles.fragment());
    let rows = Rows::new::<Warp>(params, &site, bounds, args.lists.bits.of(segment, head), query, fragment);
    let mut softmax =
        Softmax::with_headroom(fragment, comptime!(if tiles.operands.has_eight_bits() { HEADROOM } else { 0 }));
    let listed = columns(args, steps, 0i32, bounds, tiles.keys);
    let first_columns = Columns {
        own: select(has_keys, listed.own, 0i32),
        first: select(has_keys, listed.first, bounds.end_column),
        step: Step { tile: 0i32, partial: listed.step.partial || !has_keys, evaluates: listed.step.evaluates },
    };
    let bias = first.wait_for_scores(memory, queue, nth, count <= 1);
    first.softmax(memory, &rows, first_columns, &mut scales, &bias, &mut softmax);
    for index in 1..count {
        let step = Iteration { iter: first_iter + index as u32, is_first: false };
        let step_columns = columns(args, steps, index, bounds, tiles.keys);
        step.start(memory, ping_pong, q);
        let bias = step.wait_for_scores(memory, queue, nth, index + 1 == count);
        step.softmax(memory, &rows, step_columns, &mut scales, &bias, &mut softmax);
    }

    let (iter, leaves_one_out) = (first_iter + max(count - 1, 0i32) as u32, count < steps.count);
    if comptime!(tiles.operands.has_eight_bits()) {
        scales.settle(&mut softmax, rows.scale);
    }
    // The other loads have zeros there already.
    let has_limit = params.rule.has_key_limit();
    if comptime!((is_varlen || has_limit && params.aligns_keys) && !tiles.widens && !tiles.operands.has_eight_bits()) {
        // Only the last step can reach past the sequence. The mask hides those keys' scores, but their values, which
        // may be NaN, would still be multiplied by zero.
        if has_keys {
            let last = first_key(args, steps, count - 1, bounds, tiles.keys);
            let keys = segment.range(true, 0i32, last, bounds.end_column);
            if keys.is_cut(tiles.keys) {
                memory.v_pipeline.consumer_wait(iter);
                clear_foreign_rows(memory.v(iter), keys);
                finish_clearing(group);
            }
        }
    }
    // A step that is left out must still pass the turn on and release its K and V.
    if leaves_one_out {
        ping_pong.wait();
        ping_pong.pass();
    }
    start_output(memory, iter);
    let attended = Attended { segment, slot: Slot { head, query }, site, scale: rows.scale, softmax };
    let is_whole = comptime!(!tiling.is_split) || item.splits == 1;
    let mut finished = attended.finish_if(is_whole, params, &args.epilogue.output, 0u32);
    finish_output(memory, iter);
    if comptime!(tiles.operands.has_eight_bits()) {
        finished.factors[0usize] *= attended.softmax.correction[0usize];
        finished.factors[1usize] *= attended.softmax.correction[1usize];
    }
    if leaves_one_out {
        memory.k_pipeline.consumer_skip(iter + 1);
    }
    if is_whole {
        args.epilogue.store(memory.shared, &finished, tiles);
    } else {
        #[comptime]
        if let ComptimeOption::Some(partials) = &args.epilogue.partials {
            attended.store_partial(
                partials,
                item,
                first_row(UNIT_POS_X / 32),
                0u32,
                comptime!(tiles.products().o.result),
            );
        }
    }
    if leaves_one_out {
        memory.v_pipeline.consumer_skip(iter + 1);
    }
    first_iter + max(steps.count, 1i32) as u32
}

#[cube]
pub(super) fn consume(args: &Args, memory: &Memory, group: u32) {
    let ping_pong = PingPong::new(group, comptime!(memory.tiles.groups), comptime!(memory.tiles.has_ping_pong()));
    let mut nth = 0u32;
    let mut iter = 0u32;
    while memory.queue(group).has_item(nth) {
        iter = attend(args, memory, group, ping_pong, nth, iter);
        nth += 1;
    }
    ping_pong.finish();
    args.epilogue.finish();
}
