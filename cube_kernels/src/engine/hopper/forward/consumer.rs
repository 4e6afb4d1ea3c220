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
    args::{Args, Memory, first_key, own_queries},
    step::{Iteration, start_output},
};
use crate::{
    algorithm::{Columns, Rows, Softmax},
    engine::{
        hopper::{
            tiles::GROUP_ROWS,
            tma::{clear_foreign_rows, finish_clearing, key_window},
            warpgroups::PingPong,
        },
        tensor_core::{Attended, Warp, first_column, first_row, warp_fragment, warp_in_group},
    },
    geometry::{Bounds, RowRange, Segment},
    schedule::{Slot, Steps},
    tile::ptx,
};
use cubecl::prelude::*;

#[cube]
fn columns(
    args: &Args,
    segment: Segment,
    steps: Steps,
    index: i32,
    bounds: Bounds,
    #[comptime] keys: usize,
) -> Columns {
    let step = steps.at(&args.lists, index);
    let first = step.tile * comptime!(keys as i32);
    Columns { own: key_window(segment, first, bounds.end_column, keys) + first_column(), first, partial: step.partial }
}

/// The steps that a warpgroup takes, given its `queries`. It leaves out a last one that the band hides from them all.
#[cube]
fn own_count(args: &Args, steps: Steps, bounds: Bounds, queries: RowRange, #[comptime] keys: usize) -> i32 {
    let last_first_key = steps.at(&args.lists, max(steps.count - 1, 0i32)).tile * comptime!(keys as i32);
    let end_key = queries.first + comptime!(GROUP_ROWS as i32) + bounds.highest;
    ptx::uniform((steps.count - select(steps.count > 1 && last_first_key >= end_key, 1i32, 0i32)) as u32) as i32
}

/// Takes the cube's `nth` item from iteration `first_iter` on, and gives the next item's first iteration.
/// An item with no key takes one step all the same, over zeros that are all masked.
#[cube]
fn attend(args: &Args, memory: &Memory, group: u32, ping_pong: PingPong, nth: u32, first_iter: u32) -> u32 {
    let (params, tiles, tiling) = (&args.params, comptime!(memory.tiles), comptime!(memory.tiles.tiling()));
    let (queue, q) = (memory.queue(group), memory.q(group, nth));
    let item = args.scheduler.item(params, queue.coord(nth));
    let (segment, is_varlen) = (item.segment, comptime!(params.source.is_varlen()));
    let site = params.site::<Warp>(segment, item.head);
    let bounds = item.bounds(params, &site, tiling);
    let queries = own_queries(segment.range(false, item.head, bounds.first_row, bounds.end_row), group);
    if is_varlen {
        // Another sequence's queries are never stored, but huge ones would change how their warp rounds.
        if queries.is_cut(GROUP_ROWS) {
            clear_foreign_rows(q, queries);
            finish_clearing(group);
        }
    }

    let first = Iteration { iter: first_iter, is_first: true };
    first.start(memory, ping_pong, q);
    let steps = Steps::new(bounds, &args.lists, item, tiling);
    let (count, has_keys) = (own_count(args, steps, bounds, queries, tiles.keys), steps.count > 0);
    let (query, fragment) =
        (queries.first + first_row(warp_in_group()), comptime!(warp_fragment(1, tiles.keys, false)));
    let rows = Rows::new::<Warp>(params, &site, bounds, query, fragment);
    let mut softmax = Softmax::new(fragment);
    let listed = columns(args, segment, steps, 0i32, bounds, tiles.keys);
    let first_columns = Columns {
        own: select(has_keys, listed.own, 0i32),
        first: select(has_keys, listed.first, bounds.end_column),
        partial: listed.partial || !has_keys,
    };
    first.wait_for_scores(memory, queue, nth, count <= 1);
    first.softmax(memory, &rows, first_columns, &mut softmax);
    for index in 1..count {
        let step = Iteration { iter: first_iter + index as u32, is_first: false };
        let step_columns = columns(args, segment, steps, index, bounds, tiles.keys);
        step.start(memory, ping_pong, q);
        step.wait_for_scores(memory, queue, nth, index + 1 == count);
        step.softmax(memory, &rows, step_columns, &mut softmax);
    }

    let (iter, leaves_one_out) = (first_iter + max(count - 1, 0i32) as u32, count < steps.count);
    if is_varlen {
        // Only the last step can reach past the sequence. The mask hides those keys' scores, but their values, which
        // may be NaN, would still be multiplied by zero.
        if has_keys {
            let last = first_key(args, segment, steps, count - 1, bounds, tiles.keys);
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
    let attended = Attended { segment, slot: Slot { head: item.head, query }, site, scale: rows.scale, softmax };
    let finished = attended.finish(params, &args.epilogue.output, 0u32);
    ptx::wgmma_wait(0usize);
    memory.v_pipeline.consumer_release(iter);
    if leaves_one_out {
        memory.k_pipeline.consumer_skip(iter + 1);
    }
    args.epilogue.store(memory.shared, &finished, tiles);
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
