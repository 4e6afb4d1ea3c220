//! The kernel and its launch. It is persistent where the items outnumber its cubes.
//!
//! ```text
//! for each item that the cube takes:
//!     each warp: the decode mainloop, over its share of the keys
//!     merge the warps' results, and then those of the cubes that share the tile
//!     the cube that merges last stores the output
//! ```

use super::{
    merge_tree::{MOST_SPLITS, MergeTree},
    partial::merged_channel,
    plan::Decoding,
};
use crate::{
    algorithm::Targets,
    engine::{
        ampere::{
            mainloop::{Forward, Memory},
            tiles::DecodeTiles,
        },
        common::Pass,
    },
    geometry::{Job, Tiling},
    launch::Spec,
    schedule::{Scheduler, Splitting, Work, WorkCounter},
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
        let (items, item) = scheduler.count_and_item(&forward.params, number, comptime!(decode.tiles.tiling(false)));
        if number >= items {
            forward.idle();
            break;
        }
        let mut attended = forward.attend(&memory, item, decode.warps);
        if args.tree.merge(&args.counter, shared, &mut attended, item, decode) {
            let rows = attended.finish(&forward.params, &forward.output, merged_channel(decode));
            rows.store(&forward.output, comptime!(decode.merged()));
        }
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
        let (job @ Job { launcher, problem, .. }, tiling) = (pass.job, self.tiles.tiling(false));
        // To the schedule, one step of every warp is a step.
        let coarse = Tiling { columns: tiling.columns * self.warps, ..tiling };
        let decoding = Decoding::new(problem, tiling.slot_heads, &launcher.hardware);
        let (wanted, floats) = (decoding.wanted_cubes(), self.partial().bytes() / 4);
        let entries = (wanted / problem.key_heads).clamp(1, MOST_SPLITS);
        let fewest_steps = decoding.fewest_keys_to_split().div_ceil(coarse.columns);
        let splitting = match problem.is_dense() {
            true => Splitting::Even(
                decoding.splits().min(problem.reached_keys().div_ceil(coarse.columns)).clamp(1, MOST_SPLITS),
            ),
            false => {
                Splitting::Listed { wanted: entries, fewest_steps, workspace: entries * problem.key_heads * floats }
            }
        };
        let work = Work::new(job, pass.schedules, coarse, splitting);
        let (lists, places) = (pass.lists(&work, tiling), work.most_partials());
        let partials = match work.schedule.as_ref().and_then(|schedule| schedule.workspace.clone()) {
            Some(workspace) => workspace,
            None if places > 1 => launcher.empty(&[places * problem.key_heads * floats], problem.real()),
            // Nothing is split, so any memory will do.
            None => job.inputs.q.clone(),
        };
        let args = ArgsLaunch {
            forward: Forward::bind(job, self.tiles, lists, targets),
            scheduler: work.scheduler(job, 0),
            tree: MergeTree::bind(job, places, &partials),
            counter: WorkCounter::of_stream(launcher),
        };
        // A GPU spreads one wave evenly over its groups of multiprocessors only if no cube is spare, not even an idle one.
        let is_one_wave = !problem.is_dense() && wanted <= launcher.hardware.multiprocessors;
        let cubes = if is_one_wave { entries * problem.key_heads } else { work.cubes() };
        let spec = Spec { name: "attention_ampere_decode", units: 32 * self.warps, cubes };
        launcher.launch_as::<Args, Self>(args.forward.manner(), spec, kernel::expand, args, self);
    }
}
