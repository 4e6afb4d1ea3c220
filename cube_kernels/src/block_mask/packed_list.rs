//! The block lists of one kernel, in a pack.

use super::classify::{HIDES, KEEPS, PATCHES, cell_class};
use crate::{
    geometry::{Bounds, CELL, Job, KernelParams, Segment, Tiling},
    launch::{Binding, DeviceTensor, Spec},
    rule::{Exact, Site},
    schedule::{BlockLists, Schedule, Steps, WorkItem, WorkList, has_list},
};
use cubecl::{ir::IntKind, prelude::*};

/// A class has two bits, so a word holds those of this many tiles.
const TILES_PER_WORD: i32 = 16;

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    list: WorkList,
    lists: BlockLists,
    /// One if the mask is the same for all.
    heads: usize,
}

/// This unit's share of the class of one tile. Cells that reach past the tile, or before the sequence,
/// can only make it seem to keep or to hide more than it does, and either is safe.
#[cube]
fn tile_class(segment: Segment, site: &Site, bounds: Bounds, tile: i32, #[comptime] config: (Tiling, usize)) -> u32 {
    let (tiling, cell) = (comptime!(config.0), comptime!(CELL as i32));
    let first_column = bounds.first_column(tile, tiling);
    let end_column = min(first_column + comptime!(tiling.columns as i32), bounds.end_column);
    let mut class = 0u32;
    for row in range_stepped(max(bounds.first_row, 0i32), bounds.end_row, cell) {
        for column in range_stepped(max(first_column, 0i32), end_column, cell) {
            class |= if comptime!(tiling.transposed) {
                cell_class(segment, site, column, row, comptime!(config.1))
            } else {
                cell_class(segment, site, row, column, comptime!(config.1))
            };
        }
    }
    class
}

#[cube]
fn list(args: &Args, item: WorkItem, #[comptime] config: (Tiling, usize)) {
    let (tiling, units) = (comptime!(config.0), comptime!(config.1));
    let site = args.params.site::<Exact>(item.segment, item.head);
    let bounds = Bounds::new(item.segment, &site, item.tile, tiling);
    let band = Steps::of_band(bounds, tiling);
    let start = args.lists.start(item, tiling);
    let mut shares = Shared::<[u32]>::new_slice(units);
    let mut count = 0usize;
    for first in range_stepped(0i32, band.count, TILES_PER_WORD) {
        let tiles = min(band.count - first, TILES_PER_WORD);
        let mut classes = 0u32;
        for index in 0..tiles {
            classes |=
                tile_class(item.segment, &site, bounds, band.in_band(first + index).tile, config) << (index as u32 * 2);
        }
        shares[UNIT_POS as usize] = classes;
        sync_cube();
        if UNIT_POS == 0 {
            for unit in 1..units {
                classes |= shares[unit];
            }
            for index in 0..tiles {
                let (step, class) = (band.in_band(first + index), classes >> (index as u32 * 2));
                if class & KEEPS != 0 {
                    count += 1;
                    let entry = step.tile * 2 + select(step.partial || class & HIDES != 0, 1i32, 0i32);
                    args.lists.entries.store::<i32>(start + count, entry);
                }
            }
        }
        sync_cube();
    }
    if UNIT_POS == 0 {
        args.lists.entries.store::<u32>(start, count as u32);
    }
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
    let bound = BlockLists::bind(Binding::write(&lists), &lists);
    let args = ArgsLaunch { params: job.params(), list: WorkList::bind(Some(schedule)), lists: bound, heads };
    launcher.launch::<Args, (Tiling, usize)>(spec, kernel::expand, args, (tiling, units));
    lists
}
