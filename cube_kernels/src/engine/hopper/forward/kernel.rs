//! The kernel, which gives each warpgroup its role, and its launch.

use super::{
    args::{Args, ArgsLaunch, Memory},
    consumer::consume,
    epilogue::Epilogue,
    producer::produce,
};
use crate::{
    algorithm::{SplitKv, Targets},
    engine::{
        common::Pass,
        hopper::{
            tiles::{ForwardTiles, GROUP_ROWS, STRIP},
            tma::{TmaBias, TmaTensor},
            warpgroups::{persistent, register_split},
        },
        tensor_core::{bias_registers, has_bias_rows, warp_in_group},
    },
    geometry::Pages,
    schedule::WorkCounter,
    tile::ptx,
};
use cubecl::prelude::*;

#[cube]
fn kernel(args: &Args, #[comptime] tiles: ForwardTiles) {
    let groups = comptime!(tiles.groups);
    ptx::declare(comptime!(tiles.products().registers()));
    ptx::declare(comptime!(vec![bias_registers(tiles.bias, tiles.fragment())]));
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

impl ForwardTiles {
    pub fn forward(mut self, pass: Pass<'_>, targets: Targets<'_>) {
        let job = pass.job;
        self.bias = self.bias.filter(|_| has_bias_rows(job));
        let (work, lists) = pass.work(self.tiling(), self.pace(&job.launcher.hardware));
        let (split, [q, k, v]) = (SplitKv::new(job, &work), self.operands.readable(job));
        let args = ArgsLaunch {
            q: TmaTensor::bind(&q, if self.packs_gqa { STRIP } else { GROUP_ROWS }),
            k: TmaTensor::bind_keys(job.problem, &k, self.keys),
            v: TmaTensor::bind_keys(job.problem, &v, self.keys),
            bias: TmaBias::bind(job, self.bias, work.tiling.rows),
            params: job.params(),
            pages: Pages::bind(job.inputs),
            lists,
            counter: WorkCounter::if_needed(job, &work),
            scheduler: work.scheduler(job, self.operands.column_bytes()),
            epilogue: Epilogue::bind(job, targets, &split, self),
        };
        let spec = persistent(job, &work, "attention_hopper_forward", self.groups);
        job.launcher.launch_alone::<Args, Self>(spec, kernel::expand, args, self);
        split.combine(job, &work, targets);
    }
}
