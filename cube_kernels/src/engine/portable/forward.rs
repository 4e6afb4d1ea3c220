//! The portable forward pass, for batches, packs and caches.
//!
//! ```text
//! load Q into registers
//! for each few keys:
//!     stage K;  S = Q K^T;  P, correction = softmax step
//!     stage V;  O = O * correction + P V
//! store O, or a partial result if the tile's keys are split
//! ```

use super::{
    grid::{Grid, Place},
    plan::{PortablePlan, Shape},
    tile::{RegisterTile, SharedTile},
};
use crate::{
    algorithm::{Columns, Output, Partials, Rows, Softmax, SplitKv, Targets},
    engine::common::Pass,
    geometry::{CELL, KernelParams, Pages, RowRange},
    launch::{Real, View, ViewLaunch, real},
    rule::Exact,
    schedule::{BlockLists, Steps},
};
use cubecl::{ir::UIntKind, prelude::*};

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    lists: BlockLists,
    grid: Grid,
    pages: Pages,
    q: View,
    k: View,
    v: View,
    output: Output,
    partials: ComptimeOption<Partials>,
}

/// Leaves the unit's rows unnormalised, for the combine launch.
#[cube]
fn store_partial(partials: &Partials, place: Place, softmax: &Softmax, o: &RegisterTile) {
    let (item, first) = (place.item, UNIT_POS as i32 * comptime!(softmax.fragment.rows as i32));
    let to = RowRange::plain(item.partial, item.head, first, i32::MAX);
    #[unroll]
    for r in 0..comptime!(softmax.fragment.rows) {
        o.store(&partials.values, to, place.channel, r, real(1.0));
        if place.channel == 0 {
            partials.store_softmax(item, first + comptime!(r as i32), softmax.so_far::<Exact>(r));
        }
    }
}

#[cube]
fn attend(args: &Args, place: Place, #[comptime] shape: Shape) {
    let (params, plan, tiling) = (&args.params, comptime!(shape.plan), comptime!(shape.tiling()));
    let (item, segment) = (place.item, place.item.segment);
    let site = params.site::<Exact>(segment, place.head);
    let bounds = item.bounds(params, &site, tiling);
    let steps = Steps::new(bounds, &args.lists, item, tiling);
    let rows = Rows::new::<Exact>(
        params,
        &site,
        bounds,
        args.lists.bits.of(segment, place.head),
        place.row,
        comptime!(shape.fragment()),
    );
    let (queries, keys) =
        (segment.range(false, place.head, place.row, bounds.end_row), item.keys(params, bounds, tiling));
    let mut q = RegisterTile::first_part(&args.q, queries, plan);
    let mut o = RegisterTile::zeros(plan);
    let mut shared = SharedTile::new(shape);
    let mut softmax = Softmax::new(comptime!(shape.fragment()));
    for index in 0..steps.count {
        let step = steps.at(&args.lists, index);
        let start = step.tile * comptime!(CELL as i32);
        for first in range_stepped(start, min(start + comptime!(CELL as i32), keys.end), comptime!(plan.columns as i32))
        {
            let mut scores = shared.products(&mut q, &args.q, queries, &args.k, &args.pages, keys.from(first));
            softmax.step::<Exact>(&rows, Columns { own: first, first, step }, &mut scores, &Sequence::<Real>::new());
            shared.accumulate(
                &mut o,
                &softmax.correction,
                &scores,
                &args.v,
                &args.pages,
                keys.from(first),
                place.channel,
            );
        }
    }

    if item.splits == 1 {
        #[unroll]
        for r in 0..plan.rows {
            let finished = softmax.finish::<Exact>(&site, rows.scale, r);
            if queries.has(comptime!(r as i32)) {
                o.store(&args.output.out, queries, place.channel, r, finished.factor);
                if place.channel == 0 {
                    args.output.store_lse(params, segment, place.head, place.row + comptime!(r as i32), &finished);
                }
            }
        }
    } else {
        #[comptime]
        if let ComptimeOption::Some(partials) = &args.partials {
            store_partial(partials, place, &softmax, &o);
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: Shape) {
    for number in range_stepped(CUBE_POS, args.grid.count(), CUBE_COUNT) {
        let place = args.grid.place(&args.params, number, shape);
        if place.has_rows {
            attend(args, place, shape);
        }
    }
}

impl PortablePlan {
    pub fn forward(self, pass: Pass<'_>, targets: Targets<'_>) {
        let (job, shape) = (pass.job, Shape { plan: self, transposed: false });
        let (work, lists) = pass.work(shape.tiling(), Self::pace(&job.launcher.hardware));
        let split = SplitKv::new(job, &work);
        let size = [job.problem.queries, job.problem.value_size];
        let (spec, grid) = Grid::bind(job, &work, "attention_portable_forward", self, size);
        let sides = [(&job.inputs.k, job.problem.head_size), (&job.inputs.v, job.problem.value_size)];
        let [k, v] = sides.map(|(rows, channels)| match job.problem.has_fp8_cache {
            true => ViewLaunch { channels, ..View::read(&rows.viewed_as(ElemType::UInt(UIntKind::U32))) },
            false => View::read(rows),
        });
        let q = View::read(&job.inputs.q);
        let (pages, output) = (Pages::bind(job), Output::bind(job, targets));
        let args =
            ArgsLaunch { params: job.params(), lists, grid, pages, q, k, v, output, partials: split.partials().into() };
        job.launcher.launch::<Args, Shape>(spec, kernel::expand, args, shape);
        split.combine(job, &work, targets);
    }
}
