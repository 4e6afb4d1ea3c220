//! The block lists of one kernel, in a pack.

use super::{
    append::{append_kept, close_list},
    patch::{PATCHES, UNKNOWN, bounded_class, evaluated_class, union},
};
use crate::{
    geometry::{Bounds, CELL, Job, KernelParams, Segment, Tiling},
    launch::{Binding, DeviceTensor, Spec},
    rule::{Exact, Site},
    schedule::{BlockLists, CLASS_BITS, EVALUATES, HIDES, MaskBits, Schedule, Steps, WorkItem, WorkList, has_list},
};
use cubecl::{ir::IntKind, prelude::*};

/// In the class of a tile: the bounds have left one of its cells open.
const OPEN: u32 = 1 << CLASS_BITS;

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    list: WorkList,
    lists: BlockLists,
    /// One if the mask is the same for all.
    heads: usize,
}

/// The class of one tile by the rule's bounds, or this unit's share of it pair by pair if it `evaluates`. Cells that
/// reach past the tile, or before the sequence, can only make it seem to keep or to hide more, and either is safe.
#[cube]
fn tile_class(
    segment: Segment,
    site: &Site,
    bounds: Bounds,
    tile: i32,
    #[comptime] evaluates: bool,
    #[comptime] config: (Tiling, usize),
) -> u32 {
    let (tiling, cell) = (comptime!(config.0), comptime!(CELL as i32));
    let first_column = bounds.first_column(tile, tiling);
    let end_column = min(first_column + comptime!(tiling.columns as i32), bounds.end_column);
    let mut class = 0u32;
    for row in range_stepped(max(bounds.first_row, 0i32), bounds.end_row, cell) {
        for column in range_stepped(max(first_column, 0i32), end_column, cell) {
            let first = if comptime!(tiling.transposed) { (column, row) } else { (row, column) };
            let bounded = bounded_class(segment, site, first, cell, cell);
            if comptime!(!evaluates) {
                class |= select(bounded == UNKNOWN, OPEN, bounded);
            } else if bounded == UNKNOWN {
                class |= evaluated_class(segment, site, first, comptime!(config.1));
            }
        }
    }
    class
}

/// Each unit bounds one tile, and all evaluate those that are left open.
#[cube]
fn list(args: &Args, item: WorkItem, #[comptime] config: (Tiling, usize)) {
    let (tiling, units, segment) = (comptime!(config.0), comptime!(config.1), item.segment);
    let site = args.params.site::<Exact>(segment, item.head);
    let bounds = Bounds::new(segment, &site, item.tile, tiling);
    let (band, start) = (Steps::of_band(bounds, tiling), args.lists.start(item, tiling));
    let mut classes = Shared::<[u32]>::new_slice(units);
    let mut count = 0u32;
    for first in range_stepped(0i32, band.count, comptime!(units as i32)) {
        let (step, tiles) = (band.in_band(first + UNIT_POS as i32), min(band.count - first, comptime!(units as i32)));
        let mut class = 0u32;
        if (UNIT_POS as i32) < tiles {
            class = tile_class(segment, &site, bounds, step.tile, false, config);
        }
        classes[UNIT_POS as usize] = class;
        sync_cube();
        for index in 0..tiles {
            if workgroup_uniform_load(&classes[index as usize]) & OPEN != 0 {
                let evaluated =
                    union(tile_class(segment, &site, bounds, band.in_band(first + index).tile, true, config), units);
                class |= select(UNIT_POS as i32 == index, evaluated, 0u32);
            }
        }
        count =
            append_kept(&args.lists, start, count, step, class | select(class & HIDES != 0, EVALUATES, 0u32), units);
    }
    close_list(&args.lists, start, count);
}

#[cube]
fn kernel(args: &Args, #[comptime] config: (Tiling, usize)) {
    for number in range_stepped(CUBE_POS, args.list.entries() as usize * args.heads, CUBE_COUNT) {
        let item = args.list.item(&args.params, (number / args.heads) as u32, (number % args.heads) as i32);
        if has_list(item.segment, comptime!(config.0)) {
            list(args, item, config);
        }
    }
}

/// For a mask that tells apart `heads`.
pub(super) fn list_packed_tiles(job: Job<'_>, schedule: &Schedule, heads: usize, tiling: Tiling) -> DeviceTensor {
    let (launcher, (down, across)) = (job.launcher, tiling.counts(job.problem));
    let lists = launcher.empty(&[1, heads, 2 * down, 1 + across], ElemType::Int(IntKind::I32));
    launcher.address([&lists]);
    let units = launcher.hardware.units_per_cube(PATCHES);
    let spec = Spec { name: "attention_list_packed_tiles", units, cubes: heads * schedule.likely_entries };
    let bound = BlockLists::bind(Binding::write(&lists), &lists, MaskBits::bind(None));
    let args = ArgsLaunch { params: job.params(), list: WorkList::bind(Some(schedule)), lists: bound, heads };
    launcher.launch::<Args, (Tiling, usize)>(spec, kernel::expand, args, (tiling, units));
    lists
}
