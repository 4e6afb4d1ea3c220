//! The kernel, which gives each warpgroup its role, and its launch.

use super::{
    args::{Args, ArgsLaunch, Memory},
    consumer::consume,
    epilogue::Epilogue,
    producer::produce,
    quantize::quantize,
};
use crate::{
    algorithm::{SplitKv, Targets},
    engine::{
        common::{Pass, Side},
        hopper::{
            tiles::{ForwardTiles, GROUP_ROWS, STRIP},
            tma::{TmaBias, TmaSideLaunch, TmaTensor},
            warpgroups::{persistent, producer_warps, register_split},
        },
        tensor_core::{bias_registers, has_bias_rows, piece_registers, warp_in_group},
    },
    geometry::Pages,
    launch::Manner,
    schedule::WorkCounter,
    tile::{Buffers, ptx},
};
use cubecl::prelude::*;

#[cube]
fn kernel(args: &Args, #[comptime] tiles: ForwardTiles) {
    let groups = comptime!(tiles.groups);
    ptx::declare(comptime!(tiles.products().registers()));
    ptx::declare(comptime!(vec![bias_registers(tiles.bias, tiles.fragment()), piece_registers()]));
    ptx::declare(comptime!(tiles.eight_bit_registers()));
    let memory = Memory::new(tiles);
    if ptx::uniform(UNIT_POS_X / 32) == 1 {
        args.q.prefetch_map();
        #[comptime]
        if let ComptimeOption::Some(maps) = &args.maps {
            maps.qk.prefetch_map();
            maps.vo.prefetch_map();
        }
    }
    if UNIT_POS_X == 0 {
        #[unroll]
        for group in 0..comptime!(groups as u32) {
            memory.queue(group).pipeline.init(1usize);
        }
        memory.k_pipeline.init_for(comptime!(producer_warps(tiles.widens)), groups);
        memory.v_pipeline.init_for(comptime!(producer_warps(tiles.widens)), groups);
        ptx::fence_async();
    }
    // No warp may touch an mbarrier before it is set up.
    if tiles.is_paired {
        ptx::cluster_sync();
    } else {
        sync_cube();
    }

    let group = ptx::uniform(UNIT_POS_X / 128);
    if group == comptime!(groups as u32) {
        ptx::shrink_registers(comptime!(register_split(groups, tiles.widens).0));
        if ptx::uniform(warp_in_group()) < comptime!(producer_warps(tiles.widens) as u32) {
            produce(args, &memory);
        }
    } else {
        ptx::grow_registers(comptime!(register_split(groups, tiles.widens).1));
        consume(args, &memory, group);
    }
}

impl ForwardTiles {
    pub fn forward(mut self, pass: Pass<'_>, targets: Targets<'_>) {
        let job = pass.job;
        self.bias = self.bias.filter(|_| has_bias_rows(job));
        let (work, lists) = pass.work(self.tiling(), self.pace(&job.launcher.hardware));
        let ([q, k, v], scales) = match self.operands.has_eight_bits() {
            true => quantize(job, self.operands),
            false => (self.operands.readable(job), None),
        };
        let (split, layout) = (SplitKv::new(job, &work), self.layout());
        let map = |tensor, tiles: Buffers| match self.is_paired {
            true => TmaTensor::bind_multicast(tensor, tiles.layout.rows),
            false => TmaTensor::bind_keys(job.problem, tensor, tiles.layout.rows),
        };
        let args = ArgsLaunch {
            q: TmaTensor::bind(&q, if self.packs_gqa { STRIP } else { GROUP_ROWS }),
            maps: (!self.widens).then(|| TmaSideLaunch { qk: map(&k, layout.k), vo: map(&v, layout.v) }).into(),
            codes: self.widens.then(|| Side::read([&k, &v])).into(),
            scales: scales.into(),
            bias: TmaBias::bind(job, self.bias, if self.packs_gqa { STRIP } else { work.tiling.rows }),
            params: job.params(),
            pages: Pages::bind(job),
            lists,
            counter: WorkCounter::if_needed(job, &work),
            scheduler: work.scheduler(job, self.operands.column_bytes()),
            epilogue: Epilogue::bind(job, targets, &split, self),
        };
        let mut spec = persistent(job, &work, "attention_hopper_forward", self.groups);
        spec.cubes -= spec.cubes % self.cubes();
        let manner = if self.is_paired { Manner::Paired } else { Manner::Alone };
        job.launcher.launch_as::<Args, Self>(manner, spec, kernel::expand, args, self);
        split.combine(job, &work, targets);
    }
}
