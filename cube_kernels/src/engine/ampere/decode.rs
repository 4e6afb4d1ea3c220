//! The Ampere pass over a cache for few queries, where memory is the limit.
//!
//! All warps of a cube have the same rows. Each streams its turn of the keys through buffers of its own, and
//! they meet only to [join](super::join) their results.

use super::{
    cached::Walked,
    forward::{Memory, Pass},
    join::{Join, own_channel},
};
use crate::{
    algorithm::Job,
    blocks::TileLists,
    call::Targets,
    engine::tensor_core::{lanes::lane, ptx},
    launch::{Launcher, Spec},
    plan::Streams,
    sequences::{Fold, Schedule, Scheduled},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    pass: Pass,
    schedule: Schedule,
    join: Join,
    key_heads: u32,
}

#[cube]
fn kernel(args: &Args, #[comptime] streams: Streams) {
    let (pass, tiles) = (&args.pass, comptime!(streams.tiles));
    let (arena, warp) = (ptx::shared_arena(comptime!(streams.shared_bytes())), UNIT_POS_X / 32);
    let memory = Memory::at(arena + warp * comptime!(streams.warp_bytes() as u32), tiles);
    Join::declare(streams);
    let (number, key_head) = (CUBE_POS_X / args.key_heads, (CUBE_POS_X % args.key_heads) as i32);
    let (has_entry, entry) = args.schedule.entry_if_any(&pass.task, number);
    if has_entry {
        let mut walked = Walked::new(pass, &memory, entry, key_head, lane() / 4, tiles, streams.warps);
        if args.join.run(arena, &mut walked, entry, key_head, streams) {
            walked.store(pass, entry, own_channel(streams), comptime!(streams.joined()));
        }
    }
}

pub(crate) fn decode(launcher: &mut Launcher<'_>, job: Job<'_>, streams: Streams, targets: Targets<'_>) {
    let (key_heads, tiles) = (job.call.problem.key_heads, streams.tiles);
    let cubes = Streams::wanted_cubes(job.call.problem.sequences() * key_heads, &launcher.hardware);
    let shares = (cubes / key_heads).clamp(1, Join::MOST_PARTS);
    let round = Fold { keys: tiles.columns * streams.warps, ..tiles.fold() };
    let scheduled = Scheduled::cached(launcher, job, round, shares, Join::counters(shares * key_heads));
    let args = ArgsLaunch::new(
        Pass::bind(launcher, job, tiles, TileLists::absent(), targets),
        Schedule::bind(Some(&scheduled)),
        Join::bind(launcher, &scheduled, [key_heads, shares], streams),
        key_heads as u32,
    );
    let spec = Spec {
        name: "attention_ampere_decode",
        units: 32 * streams.warps,
        cubes: scheduled.most_entries() * key_heads,
    };
    launcher.launch::<Args, Streams>(spec, kernel::expand, args, streams);
}
