//! The Ampere forward kernel, for every call that does not suit the decode kernel.

use super::{
    mainloop::{Forward, Memory},
    tiles::{Mainloop, WarpTiles},
};
use crate::{
    algorithm::{Partials, SplitKv, Targets},
    engine::{common::Pass, tensor_core::has_bias_rows},
    geometry::KeySource,
    launch::Spec,
    schedule::{Scheduler, WorkItem},
    tile::{SharedMemory, ptx},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    forward: Forward,
    scheduler: Scheduler,
    partials: ComptimeOption<Partials>,
}

#[cube]
fn attend(args: &Args, memory: &Memory, item: WorkItem, #[comptime] tiles: WarpTiles) {
    let (forward, o) = (&args.forward, comptime!(tiles.forward_products().o.result));
    let attended = forward.attend(memory, item, tiles.warps);
    if comptime!(!tiles.is_split) || item.splits == 1 {
        attended.finish(&forward.params, &forward.output, 0u32).store(&forward.output, o);
    } else {
        #[comptime]
        if let ComptimeOption::Some(partials) = &args.partials {
            attended.store_partial(
                partials,
                item,
                (UNIT_POS_X / 4 * comptime!(2 * tiles.strips as u32)) as i32,
                0u32,
                o,
            );
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] tiles: WarpTiles) {
    let (layout, tiling, scheduler) =
        (comptime!(tiles.forward_layout()), comptime!(tiles.tiling(false)), &args.scheduler);
    let memory = Memory::new(SharedMemory::new(comptime!(layout.1)), comptime!(layout.0), tiles);
    if comptime!(args.forward.params.source == KeySource::Packed) {
        for number in range_stepped(CUBE_POS_X, scheduler.count(), CUBE_COUNT_X) {
            attend(
                args,
                &memory,
                scheduler.item(&args.forward.params, scheduler.locate(number, tiling), tiling),
                tiles,
            );
            // No warp reads Q or K after an item's last barrier, but some may still be reading V.
            if comptime!(tiles.pipeline == Mainloop::Short) {
                ptx::cube_sync();
            }
        }
    } else {
        // A cache's launch has cubes for the most entries that its list could have.
        let (items, item) = scheduler.count_and_item(&args.forward.params, CUBE_POS_X, tiling);
        if comptime!(args.forward.params.source == KeySource::Dense) || CUBE_POS_X < items {
            attend(args, &memory, item, tiles);
        } else {
            args.forward.idle();
        }
    }
}

impl WarpTiles {
    pub fn forward(mut self, pass: Pass<'_>, targets: Targets<'_>) {
        self.bias = self.bias.filter(|_| has_bias_rows(pass.job));
        let (job, tiling) = (pass.job, self.tiling(false));
        let work = pass.items(tiling, self.pace(&job.launcher.hardware));
        let lists = if self.pipeline == Mainloop::Short { pass.no_lists() } else { pass.lists(&work, tiling) };
        let (split, forward) = (SplitKv::new(job, &work), Forward::bind(job, self, lists, targets));
        let scheduler = work.scheduler(job, self.operands.column_bytes());
        let spec = Spec { name: "attention_ampere_forward", units: 32 * self.warps, cubes: work.cubes() };
        let args = ArgsLaunch { forward, scheduler, partials: split.partials().into() };
        job.launcher.launch_as::<Args, Self>(args.forward.manner(), spec, kernel::expand, args, self);
        split.combine(job, &work, targets);
    }
}
