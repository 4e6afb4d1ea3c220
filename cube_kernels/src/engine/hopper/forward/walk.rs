//! A computing warpgroup's walks over the keys of its cube's items.

use super::{
    Args, Config, Memory, own_queries,
    step::{Step, start_output},
    window,
};
use crate::{
    algorithm::{Columns, Rows, Run, Segment, Softmax},
    blocks::{Span, Walk},
    engine::{
        hopper::{
            pipeline::Baton,
            tile::{end_scrubbing, key_window, scrub},
        },
        tensor_core::{
            lanes::{self, Warp},
            ptx,
        },
    },
    plan::{ForwardTiles, GROUP_ROWS},
};
use cubecl::prelude::*;

#[cube]
fn columns(args: &Args, segment: Segment, walk: Walk, index: i32, span: Span, #[comptime] keys: usize) -> Columns {
    let step = walk.step(&args.lists, index);
    let first = step.tile * comptime!(keys as i32);
    Columns {
        own: key_window(segment, first, span.end_column, keys) + lanes::first_column(),
        first,
        partial: step.partial,
    }
}

/// Another sequence's queries are never stored, but huge ones would change how their warp rounds.
#[cube]
fn scrub_queries(tile: u32, group: u32, queries: Run, #[comptime] tiles: ForwardTiles) {
    if queries.is_cut(GROUP_ROWS) {
        scrub(tile, queries, comptime!((GROUP_ROWS, tiles.width)));
        end_scrubbing(group);
    }
}

/// Only a walk's last step can reach past the sequence. The mask hides those keys' scores, but their
/// values would still be multiplied by zero.
#[cube]
fn scrub_values(memory: &Memory, group: u32, turn: u32, keys: Run, #[comptime] tiles: ForwardTiles) {
    if keys.is_cut(tiles.keys) {
        memory.values.wait_full(turn);
        scrub(memory.value_buffer(turn, tiles), keys, comptime!((tiles.keys, tiles.width)));
        end_scrubbing(group);
    }
}

/// The steps that a warpgroup takes, given its `queries`. It leaves out a last one that the band hides from them all.
#[cube]
fn own_steps(args: &Args, walk: Walk, span: Span, queries: Run, #[comptime] keys: usize) -> i32 {
    let last_first_key = walk.step(&args.lists, max(walk.steps - 1, 0i32)).tile * comptime!(keys as i32);
    let end_key = queries.first + comptime!(GROUP_ROWS as i32) + span.highest;
    ptx::uniform((walk.steps - select(walk.steps > 1 && last_first_key >= end_key, 1i32, 0i32)) as u32) as i32
}

/// Takes the cube's item number `count` from `first_turn` on, and gives the next item's first turn.
/// An item with no key takes one step all the same, over blank keys that are all masked.
#[cube]
fn attend(
    args: &Args,
    memory: &Memory,
    group: u32,
    baton: Baton,
    count: u32,
    first_turn: u32,
    #[comptime] config: Config,
) -> u32 {
    let (tiles, tiling, task) = (comptime!(config.tiles), comptime!(config.tiling()), &args.task);
    let (mailbox, q) = (memory.mailbox(group, tiles), memory.query_buffer(group, count, tiles));
    let item = args.queue.order.item(task, mailbox.place(count));
    let segment = item.segment;
    let site = task.site::<Warp>(segment, item.head);
    let span = Span::new(segment, &site, item.tile, tiling);
    let queries = own_queries(segment.run(false, item.head, span.first_row, span.end_row), group);
    if comptime!(segment.is_packed) {
        scrub_queries(q, group, queries, tiles);
    }

    let first = Step { turn: first_turn, is_first: true };
    first.start(memory, baton, q, config);
    let walk = Walk::new(span, &args.lists, item, tiling);
    let (steps, has_keys) = (own_steps(args, walk, span, queries, tiles.keys), walk.steps > 0);
    let (query, layout) =
        (queries.first + lanes::first_row(lanes::warp()), comptime!(lanes::layout(1, tiles.keys, false)));
    let rows = Rows::new::<Warp>(task, &site, span, query, layout);
    let mut softmax = Softmax::new(layout);
    let listed = columns(args, segment, walk, 0i32, span, tiles.keys);
    let first_columns = Columns {
        own: select(has_keys, listed.own, 0i32),
        first: select(has_keys, listed.first, span.end_column),
        partial: listed.partial || !has_keys,
    };
    first.wait_for_scores(memory, mailbox, count, steps <= 1);
    first.end(memory, &rows, first_columns, &mut softmax, config);
    for index in 1..steps {
        let step = Step { turn: first_turn + index as u32, is_first: false };
        let step_columns = columns(args, segment, walk, index, span, tiles.keys);
        step.start(memory, baton, q, config);
        step.wait_for_scores(memory, mailbox, count, index + 1 == steps);
        step.end(memory, &rows, step_columns, &mut softmax, config);
    }

    let (turn, leaves_one_out) = (first_turn + max(steps - 1, 0i32) as u32, steps < walk.steps);
    if comptime!(segment.is_packed) {
        if has_keys {
            let last = window(args, segment, walk, steps - 1, span, tiles.keys);
            scrub_values(memory, group, turn, segment.run(true, 0i32, last, span.end_column), tiles);
        }
    }
    if leaves_one_out {
        baton.take();
        baton.pass();
    }
    start_output(memory, turn, config);
    let closed = args.output.results.close(task, &site, item, (query, 0u32.runtime()), &softmax, rows.scale);
    ptx::wait_for_products(0usize);
    memory.values.release(turn);
    if leaves_one_out {
        memory.keys.pass_over(turn + 1);
    }
    args.output.store(memory.outbox, &closed, comptime!(config.output().result), tiles);
    if leaves_one_out {
        memory.values.pass_over(turn + 1);
    }
    first_turn + max(walk.steps, 1i32) as u32
}

#[cube]
pub(super) fn compute(args: &Args, memory: &Memory, group: u32, #[comptime] config: Config) {
    let tiles = comptime!(config.tiles);
    let baton = Baton::new(group, tiles.groups, comptime!(tiles.takes_turns()));
    let mut count = 0u32;
    let mut turn = 0u32;
    while memory.mailbox(group, tiles).has_item(count) {
        turn = attend(args, memory, group, baton, count, turn, config);
        count += 1;
    }
    baton.put_away();
    args.output.finish();
}
