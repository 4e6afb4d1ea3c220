//! The block lists of one kernel in a batch: from classified cells, or straight from a mask of the keys alone.

use super::{
    append::{append_kept, close_list},
    classify::Cells,
    key_mask::class_by_keys,
};
use crate::{
    geometry::{Bounds, CELL, Job, KernelParams, Tiling},
    launch::{Binding, DeviceTensor, Spec},
    rule::Exact,
    schedule::{BlockLists, MaskBits, Steps, WorkItem},
};
use cubecl::{ir::IntKind, prelude::*};

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    cells: ComptimeOption<Cells>,
    lists: BlockLists,
    /// One if the mask is the same for all.
    batch: usize,
    heads: usize,
    tiles: usize,
}

/// The union of the classes of the cells under one tile.
#[cube]
fn tile_class(cells: &Cells, matrix: usize, bounds: Bounds, tile: i32, #[comptime] tiling: Tiling) -> u32 {
    let first_column = tile * comptime!(tiling.columns as i32);
    let end_column = min(first_column + comptime!(tiling.columns as i32), bounds.end_column);
    let mut class = 0u32;
    for row in max(bounds.first_row, 0i32) as usize / CELL..(bounds.end_row as usize).div_ceil(CELL) {
        for column in first_column as usize / CELL..(end_column as usize).div_ceil(CELL) {
            class |= if comptime!(tiling.transposed) {
                cells.class(matrix, column, row)
            } else {
                cells.class(matrix, row, column)
            };
        }
    }
    class
}

/// One cube for each list.
#[cube]
fn kernel(args: &Args, #[comptime] config: (Tiling, usize)) {
    let (tiling, units) = (comptime!(config.0), comptime!(config.1));
    let matrix = CUBE_POS / args.tiles;
    if matrix < args.batch * args.heads {
        let (batch, head) = ((matrix / args.heads) as i32, (matrix % args.heads) as i32);
        let tile = (CUBE_POS % args.tiles) as i32;
        let segment = args.params.dense(batch);
        let site = args.params.site::<Exact>(segment, head);
        let bounds = Bounds::new(segment, &site, tile, tiling);
        let band = Steps::of_band(bounds, tiling);
        let list = args.lists.start(WorkItem::whole(segment, head, tile), tiling);
        let mut count = 0u32;
        for first in range_stepped(0i32, band.count, comptime!(units as i32)) {
            let step = band.in_band(first + UNIT_POS as i32);
            let mut class = 0u32;
            #[comptime]
            match &args.cells {
                ComptimeOption::Some(cells) => {
                    if first + (UNIT_POS as i32) < band.count {
                        class = tile_class(cells, matrix, bounds, step.tile, tiling);
                    }
                }
                ComptimeOption::None => class = class_by_keys(segment, &site, bounds, band, first, config),
            }
            count = append_kept(&args.lists, list, count, step, class, units);
        }
        close_list(&args.lists, list, count);
    }
}

/// For a mask that tells apart `[batch, heads]`. Only a mask of the keys alone needs no `cells`.
pub(super) fn list_tiles(
    job: Job<'_>,
    [batch, heads]: [usize; 2],
    cells: Option<&DeviceTensor>,
    tiling: Tiling,
) -> DeviceTensor {
    let (launcher, (down, across)) = (job.launcher, tiling.counts(job.problem));
    let lists = launcher.empty(&[batch, heads, down, 1 + across], ElemType::Int(IntKind::I32));
    launcher.address(cells.into_iter().chain([&lists]));
    let units = launcher.hardware.units_per_cube(64);
    let spec = Spec { name: "attention_list_tiles", units, cubes: batch * heads * down };
    let args = ArgsLaunch {
        params: job.params(),
        cells: cells.map(|cells| Cells::bind(Binding::read(cells), cells)).into(),
        lists: BlockLists::bind(Binding::write(&lists), &lists, MaskBits::bind(None)),
        batch,
        heads,
        tiles: down,
    };
    launcher.launch::<Args, (Tiling, usize)>(spec, kernel::expand, args, (tiling, units));
    lists
}
