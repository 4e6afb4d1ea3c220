//! The main kernel, which gives each warpgroup its role, and the launches of the pass.

use super::{
    args::{Args, ArgsLaunch, Memory},
    consumer::consume,
    postprocess::postprocess,
    producer::produce,
};
use crate::{
    engine::{
        common::{BackwardTensors, Pass},
        hopper::{
            tiles::{BACKWARD_GROUPS, BackwardTiles},
            tma::{TmaBias, TmaSideLaunch, TmaTensor},
            warpgroups::{persistent, register_split},
        },
        tensor_core::{Preprocess, bias_registers, has_bias_rows, warp_in_group, with_row_gradients},
    },
    launch::Manner,
    schedule::WorkCounter,
    tile::ptx,
};
use cubecl::prelude::*;

#[cube]
fn kernel(args: &Args, #[comptime] tiles: BackwardTiles) {
    ptx::declare(comptime!(tiles.products().registers(tiles.dq())));
    ptx::declare(comptime!(vec![bias_registers(tiles.bias, tiles.fragment())]));
    let memory = Memory::new(tiles);
    if UNIT_POS_X == 0 {
        memory.queue.pipeline.init(BACKWARD_GROUPS);
        memory.pipeline.init(BACKWARD_GROUPS);
        ptx::mbarrier_init(memory.ds_barrier, comptime!(4 * BACKWARD_GROUPS));
        ptx::fence_async();
    }
    // No warp may touch an mbarrier before it is set up.
    sync_cube();

    let group = ptx::uniform(UNIT_POS_X / 128);
    if group == comptime!(BACKWARD_GROUPS as u32) {
        ptx::shrink_registers(comptime!(register_split(BACKWARD_GROUPS, false).0));
        if ptx::uniform(warp_in_group()) == 0 {
            produce(args, &memory);
        }
    } else {
        ptx::grow_registers(comptime!(register_split(BACKWARD_GROUPS, false).1));
        consume(args, &memory, group);
    }
}

impl BackwardTiles {
    /// A pass of these `kernels`, in their order.
    pub fn backward(kernels: &[Self], pass: Pass<'_>, tensors: &BackwardTensors<'_>) {
        let (job, first @ Self { operands, .. }) = (pass.job, kernels[0]);
        let dq_block = first.kind.accumulates_dq().then(|| first.dq_block());
        let preprocessed = Preprocess { operands, queries: first.columns, dq_block }.launch(job, tensors);
        let column_bytes = operands.column_bytes() + dq_block.map_or(0, |block| block.bytes() / first.columns);
        for mut tiles in kernels.iter().copied() {
            tiles.bias = tiles.bias.filter(|_| has_bias_rows(job));
            let transposed = tiles.kind.is_transposed();
            let (work, lists) = pass.work(tiles.tiling(), tiles.pace(&job.launcher.hardware));
            let side =
                |[qk, vo]: [_; 2], rows| TmaSideLaunch { qk: TmaTensor::bind(qk, rows), vo: TmaTensor::bind(vo, rows) };
            let [rows, columns] = preprocessed.sides(transposed);
            let sums = with_row_gradients(job, &work, tensors.results(transposed), |gradients| {
                let args = ArgsLaunch {
                    rows: side(rows, tiles.rows),
                    columns: side(columns, tiles.columns),
                    bias: TmaBias::bind(job, tiles.bias, tiles.columns),
                    params: job.of_backward(transposed).params(),
                    lists,
                    counter: WorkCounter::if_needed(job, &work),
                    scheduler: work.scheduler(job, column_bytes),
                    blocks: preprocessed.blocks(),
                    statistics: tensors.statistics(),
                    gradients,
                };
                let spec = persistent(job, &work, "attention_hopper_backward", BACKWARD_GROUPS);
                job.launcher.launch_as::<Args, Self>(Manner::Alone, spec, kernel::expand, args, tiles);
            });
            match (&preprocessed.dq_accum, sums) {
                (Some(dq_accum), sums) => postprocess(job, first, dq_accum, &tensors.gradients.q, sums),
                (None, Some(sums)) => sums.launch(job.launcher),
                (None, None) => (),
            }
        }
    }
}
