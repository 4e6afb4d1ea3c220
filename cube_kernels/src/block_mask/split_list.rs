//! The block lists of a kernel whose tiles pack GQA: one for each split of a tile, for all the query heads in it.
//!
//! Such a tile has few queries, so evaluating its pairs beforehand would save nothing. The rule's bounds alone decide.

use super::{
    append::{append_kept, close_list},
    patch::bounded_class,
};
use crate::{
    geometry::{Bounds, Job, KernelParams, Tiling},
    launch::{Binding, DeviceTensor, Spec},
    rule::Exact,
    schedule::{BlockLists, EVALUATES, HIDES, MaskBits, Scheduler, Steps, TileCoord, Work, WorkItem},
};
use cubecl::{ir::IntKind, prelude::*};

/// The keys over which the rule is bounded at a time. No page is smaller, and so no block that a model picks.
const KEYS: usize = 16;

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    scheduler: Scheduler,
    lists: BlockLists,
    /// The key heads that get lists, and the query heads of each that the mask tells apart.
    heads: u32,
    group: i32,
}

#[cube]
fn tile_class(args: &Args, item: WorkItem, bounds: Bounds, tile: i32, #[comptime] tiling: Tiling) -> u32 {
    let (first_key, queries) = (bounds.first_column(tile, tiling), bounds.end_row - bounds.first_row);
    let mut class = 0u32;
    for member in 0..args.group {
        let site = args.params.site::<Exact>(item.segment, item.head * args.params.group + member);
        for key in range_stepped(first_key, first_key + comptime!(tiling.columns as i32), comptime!(KEYS as i32)) {
            class |= bounded_class(item.segment, &site, (bounds.first_row, key), queries, comptime!(KEYS as i32));
        }
    }
    class | select(class & HIDES != 0, EVALUATES, 0u32)
}

/// One cube for each list.
#[cube]
fn kernel(args: &Args, #[comptime] config: (Tiling, usize)) {
    let (params, tiling, units) = (&args.params, comptime!(config.0), comptime!(config.1));
    let coord = TileCoord { batch: 0u32, head: CUBE_POS as u32 % args.heads, tile: CUBE_POS as u32 / args.heads };
    if coord.tile < args.scheduler.count() / args.scheduler.heads {
        let item = args.scheduler.item(params, coord, tiling);
        let bounds = item.bounds(params, &params.site::<Exact>(item.segment, item.head * params.group), tiling);
        let (band, start) = (Steps::of_band(bounds, tiling).share(item, tiling), args.lists.start(item, tiling));
        let mut count = 0u32;
        for first in range_stepped(0i32, band.count, comptime!(units as i32)) {
            let step = band.in_band(first + UNIT_POS as i32);
            let mut class = 0u32;
            if first + (UNIT_POS as i32) < band.count {
                class = tile_class(args, item, bounds, step.tile, tiling);
            }
            count = append_kept(&args.lists, start, count, step, class, units);
        }
        close_list(&args.lists, start, count);
    }
}

/// For the kernel that does `work` in steps of `tiling`.
pub(super) fn list_splits(job: Job<'_>, work: &Work, tiling: Tiling, tells_heads_apart: bool) -> DeviceTensor {
    let Job { launcher, problem, .. } = job;
    let (heads, group) = if tells_heads_apart { (problem.key_heads, problem.group()) } else { (1, 1) };
    let most_steps = tiling.counts(problem).1.div_ceil(work.splits);
    let lists = launcher.empty(&[1, heads, work.entries(), 1 + most_steps], ElemType::Int(IntKind::I32));
    launcher.address([&lists]);
    let spec = Spec {
        name: "attention_list_splits",
        units: launcher.hardware.units_per_cube(128),
        cubes: heads * work.entries(),
    };
    let args = ArgsLaunch {
        params: job.params(),
        scheduler: work.scheduler(job, 0),
        lists: BlockLists::bind(Binding::write(&lists), &lists, MaskBits::bind(None)),
        heads: heads as u32,
        group: group as i32,
    };
    launcher.launch::<Args, (Tiling, usize)>(spec, kernel::expand, args, (tiling, spec.units));
    lists
}
