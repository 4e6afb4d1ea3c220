//! The kernel for wide heads, and the launches of both passes. A cube takes one item, or a few in a pack.

use super::{
    args::{WideArgs, WideArgsLaunch},
    backward::{WideGradient, WideGradientLaunch, differentiate_wide},
    forward::{WideOutput, WideOutputLaunch, attend_wide},
    merge::Splits,
    producer::fill_ring,
    ring::Ring,
    tiles::{WIDE_ROWS, WIDE_UNITS, WideKind, WideTiles},
};
use crate::{
    algorithm::{Output, SplitKv, Targets},
    engine::{
        common::{BackwardTensors, Pass, Side},
        hopper::{TmaSideLaunch, TmaTensor, producer_warps, register_split},
        tensor_core::{Preprocess, piece_registers, warp_in_group, with_row_gradients},
    },
    geometry::{Job, Pages},
    launch::Manner,
    launch::{DeviceTensor, Spec},
    schedule::Work,
    tile::ptx,
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    wide: WideArgs,
    /// One of these is there.
    output: ComptimeOption<WideOutput>,
    gradient: ComptimeOption<WideGradient>,
}

#[cube]
fn consume(args: &Args, ring: &mut Ring) {
    let (wide, tiling) = (&args.wide, comptime!(ring.tiles.tiling()));
    for number in range_stepped(CUBE_POS_X, wide.scheduler.count(), CUBE_COUNT_X) {
        let item = wide.scheduler.item(&wide.params, wide.scheduler.locate(number, tiling), tiling);
        #[comptime]
        if let ComptimeOption::Some(output) = &args.output {
            attend_wide(wide, output, ring, item);
        }
        #[comptime]
        if let ComptimeOption::Some(gradient) = &args.gradient {
            differentiate_wide(wide, gradient, ring, item);
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] tiles: WideTiles) {
    ptx::declare(comptime!(tiles.products().registers(tiles.received())));
    ptx::declare(comptime!(vec![tiles.held(), piece_registers(), tiles.merged()[0], tiles.merged()[1]]));
    let mut ring = Ring::new(tiles);
    if comptime!(tiles.is_hopper) {
        if UNIT_POS_X == 0 {
            ring.pipeline.init_for(comptime!(producer_warps(tiles.widens)), 2usize);
            ptx::fence_async();
        }
        // No warp may touch an mbarrier before it is set up.
        sync_cube();
        if ring.group == 2 {
            ptx::shrink_registers(comptime!(register_split(2, tiles.widens).0));
            if ptx::uniform(warp_in_group()) < comptime!(producer_warps(tiles.widens) as u32) {
                fill_ring(&args.wide, &mut ring);
            }
        } else {
            ptx::grow_registers(comptime!(register_split(2, tiles.widens).1));
            consume(args, &mut ring);
        }
    } else {
        consume(args, &mut ring);
    }
}

impl WideTiles {
    /// `rows` and `columns` are [`readable`].
    fn bind(self, pass: Pass<'_>, work: &Work, [rows, columns]: [[&DeviceTensor; 2]; 2]) -> WideArgsLaunch {
        let job = pass.job;
        // The few tiles of a decoding step read their keys at the same time. L2 then has better use for the partial results.
        let is_streamed = job.problem.is_cached() && job.problem.longest_queries * job.problem.group() <= 4 * WIDE_ROWS;
        let map = |side: usize| TmaTensor::bind_streamed(job.problem, columns[side], self.columns, is_streamed);
        WideArgsLaunch {
            rows: Side::read(rows),
            columns: Side::read(columns),
            maps: (self.is_hopper && !self.widens).then(|| TmaSideLaunch { qk: map(0), vo: map(1) }).into(),
            pages: Pages::bind(job),
            params: job.params(),
            lists: pass.lists(work, work.tiling),
            scheduler: work.scheduler(job, self.operands.column_bytes()),
        }
    }

    fn launch(self, Job { launcher, .. }: Job<'_>, work: &Work, args: ArgsLaunch) {
        let name = match (self.is_hopper, self.kind) {
            _ if self.has_values_in_keys => "attention_hopper_latent_forward",
            (true, WideKind::Out) => "attention_hopper_wide_forward",
            (true, _) => "attention_hopper_wide_backward",
            (false, WideKind::Out) => "attention_ampere_wide_forward",
            (false, _) => "attention_ampere_wide_backward",
        };
        let spec = Spec { name, units: WIDE_UNITS, cubes: work.cubes() };
        match self.is_hopper {
            true => launcher.launch_as::<Args, Self>(
                Manner::Alone,
                Spec { units: WIDE_UNITS + 128, ..spec },
                kernel::expand,
                args,
                self,
            ),
            false => launcher.launch::<Args, Self>(spec, kernel::expand, args, self),
        }
    }

    pub fn forward(self, pass: Pass<'_>, targets: Targets<'_>) {
        let (job, [q, k, v]) = (pass.job, self.operands.readable(pass.job));
        let tiles = if v.is_start_of_rows(&k) { self.with_values_in_keys() } else { self };
        let work = pass.items(tiles.tiling(), tiles.pace(&job.launcher.hardware));
        let split = SplitKv::new(job, &work);
        let output = WideOutputLaunch { output: Output::bind(job, targets), splits: Splits::bind(job, &work, &split) };
        let wide = tiles.bind(pass, &work, [[&q, &q], [&k, &v]]);
        tiles.launch(job, &work, ArgsLaunch { wide, output: Some(output).into(), gradient: None.into() });
        if !Splits::suit(job, &work) {
            split.combine(job, &work, targets);
        }
    }

    /// A pass of these `kernels`, in their order.
    pub fn backward(kernels: &[Self], pass: Pass<'_>, tensors: &BackwardTensors<'_>) {
        let preprocessed =
            Preprocess { operands: kernels[0].operands, queries: 16, dq_block: None }.launch(pass.job, tensors);
        for &tiles in kernels {
            let (job, gradient) = match tiles.kind {
                WideKind::Dk => (pass.job, &tensors.gradients.k),
                WideKind::Dv => (pass.job.without_gradients(), &tensors.gradients.v),
                WideKind::Dq | WideKind::Out => (pass.job.without_gradients(), &tensors.gradients.q),
            };
            let work = pass.items(tiles.tiling(), tiles.pace(&job.launcher.hardware));
            let wide = tiles.bind(Pass { job, ..pass }, &work, preprocessed.sides(work.tiling.transposed));
            let sums = with_row_gradients(job, &work, [Some(gradient), None], |side| {
                let gradient = WideGradientLaunch { statistics: tensors.statistics(), gradient: side.qk };
                tiles.launch(job, &work, ArgsLaunch { wide, output: None.into(), gradient: Some(gradient).into() });
            });
            sums.into_iter().for_each(|sums| sums.launch(job.launcher));
        }
    }
}
