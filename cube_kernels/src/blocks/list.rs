//! Turning classified cells into the lists that one kernel walks.

use super::{
    CELL, Span, TileLists, Tiling, Walk,
    classify::{Cells, HIDES, KEEPS},
    walk::TileListsLaunch,
};
use crate::{
    DeviceTensor,
    algorithm::{Item, Job, Segment, Task},
    launch::{Binding, Launcher, Spec},
    rule::Exact,
};
use cubecl::{ir::IntKind, prelude::*};

#[derive(CubeType, CubeLaunch)]
struct Args {
    task: Task,
    cells: Cells,
    lists: TileLists,
    tiles: usize,
}

/// The union of the classes of the cells under one tile.
#[cube]
fn tile_class(cells: &Cells, matrix: usize, span: Span, tile: i32, #[comptime] tiling: Tiling) -> u32 {
    let first_column = tile * comptime!(tiling.columns as i32);
    let end_column = min(first_column + comptime!(tiling.columns as i32), span.end_column);
    let mut class = 0u32;
    for row in max(span.first_row, 0i32) as usize / CELL..(span.end_row as usize).div_ceil(CELL) {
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

/// One cube for each list. Its units classify a run of tiles together, and each then counts the
/// entries ahead of its own.
#[cube]
fn kernel(args: &Args, #[comptime] config: (Tiling, usize)) {
    let (tiling, units) = (comptime!(config.0), comptime!(config.1));
    let matrix = CUBE_POS / args.tiles;
    if matrix < args.cells.batch * args.cells.heads {
        let (batch, head) = ((matrix / args.cells.heads) as i32, (matrix % args.cells.heads) as i32);
        let tile = (CUBE_POS % args.tiles) as i32;
        let segment = Segment::dense(&args.task, batch);
        let span = Span::new(segment, &args.task.site::<Exact>(segment, head), tile, tiling);
        let band = Walk::of_band(span, tiling);
        let list = args.lists.start(Item { segment, head, tile }, tiling);
        let mut listed = Shared::<[u32]>::new_slice(units);
        let mut count = 0u32;
        for run in range_stepped(0i32, band.steps, comptime!(units as i32)) {
            let step = band.band_step(run + UNIT_POS as i32);
            let mut class = 0u32;
            if run + (UNIT_POS as i32) < band.steps {
                class = tile_class(&args.cells, matrix, span, step.tile, tiling);
            }
            listed[UNIT_POS as usize] = class & KEEPS;
            sync_cube();
            let mut ahead = count;
            #[unroll]
            for unit in 0..units {
                count += listed[unit];
                ahead += select(unit < UNIT_POS as usize, listed[unit], 0u32);
            }
            if class & KEEPS != 0 {
                let entry = step.tile * 2 + select(step.partial || class & HIDES != 0, 1i32, 0i32);
                args.lists.entries.store::<i32>(list + 1 + ahead as usize, entry);
            }
            sync_cube();
        }
        if UNIT_POS == 0 {
            args.lists.entries.store::<u32>(list, count);
        }
    }
}

impl TileLists {
    pub(super) fn bind(entries: Binding, lists: &DeviceTensor) -> TileListsLaunch {
        let stride = |axis: usize| if lists.shape[axis] == 1 { 0 } else { lists.strides[axis] };
        TileListsLaunch::new(entries, stride(0), stride(1), stride(2))
    }
}

pub(super) fn list_tiles(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    cells: &DeviceTensor,
    tiling: Tiling,
) -> DeviceTensor {
    let (down, across) = tiling.counts(&job.call.problem);
    let lists =
        DeviceTensor::empty(launcher, &[cells.shape[0], cells.shape[1], down, 1 + across], ElemType::Int(IntKind::I32));
    launcher.address([cells, &lists]);
    let units = launcher.hardware.units_per_cube(64);
    let spec = Spec { name: "attention_list_tiles", units, cubes: cells.shape[0] * cells.shape[1] * down };
    let args = ArgsLaunch::new(
        job.task(),
        Cells::bind(Binding::read(cells), cells),
        TileLists::bind(Binding::write(&lists), &lists),
        down,
    );
    launcher.launch::<Args, (Tiling, usize)>(spec, kernel::expand, args, (tiling, units));
    lists
}
