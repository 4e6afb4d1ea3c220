//! The Ampere pass over a cache for few queries, where memory is the limit.
//!
//! All warps of a cube have the same rows. Each streams its turn of the keys through buffers of its own, and
//! they meet only to [join](super::join) their results. An *item* is an entry of the schedule for one key head.

use super::{
    cached::Walked,
    forward::{Memory, Pass},
    join::Join,
    part::own_channel,
    tally::Tally,
};
use crate::{
    algorithm::Job,
    blocks::TileLists,
    call::Targets,
    engine::tensor_core::{lanes::lane, ptx},
    launch::{Launcher, Spec},
    plan::Streams,
    sequences::{Fold, Schedule, Scheduled, Sequences},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    pass: Pass,
    schedule: Schedule,
    join: Join,
    tally: Tally,
    key_heads: u32,
}

#[cube]
fn kernel(args: &Args, #[comptime] streams: Streams) {
    let (pass, tiles) = (&args.pass, comptime!(streams.tiles));
    let (arena, warp) = (ptx::shared_arena(comptime!(streams.shared_bytes())), UNIT_POS_X / 32);
    let memory = Memory::at(arena + warp * comptime!(streams.warp_bytes() as u32), tiles);
    Join::declare(streams);
    let mut item = CUBE_POS_X;
    loop {
        let (number, key_head) = (item / args.key_heads, (item % args.key_heads) as i32);
        let (entries, entry) = args.schedule.entries_and_entry(&pass.task, number);
        if number >= entries {
            break;
        }
        let mut walked = Walked::new(pass, &memory, entry, key_head, lane() / 4, tiles, streams.warps);
        if args.join.run(&args.tally, arena, &mut walked, entry, key_head, streams) {
            walked.store(pass, entry, own_channel(streams), comptime!(streams.joined()));
        }
        let items = entries * args.key_heads;
        if items <= CUBE_COUNT_X {
            break;
        }
        item = args.tally.take(arena, items);
        if item >= items {
            break;
        }
    }
}

pub(crate) fn decode(launcher: &mut Launcher<'_>, job: Job<'_>, streams: Streams, targets: Targets<'_>) {
    let is_lone =
        job.call.problem.sequences() == 1 && matches!(job.inputs.sequences, Sequences::Cached { table: None, .. });
    let streams = if is_lone { streams.for_lone_sequence() } else { streams };
    let (key_heads, tiles) = (job.call.problem.key_heads, streams.tiles);
    let cubes = Streams::wanted_cubes(job.call.problem.sequences() * key_heads, &launcher.hardware);
    let shares = (cubes / key_heads).clamp(1, Join::MOST_PARTS);
    let round = Fold { keys: tiles.columns * streams.warps, ..tiles.fold() };
    let workspace = Join::workspace(shares * key_heads, streams);
    let scheduled = Scheduled::cached(launcher, job, round, shares, workspace);
    // A GPU spreads one wave evenly over its groups of multiprocessors only if no cube is spare, not even an idle one.
    let entries = if cubes <= launcher.hardware.multiprocessors { shares } else { scheduled.most_entries() };
    let args = ArgsLaunch::new(
        Pass::bind(launcher, job, tiles, TileLists::absent(), targets),
        Schedule::bind(Some(&scheduled)),
        Join::bind(workspace, shares),
        Tally::bind(&scheduled),
        key_heads as u32,
    );
    let spec = Spec { name: "attention_ampere_decode", units: 32 * streams.warps, cubes: entries * key_heads };
    launcher.launch::<Args, Streams>(spec, kernel::expand, args, streams);
}
