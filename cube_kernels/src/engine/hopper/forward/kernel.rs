//! The kernel, which gives each warpgroup its role, and its launch.

use super::{
    args::{Args, ArgsLaunch, Memory},
    consumer::consume,
    epilogue::Epilogue,
    producer::produce,
};
use crate::{
    algorithm::Targets,
    engine::{
        common::Pass,
        hopper::{
            plan::HopperPlan,
            tiles::{ForwardTiles, GROUP_ROWS},
            tma::TmaTensor,
            warpgroups::{persistent, register_split},
        },
        tensor_core::warp_in_group,
    },
    schedule::{Splitting, WorkCounter},
    tile::ptx,
};
use cubecl::prelude::*;

#[cube]
fn kernel(args: &Args, #[comptime] tiles: ForwardTiles) {
    let groups = comptime!(tiles.groups);
    ptx::declare(comptime!(tiles.products().registers()));
    let memory = Memory::new(tiles);
    if ptx::uniform(UNIT_POS_X / 32) == 1 {
        args.q.prefetch_map();
        args.k.prefetch_map();
        args.v.prefetch_map();
    }
    if UNIT_POS_X == 0 {
        #[unroll]
        for group in 0..comptime!(groups as u32) {
            memory.queue(group).pipeline.init(1usize);
        }
        memory.k_pipeline.init(groups);
        memory.v_pipeline.init(groups);
        ptx::fence_async();
    }
    // No warp may touch an mbarrier before it is set up.
    sync_cube();

    let group = ptx::uniform(UNIT_POS_X / 128);
    if group == comptime!(groups as u32) {
        ptx::shrink_registers(comptime!(register_split(groups).0));
        if ptx::uniform(warp_in_group()) == 0 {
            produce(args, &memory);
        }
    } else {
        ptx::grow_registers(comptime!(register_split(groups).1));
        consume(args, &memory, group);
    }
}

impl HopperPlan {
    pub fn forward(&self, pass: Pass<'_>, targets: Targets<'_>) {
        let (job, tiles @ ForwardTiles { operands, .. }) = (pass.job, self.forward);
        let (work, lists) = pass.work(tiles.tiling(), Splitting::default());
        let [q, k, v] = operands.readable(job);
        let args = ArgsLaunch {
            q: TmaTensor::bind(&q, GROUP_ROWS),
            k: TmaTensor::bind(&k, tiles.keys),
            v: TmaTensor::bind(&v, tiles.keys),
            params: job.params(),
            lists,
            counter: WorkCounter::if_needed(job, &work, &pass.tables.counters),
            scheduler: work
                .scheduler(job, [operands.k, operands.v].iter().map(|of| of.channels * of.format.size()).sum()),
            epilogue: Epilogue::bind(job, targets, tiles),
        };
        let spec = persistent(job, &work, "attention_hopper_forward", tiles.groups);
        job.launcher.launch_alone::<Args, ForwardTiles>(spec, kernel::expand, args, tiles);
    }
}
