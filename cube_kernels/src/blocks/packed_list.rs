//! The lists that one kernel walks in a pack.

use super::{
    CELL, Span, TileLists, Tiling, Walk,
    classify::{HIDES, KEEPS, PATCHES, cell_class},
    walk::has_list,
};
use crate::{
    DeviceTensor,
    algorithm::{Item, Job, Segment, Task},
    launch::{Binding, Launcher, Spec},
    rule::{Exact, Site},
    sequences::{Schedule, Scheduled},
};
use cubecl::{ir::IntKind, prelude::*};

/// A class has two bits, so a word holds those of this many tiles.
const TILES_PER_WORD: i32 = 16;

#[derive(CubeType, CubeLaunch)]
struct Args {
    task: Task,
    schedule: Schedule,
    lists: TileLists,
    /// One if the mask is the same for all.
    heads: usize,
}

/// This unit's share of the class of one tile. Cells that reach past the tile, or before the sequence,
/// can only make it seem to keep or to hide more than it does, and either is safe.
#[cube]
fn tile_class(segment: Segment, site: &Site, span: Span, tile: i32, #[comptime] config: (Tiling, usize)) -> u32 {
    let (tiling, cell) = (comptime!(config.0), comptime!(CELL as i32));
    let first_column = span.first_column(tile, tiling);
    let end_column = min(first_column + comptime!(tiling.columns as i32), span.end_column);
    let mut class = 0u32;
    for row in range_stepped(max(span.first_row, 0i32), span.end_row, cell) {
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
fn list(args: &Args, item: Item, #[comptime] config: (Tiling, usize)) {
    let (tiling, units) = (comptime!(config.0), comptime!(config.1));
    let site = args.task.site::<Exact>(item.segment, item.head);
    let span = Span::new(item.segment, &site, item.tile, tiling);
    let band = Walk::of_band(span, tiling);
    let start = args.lists.start(item, tiling);
    let mut shares = Shared::<[u32]>::new_slice(units);
    let mut count = 0usize;
    for run in range_stepped(0i32, band.steps, TILES_PER_WORD) {
        let tiles = min(band.steps - run, TILES_PER_WORD);
        let mut classes = 0u32;
        for index in 0..tiles {
            classes |=
                tile_class(item.segment, &site, span, band.band_step(run + index).tile, config) << (index as u32 * 2);
        }
        shares[UNIT_POS as usize] = classes;
        sync_cube();
        if UNIT_POS == 0 {
            for unit in 1..units {
                classes |= shares[unit];
            }
            for index in 0..tiles {
                let (step, class) = (band.band_step(run + index), classes >> (index as u32 * 2));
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
    for number in range_stepped(CUBE_POS, args.schedule.entries() as usize * args.heads, CUBE_COUNT) {
        let entry = args.schedule.entry(&args.task, (number / args.heads) as u32);
        if has_list(entry.segment, comptime!(config.0)) {
            list(args, Item { segment: entry.segment, head: (number % args.heads) as i32, tile: entry.tile }, config);
        }
    }
}

/// For a mask that tells apart `heads`.
pub(super) fn list_packed_tiles(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    scheduled: &Scheduled,
    heads: usize,
    tiling: Tiling,
) -> DeviceTensor {
    let (down, across) = tiling.counts(&job.call.problem);
    let lists = DeviceTensor::empty(launcher, &[1, heads, 2 * down, 1 + across], ElemType::Int(IntKind::I32));
    launcher.address([&lists]);
    let units = launcher.hardware.units_per_cube(PATCHES);
    let spec = Spec { name: "attention_list_packed_tiles", units, cubes: heads * scheduled.likely_entries };
    let bound = TileLists::bind(Binding::write(&lists), &lists);
    let args = ArgsLaunch::new(job.task(), Schedule::bind(Some(scheduled)), bound, heads);
    launcher.launch::<Args, (Tiling, usize)>(spec, kernel::expand, args, (tiling, units));
    lists
}
