//! The portable pass over a cache. Each unit holds one slot of a folded tile.

use super::{forward::Pass, grid::Place, tile::Shape};
use crate::{
    CELL,
    algorithm::{Item, Job, Rows, Run},
    blocks::{TileLists, Walk},
    call::Targets,
    launch::{Launcher, Spec, real},
    plan::PortablePlan,
    rule::Exact,
    sequences::{Fold, Parts, Schedule, Slot, Split},
};
use cubecl::prelude::*;

/// Not every runtime says how many multiprocessors it has, and these kernels' cubes are small.
const FEWEST_CUBES: usize = 32;
const CUBES_PER_MULTIPROCESSOR: usize = 4;

impl PortablePlan {
    fn fold(self) -> Fold {
        Fold { slots: self.units, queries: self.rows, keys: CELL }
    }
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    pass: Pass,
    schedule: Schedule,
    parts: Parts,
    key_heads: usize,
    channel_parts: usize,
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: Shape) {
    let (pass, task, fold) = (&args.pass, &args.pass.task, comptime!(shape.plan.fold()));
    let (piece, channel) = (CUBE_POS / args.channel_parts, CUBE_POS % args.channel_parts * comptime!(shape.plan.width));
    if piece / args.key_heads < args.schedule.entries() as usize {
        let entry = args.schedule.entry(task, (piece / args.key_heads) as u32);
        let (segment, key_head) = (entry.segment, (piece % args.key_heads) as i32);
        let slot = Slot::new(task, key_head, entry.tile, UNIT_POS, fold);
        let site = task.site::<Exact>(segment, slot.head);
        let span = Slot::span(task, segment, &site, entry.tile, fold);
        let walk = Walk::part(span, &site, entry.part, entry.parts, comptime!(fold.tiling()));
        let rows = Rows::new::<Exact>(task, &site, span, slot.query, comptime!(shape.layout()));
        let queries = segment.run(false, slot.head, slot.query, span.end_row);
        let found = pass.walk(&rows, walk, queries, segment.cached_keys(key_head, span.end_column), channel, shape);
        if entry.parts == 1 {
            let item = Item { segment, head: slot.head, tile: entry.tile };
            pass.store(Place { item, first_row: span.first_row, row: slot.query, channel }, &site, &rows, &found);
        } else {
            let first = UNIT_POS as i32 * comptime!(fold.queries as i32);
            let to =
                Run { batch: entry.share, head: key_head, origin: 0i32, first, end: i32::MAX, may_start_early: false };
            #[unroll]
            for r in 0..fold.queries {
                found.sums.store(&args.parts.values, to, channel, r, real(1.0));
                if channel == 0 {
                    args.parts.store_totals(
                        entry,
                        key_head,
                        first + comptime!(r as i32),
                        found.softmax.so_far::<Exact>(r),
                    );
                }
            }
        }
    }
}

pub(crate) fn cached(launcher: &mut Launcher<'_>, job: Job<'_>, plan: PortablePlan, targets: Targets<'_>) {
    let problem = &job.call.problem;
    let resident = (launcher.hardware.multiprocessors * CUBES_PER_MULTIPROCESSOR).max(FEWEST_CUBES);
    let split = Split::new(launcher, job, plan.fold(), resident);
    let channel_parts = problem.value_size.div_ceil(plan.width);
    let args = ArgsLaunch::new(
        Pass::bind(job, TileLists::absent(), targets),
        Schedule::bind(Some(&split.scheduled)),
        split.parts(),
        problem.key_heads,
        channel_parts,
    );
    let cubes = split.scheduled.most_entries() * problem.key_heads * channel_parts;
    let spec = Spec { name: "attention_portable_cached", units: plan.units, cubes };
    launcher.launch::<Args, Shape>(spec, kernel::expand, args, Shape { plan, transposed: false });
    split.join(launcher, job, targets);
}
