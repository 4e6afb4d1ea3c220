//! The portable backward pass. One kernel is launched twice: for dQ, and with queries and keys changing places for
//! dK and dV. In the second:
//!
//! ```text
//! for each query head, for each few queries:
//!     S = K Q^T;  dP = V dO^T;  P and dS from the saved statistics
//!     dK += dS Q;  dV += P dO
//! ```
//!
//! A learned element sums dS over many queries, and with it the rounding by which dP and `rowsum(O * dO)` differ. So
//! under a score rule, the first launch also sums `P * dP`, and the second takes that for delta.

use super::{
    dots::{Dots, zeros},
    grid::{Grid, Place},
    plan::{PortablePlan, Shape},
    preprocess::preprocess,
    tile::{RegisterTile, SharedTile},
};
use crate::{
    algorithm::{CaptureGradients, Columns, Rows, Statistics, Weights},
    engine::common::{BackwardTensors, Pass, Side, oriented},
    geometry::{CELL, Job, KernelParams, Pages},
    launch::{Binding, Buffer, Real, real},
    rule::Exact,
    schedule::{BlockLists, Steps},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    lists: BlockLists,
    grid: Grid,
    /// Absent.
    pages: Pages,
    rows: Side,
    columns: Side,
    /// Of `rows`.
    gradients: Side,
    /// Its deltas lack dlse.
    statistics: Statistics,
    /// With dlse in place of the deltas, if there is any.
    to_lse: Statistics,
    /// Where each query's sum of `P * dP` goes, if it is wanted.
    means: Buffer,
}

/// Adds what query head `head` gives to the gradients of the unit's rows.
#[cube]
fn add_head(
    args: &Args,
    place: Place,
    head: i32,
    d_qk: &mut RegisterTile,
    dv: &mut RegisterTile,
    #[comptime] shape: Shape,
) {
    let (plan, tiling, fragment) = (comptime!(shape.plan), comptime!(shape.tiling()), comptime!(shape.fragment()));
    let (params, segment, pages) = (&args.params, place.item.segment, &args.pages);
    let site = params.site::<Exact>(segment, head);
    let bounds = place.item.bounds(params, &site, tiling);
    let steps = Steps::new(bounds, &args.lists, place.item.of_head(params, head, tiling), tiling);
    let rows = Rows::new::<Exact>(params, &site, bounds, args.lists.bits.of(segment, head), place.row, fragment);
    let own = segment.range(shape.transposed, place.item.head, place.row, bounds.end_row);
    let mut qk = RegisterTile::first_part(&args.rows.qk, own, plan);
    let mut vo = RegisterTile::first_part(&args.rows.vo, own, plan);
    let mut shared = SharedTile::new(shape);
    // Every part of the channels finds the same dS, so only the first adds to the captures' gradients.
    let captures = CaptureGradients::new(&site, place.channel == 0);
    // A row's weights share the rounding of its log-sum. Summed around the output's delta, that cancels. With a sink
    // they do not add up to one, so the centre must be zero.
    let mut centres = Sequence::<Real>::new();
    if args.means.is_bound() {
        let deltas = args.statistics.load(params, segment, head, place.row, fragment).1;
        #[unroll]
        for r in 0..plan.rows {
            centres.push(if site.has_sink() { real(0.0) } else { deltas[r] });
        }
    }
    let mut means = Dots::new(plan.rows);
    let mut ones = Array::<Real>::new(plan.rows);
    #[unroll]
    for r in 0..plan.rows {
        ones[r] = real(1.0);
    }

    for index in 0..steps.count {
        let step = steps.at(&args.lists, index);
        let others = place.item.of_head(params, head, tiling).columns(params, bounds, step.tile, tiling);
        let end = min(others.first + comptime!(CELL as i32), others.end);
        for first in range_stepped(others.first, end, comptime!(plan.columns as i32)) {
            let other = others.from(first);
            let products = shared.products(&mut qk, &args.rows.qk, own, &args.columns.qk, pages, other);
            let mut gradients = shared.products(&mut vo, &args.rows.vo, own, &args.columns.vo, pages, other);
            let first_query = if comptime!(shape.transposed) { first } else { place.row };
            let (saved, deltas) = args.statistics.load(params, segment, head, first_query, fragment);
            let weights = Weights::recompute::<Exact>(
                &rows,
                Columns::of(other, first, step),
                &products,
                &Sequence::<Real>::new(),
                &saved,
            );
            let has_lse_gradient = args.to_lse.is_bound();
            let to_lse = if comptime!(has_lse_gradient) {
                args.to_lse.load(params, segment, head, first_query, fragment).1
            } else {
                Sequence::<Real>::new()
            };
            if args.means.is_bound() {
                let mut run = zeros(plan.rows);
                weights.add_to(&mut run, &gradients, &centres, true);
                means.add(&run);
            }
            weights.differentiate::<Exact>(&mut gradients, &deltas, &to_lse, &captures);
            shared.accumulate(d_qk, &ones, &gradients, &args.columns.qk, pages, other, place.channel);
            if comptime!(shape.transposed) {
                shared.accumulate(dv, &ones, &weights.retained(), &args.columns.vo, pages, other, place.channel);
            }
        }
    }
    captures.flush::<Exact>(&site);
    if args.means.is_bound() {
        #[unroll]
        for r in 0..plan.rows {
            let query = place.row + comptime!(r as i32);
            if place.channel == 0 && query < segment.queries {
                args.means.store::<Real>(params.row_index(segment, head, query), centres[r] + means.totals[r]);
            }
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: Shape) {
    let plan = comptime!(shape.plan);
    let params = &args.params;
    for number in range_stepped(CUBE_POS, args.grid.count(), CUBE_COUNT) {
        let place = args.grid.place(params, number, shape);
        let segment = place.item.segment;
        let to = segment.range(shape.transposed, place.item.head, place.row, segment.rows(shape.transposed));
        if place.has_rows {
            let mut d_qk = RegisterTile::zeros(plan);
            let mut dv = RegisterTile::zeros(plan);
            let (first_head, end_head) = place.item.query_heads(params, comptime!(shape.tiling()));
            for head in first_head..end_head {
                add_head(args, place, head, &mut d_qk, &mut dv, shape);
            }
            #[unroll]
            for r in 0..plan.rows {
                if to.has(comptime!(r as i32)) {
                    d_qk.store(&args.gradients.qk, to, place.channel, r, params.scale.get::<Real>());
                    if comptime!(shape.transposed) {
                        let factor = params.survivor_scale.get::<Real>();
                        dv.store(&args.gradients.vo, to, place.channel, r, factor);
                    }
                }
            }
        }
    }
}

impl PortablePlan {
    pub fn backward(self, pass: Pass<'_>, tensors: &BackwardTensors<'_>) {
        let Job { launcher, problem, inputs, .. } = pass.job;
        let [means, to_lse] = preprocess(pass.job, tensors);
        let statistics = |deltas| Statistics::bind(&tensors.saved.normalizer, deltas);
        let of_output = means.as_ref().unwrap_or(tensors.deltas);
        // Whether or not anything is learned, so that freezing a tensor changes no bit of dK.
        let sums_means = pass.job.rule.score.is_some() && !tensors.is_shard;
        let of_scores = sums_means.then(|| launcher.empty(&of_output.shape, of_output.dtype));
        for (transposed, name, size) in [
            (false, "attention_portable_backward_q", [problem.queries, problem.head_size]),
            (true, "attention_portable_backward_kv", [problem.keys, problem.widest_head()]),
        ] {
            let shape = Shape { plan: self, transposed };
            let (work, lists) = pass.work(shape.tiling(), Self::pace(&pass.job.launcher.hardware));
            let (spec, grid) = Grid::bind(pass.job, &work, name, self, size);
            let sides = oriented([&inputs.q, &tensors.incoming.out], [&inputs.k, &inputs.v], transposed);
            let [rows, columns] = sides.map(Side::read);
            let args = ArgsLaunch {
                params: pass.job.of_backward(transposed).params(),
                lists,
                grid,
                pages: Pages::absent(),
                rows,
                columns,
                gradients: Side::write(tensors.results(transposed)),
                statistics: statistics(of_scores.as_ref().filter(|_| transposed).unwrap_or(of_output)),
                to_lse: to_lse.as_ref().map_or_else(Statistics::absent, statistics),
                means: of_scores.as_ref().filter(|_| !transposed).map_or_else(Binding::absent, Binding::write),
            };
            launcher.launch::<Args, Shape>(spec, kernel::expand, args, shape);
        }
    }
}
