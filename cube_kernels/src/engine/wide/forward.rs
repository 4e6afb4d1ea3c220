//! The forward mainloop for wide heads.
//!
//! ```text
//! for each step:
//!     S = Q K^T for the warpgroup's half of the keys, chunk by chunk
//!     trade each row's maximum;  P = softmax step;  trade P
//!     O = O * correction + P V for its half of the channels, chunk by chunk
//! trade each row's sum;  store O, or a partial result, and merge those if the cube is the last
//! ```
//!
//! Where a step has only 64 keys, the first warpgroup may take them all and hand its P to the second.

use super::{
    args::{CopiedRows, WideArgs},
    merge::Splits,
    ring::{Ring, StepSource},
};
use crate::{
    algorithm::{Columns, Output, Rows, Softmax},
    engine::tensor_core::{
        Attended, Warp, first_column, first_row, read_result, rescale, warp_in_group, write_rounded,
    },
    launch::{Real, real},
    schedule::{Slot, Steps, WorkItem},
    tile::ptx,
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub(super) struct WideOutput {
    pub output: Output,
    /// If tiles may be split.
    pub splits: ComptimeOption<Splits>,
}

/// Adds the sums over the other warp's keys, which have the same maxima.
#[cube]
fn join_sums(ring: &Ring, softmax: &mut Softmax) {
    let mut own = Sequence::<Real>::new();
    #[unroll]
    for r in 0..softmax.fragment.rows {
        own.push(softmax.own_share(r).1);
    }
    softmax.add_sums(&ring.exchange.trade_rows(&own));
}

/// From a step's keys to the warp's P, and O rescaled for it.
#[cube]
fn weigh(
    args: &WideArgs,
    ring: &mut Ring,
    copied: &CopiedRows,
    source: &StepSource,
    rows: &Rows,
    softmax: &mut Softmax,
) {
    let tiles = comptime!(ring.tiles);
    ring.multiply_scores(args, copied, source);
    let mut scores = read_result(comptime!(tiles.products().s));
    let own = source.columns.first + ring.group as i32 * comptime!(tiles.second_column() as i32) + first_column();
    let rule =
        softmax.score(rows, Columns::of(source.columns, own, source.step), &mut scores, &Sequence::<Real>::new());
    let others = ring.exchange.trade_rows(&softmax.own_maxima(&scores));
    softmax.weigh::<Warp>(&rule, rows.scale, &mut scores, &others);
    write_rounded(comptime!(tiles.weights()[0]), &scores);
    rescale(&*softmax, comptime!(tiles.sums().result), comptime!(!tiles.packs_gqa));
}

/// The same for the warpgroup that has no scores of its own. Its sums stay zero.
#[cube]
fn follow(
    args: &WideArgs,
    ring: &mut Ring,
    copied: &CopiedRows,
    source: &StepSource,
    rows: &Rows,
    softmax: &mut Softmax,
) {
    ring.pass_scores(args, copied, source);
    let mut none = Sequence::<Real>::new();
    #[unroll]
    for _ in 0..softmax.fragment.rows {
        none.push(real(f64::NEG_INFINITY));
    }
    softmax.follow::<Warp>(rows.scale, &ring.exchange.trade_rows(&none));
    rescale(&*softmax, comptime!(ring.tiles.sums().result), true);
    ring.exchange.receive_weights();
}

#[cube]
pub(super) fn attend_wide(args: &WideArgs, results: &WideOutput, ring: &mut Ring, item: WorkItem) {
    let (params, tiles, tiling) = (&args.params, comptime!(ring.tiles), comptime!(ring.tiles.tiling()));
    let (segment, fragment, o) = (item.segment, comptime!(tiles.fragment()), comptime!(tiles.sums().result));
    let slot = item.slot(params, UNIT_POS_X % 128 / 4, tiling);
    let site = params.site::<Warp>(segment, slot.head);
    let bounds = item.bounds(params, &site, tiling);
    let (steps, copied) =
        (Steps::new(bounds, &args.lists, item, tiling), CopiedRows::of_item(args, item, bounds, tiling));
    ring.start_item(args, &copied);
    ring.start_steps(args, &copied, item, bounds, steps);

    let query = if comptime!(tiling.packs_gqa()) { slot.query } else { bounds.first_row + first_row(warp_in_group()) };
    let rows = Rows::new::<Warp>(params, &site, bounds, args.lists.bits.of(segment, slot.head), query, fragment);
    let mut softmax = Softmax::new(fragment);
    ptx::clear(o);
    for index in 0..ptx::uniform(steps.count as u32) as i32 {
        let source = StepSource::new(args, item, bounds, steps, index, tiles);
        if comptime!(!tiles.has_leader) {
            weigh(args, ring, &copied, &source, &rows, &mut softmax);
        } else if ring.group == 0 {
            weigh(args, ring, &copied, &source, &rows, &mut softmax);
            ring.exchange.send_weights();
            ring.exchange.sync_strip();
        } else {
            follow(args, ring, &copied, &source, &rows, &mut softmax);
        }
        ring.add_columns(args, &copied, &source);
    }
    join_sums(&*ring, &mut softmax);

    let attended = Attended { segment, slot: Slot { head: slot.head, query }, site, scale: rows.scale, softmax };
    let channel = ring.group * comptime!(tiles.own_channels() as u32);
    if comptime!(!tiling.is_split) || item.splits == 1 {
        attended.finish(params, &results.output, channel).store(&results.output, o);
    } else {
        #[comptime]
        if let ComptimeOption::Some(splits) = &results.splits {
            attended.store_partial(&splits.partials, item, (UNIT_POS_X % 128 / 4 * 2) as i32, channel, o);
            splits.merge(params, &results.output, &ring.exchange, item);
        }
    }
}
