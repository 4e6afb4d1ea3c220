//! A new dropout pattern for each replay of a graph.
//!
//! A graph holds the numbers from which a call's seed was drawn, and would draw the same one every
//! time. So it also gets a launch that counts its replays on the device and mixes that into the seed.

use crate::{
    geometry::Job,
    launch::{Binding, Buffer, Spec, StreamWords},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    counter: Buffer,
    seed: Buffer,
}

#[cube]
fn kernel(args: &Args, #[comptime] _config: ()) {
    let count = args.counter.load::<u32>(0usize) + 1;
    args.counter.store::<u32>(0usize, count);
    args.seed.store::<u32>(0usize, args.seed.load::<u32>(0usize) ^ count);
}

/// Changes the seed of `job` in place, where backward finds it too, if a graph is being made.
pub fn refresh_seed(job: Job<'_>) {
    let Job { launcher, rule, .. } = job;
    if rule.retain.is_none() || !launcher.client.is_capturing() || !launcher.executes() {
        return;
    }
    static REPLAYS: StreamWords = StreamWords::new();
    let counter = &REPLAYS.get(launcher, 1);
    for (_, seed) in
        job.inputs.captures.iter().enumerate().filter(|&(number, _)| !rule.reads([rule.retain], number).is_empty())
    {
        let args = ArgsLaunch { counter: Binding::write(counter), seed: Binding::write(seed) };
        let spec = Spec { name: "attention_refresh_seed", units: 1, cubes: 1 };
        launcher.launch::<Args, ()>(spec, kernel::expand, args, ());
    }
}
