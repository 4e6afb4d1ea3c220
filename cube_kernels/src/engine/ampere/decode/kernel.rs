//! The kernel and its launch. It is persistent where the items outnumber its cubes.
//!
//! ```text
//! for each item that the cube takes:
//!     each warp: the decode mainloop, over its share of the keys
//!     merge the warps' results, and then those of the cubes that share the tile
//!     the cube that merges last stores the output
//! ```

use super::{merge_tree::MergeTree, partial::merged_channel};
use crate::{
    algorithm::Targets,
    engine::{
        ampere::{
            mainloop::{Forward, Memory},
            tiles::DecodeTiles,
        },
        common::Pass,
    },
    geometry::Tiling,
    launch::Spec,
    schedule::{Scheduler, WorkCounter},
    tile::{SharedMemory, ptx},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    forward: Forward,
    scheduler: Scheduler,
    tree: MergeTree,
    counter: WorkCounter,
}

#[cube]
fn kernel(args: &Args, #[comptime] decode: DecodeTiles) {
    let (forward, scheduler, layout) = (&args.forward, &args.scheduler, comptime!(decode.layout()));
    let shared = SharedMemory::new(comptime!(layout.2));
    let memory = Memory::new(shared.piece(comptime!(layout.0), UNIT_POS_X / 32), comptime!(layout.1), decode.tiles);
    ptx::declare(comptime!(vec![decode.fetched()]));
    let mut number = CUBE_POS_X;
    loop {
        let coord = scheduler.locate(number, comptime!(decode.tiles.tiling(false)));
        let (entries, item) = scheduler.list.entries_and_item(&forward.params, coord.tile, coord.head as i32);
        if coord.tile >= entries {
            break;
        }
        let mut attended = forward.attend(&memory, item, decode.warps);
        if args.tree.merge(&args.counter, shared, &mut attended, item, decode) {
            let rows = attended.finish(&forward.params, &forward.output, merged_channel(decode));
            rows.store(&forward.output, comptime!(decode.merged()));
        }
        let items = entries * scheduler.heads;
        if items <= CUBE_COUNT_X {
            break;
        }
        number = args.counter.take_for_cube(shared, items);
        if number >= items {
            break;
        }
    }
}

impl DecodeTiles {
    pub fn forward(self, pass: Pass<'_>, targets: Targets<'_>) {
        let (job, hardware, key_heads) = (pass.job, &pass.job.launcher.hardware, pass.job.problem.key_heads);
        let cubes = Self::wanted_cubes(job.problem.sequences() * key_heads, hardware);
        let (splitting, tree) = MergeTree::bind(cubes / key_heads, key_heads, self);
        // To the schedule, one step of every warp is a step.
        let tiling = Tiling { columns: self.tiles.columns * self.warps, ..self.tiles.tiling(false) };
        let (work, lists) = pass.work(tiling, splitting);
        let workspace = work.schedule.as_ref().and_then(|schedule| schedule.workspace.as_ref());
        let counter = WorkCounter::bind(workspace.expect("a workspace was asked for"));
        let (forward, scheduler) = (Forward::bind(job, self.tiles, lists, targets), work.scheduler(job, 0));
        // A GPU spreads one wave evenly over its groups of multiprocessors only if no cube is spare, not even an idle one.
        let cubes = if cubes <= hardware.multiprocessors { splitting.wanted * key_heads } else { work.cubes() };
        let spec = Spec { name: "attention_ampere_decode", units: 32 * self.warps, cubes };
        job.launcher.launch::<Args, Self>(spec, kernel::expand, ArgsLaunch { forward, scheduler, tree, counter }, self);
    }
}
