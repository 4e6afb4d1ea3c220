//! The backward mainloop for wide heads. For dK:
//!
//! ```text
//! for each query head of the group, for each step:
//!     S^T = K Q^T and dP^T = V dO^T for the warpgroup's half of the queries, chunk by chunk
//!     P^T = exp(S^T - lse);  dS^T = P^T * (dP^T - delta);  trade dS^T
//!     dK += dS^T Q for its half of the channels, chunk by chunk
//! store dK
//! ```
//!
//! For dQ, queries and keys change places. dV has no dP, and sums `P^T dO`.

use super::{
    args::{CopiedRows, WideArgs},
    ring::{Ring, StepSource},
    tiles::{WideKind, WideTiles},
};
use crate::{
    algorithm::{Columns, Statistics},
    engine::tensor_core::{
        Destination, Head, Warp, first_column, first_row, gradient_scale, lane, store_row, warp_in_group,
    },
    geometry::Bounds,
    launch::{Real, View},
    schedule::{Steps, WorkItem},
    tile::{Fragment, ptx},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub(super) struct WideGradient {
    pub statistics: Statistics,
    pub gradient: View,
}

/// Where columns are queries, each lane loads the statistics of some of its warp's, from `first` on.
#[cube]
fn load_statistics(
    args: &WideArgs,
    from: &Statistics,
    item: WorkItem,
    first: i32,
    #[comptime] tiles: WideTiles,
) -> Sequence<Real> {
    let mut values = Sequence::<Real>::new();
    #[unroll]
    for round in 0..comptime!(if tiles.tiling().transposed { tiles.own_columns() / 32 } else { 0 }) {
        let query = first + lane() as i32 + comptime!(32 * round as i32);
        let (saved, deltas) =
            from.load(&args.params, item.segment, item.head, query, comptime!(Fragment::dense(1, 2, false)));
        values.push(saved.max[0usize]);
        values.push(saved.log_sum[0usize]);
        values.push(deltas[0usize]);
    }
    values
}

/// Adds what the query head of `item` gives to the gradient of the cube's rows.
#[cube]
fn mainloop(
    args: &WideArgs,
    results: &WideGradient,
    ring: &mut Ring,
    copied: &CopiedRows,
    item: WorkItem,
    bounds: Bounds,
) {
    let (tiles, tiling, products) =
        (comptime!(ring.tiles), comptime!(ring.tiles.tiling()), comptime!(ring.tiles.products()));
    let steps = Steps::new(bounds, &args.lists, item, tiling);
    ring.start_steps(args, copied, item, bounds, steps);
    let row = bounds.first_row + first_row(warp_in_group());
    let head =
        Head::new(&args.params, &results.statistics, &args.lists, item, bounds, row, comptime!(tiles.fragment()));
    let statistics = ring.exchange.tiles_of(comptime!(tiles.layout().statistics)).0;
    for index in 0..ptx::uniform(steps.count as u32) as i32 {
        let source = StepSource::new(args, item, bounds, steps, index, tiles);
        let first = source.columns.first + ring.group as i32 * comptime!(tiles.own_columns() as i32);
        let loaded = load_statistics(args, &results.statistics, item, first, tiles);
        ring.multiply_scores(args, copied, &source);
        #[unroll]
        for i in 0..loaded.len() {
            let to = statistics.from(0u32, lane()).at(comptime!(i % 3), comptime!(i / 3 * 32));
            ptx::store_own_shared(to, u32::reinterpret(f32::cast_from(loaded[i])));
        }
        // The warp's statistics must be whole, and the other warp must have read the last step's weights.
        ring.exchange.sync_strip();
        let columns = Columns::of(source.columns, first + first_column(), source.step);
        let weights = head.weights(products, statistics, 0u32, columns, &Sequence::<Real>::new());
        if comptime!(tiles.kind != WideKind::Dv) {
            head.differentiate(products, statistics, 0u32, &weights);
        }
        ring.add_columns(args, copied, &source);
    }
    head.finish();
}

#[cube]
pub(super) fn differentiate_wide(args: &WideArgs, results: &WideGradient, ring: &mut Ring, item: WorkItem) {
    let (params, tiles, tiling) = (&args.params, comptime!(ring.tiles), comptime!(ring.tiles.tiling()));
    let (fragment, sums) = (comptime!(tiles.fragment()), comptime!(tiles.sums().result));
    let (first_head, end_head) = item.query_heads(params, tiling);
    let bounds = item.bounds(params, &params.site::<Warp>(item.segment, first_head), tiling);
    let copied = CopiedRows::of_item(args, item, bounds, tiling);
    ring.start_item(args, &copied);
    ptx::clear(sums);
    for head in first_head..end_head {
        mainloop(args, results, ring, &copied, item.of_head(params, head, tiling), bounds);
    }
    let factor = if comptime!(tiles.kind == WideKind::Dv) {
        params.survivor_scale.get::<Real>()
    } else {
        gradient_scale(params, bounds, tiling.transposed)
    };
    #[unroll]
    for r in 0..fragment.rows {
        let row = bounds.first_row + first_row(warp_in_group()) + comptime!(fragment.row_offset(r));
        let to = Destination::new(item, row, ring.group * comptime!(tiles.own_channels() as u32), tiling);
        store_row(&results.gradient, to, sums, fragment, r, factor);
    }
}
