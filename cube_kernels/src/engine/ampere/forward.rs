//! The Ampere forward kernel, for batches, packs, and caches with many queries.

use super::{
    mainloop::{Forward, Memory},
    plan::AmperePlan,
    tiles::WarpTiles,
};
use crate::{
    algorithm::{Partials, SplitKv, Targets},
    engine::{
        common::Pass,
        tensor_core::{Attended, Destination, Warp, first_column, store_row},
    },
    geometry::KeySource,
    launch::{Spec, real},
    schedule::{Scheduler, TileCoord, WorkItem},
    tile::{Registers, SharedMemory},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    forward: Forward,
    scheduler: Scheduler,
    partials: ComptimeOption<Partials>,
}

/// Leaves the unit's rows unnormalised, for the combine launch.
#[cube]
fn store_partial(partials: &Partials, item: WorkItem, attended: &Attended, #[comptime] o: Registers) {
    let (fragment, live) = (comptime!(attended.softmax.fragment), attended.live_rows());
    #[unroll]
    for r in 0..fragment.rows {
        let row = (UNIT_POS_X / 4) as i32 * comptime!(fragment.rows as i32) + comptime!(r as i32);
        let to = Destination {
            batch: item.partial,
            head: item.head,
            row,
            exists: comptime!(r as i32) < live,
            channel: 0u32,
        };
        store_row(&partials.values, to, o, fragment, r, real(1.0));
        let max_and_sum = attended.softmax.so_far::<Warp>(r);
        if to.exists && first_column() == 0 {
            partials.store_softmax(item, row, max_and_sum);
        }
    }
}

#[cube]
fn attend(args: &Args, memory: &Memory, coord: TileCoord, #[comptime] tiles: WarpTiles) {
    let (forward, o) = (&args.forward, comptime!(tiles.forward_products().o.result));
    let item = args.scheduler.item(&forward.params, coord);
    let attended = forward.attend(memory, item, tiles.warps);
    if comptime!(!tiles.packs_gqa) || item.splits == 1 {
        attended.finish(&forward.params, &forward.output, 0u32).store(&forward.output, o);
    } else {
        #[comptime]
        if let ComptimeOption::Some(partials) = &args.partials {
            store_partial(partials, item, &attended, o);
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] tiles: WarpTiles) {
    let (layout, tiling, scheduler) =
        (comptime!(tiles.forward_layout()), comptime!(tiles.tiling(false)), &args.scheduler);
    let memory = Memory::new(SharedMemory::new(comptime!(layout.1)), comptime!(layout.0), tiles);
    if comptime!(args.forward.params.source == KeySource::Packed) {
        // No barrier is needed between items. No warp reads Q or K after an item's last barrier, and V is not loaded
        // before the next one's first.
        for number in range_stepped(CUBE_POS_X, scheduler.count(), CUBE_COUNT_X) {
            attend(args, &memory, scheduler.locate(number, tiling), tiles);
        }
    } else {
        let coord = scheduler.locate(CUBE_POS_X, tiling);
        if scheduler.has(coord) {
            attend(args, &memory, coord, tiles);
        }
    }
}

impl AmperePlan {
    pub fn forward(&self, pass: Pass<'_>, targets: Targets<'_>) {
        let (job, tiles) = (pass.job, self.forward);
        let split = SplitKv::new(job, tiles.tiling(false), tiles.resident_cubes(&job.launcher.hardware));
        let (work, lists) = pass.work(tiles.tiling(false), split.splitting);
        let (forward, scheduler) =
            (Forward::bind(job, tiles, lists, targets), work.scheduler(job, tiles.column_bytes()));
        let spec = Spec { name: "attention_ampere_forward", units: 32 * tiles.warps, cubes: work.cubes() };
        let args = ArgsLaunch { forward, scheduler, partials: split.partials() };
        job.launcher.launch::<Args, WarpTiles>(spec, kernel::expand, args, tiles);
        split.combine(job, &work, targets);
    }
}
