//! The main kernel, which gives each warpgroup its role, and the launches of the pass.

use super::{
    args::{Args, ArgsLaunch, Memory, TmaSideLaunch},
    consumer::consume,
    postprocess::postprocess,
    producer::produce,
};
use crate::{
    engine::{
        common::{BackwardTensors, Pass},
        hopper::{
            plan::HopperPlan,
            tiles::{BACKWARD_GROUPS, BackwardTiles},
            tma::TmaTensor,
            warpgroups::{persistent, register_split},
        },
        tensor_core::{Preprocess, warp_in_group},
    },
    schedule::{COUNTER, Splitting, WorkCounter},
    tile::ptx,
};
use cubecl::prelude::*;

#[cube]
fn kernel(args: &Args, #[comptime] tiles: BackwardTiles) {
    ptx::declare(comptime!(tiles.products().registers(tiles.dq())));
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
        ptx::shrink_registers(comptime!(register_split(BACKWARD_GROUPS).0));
        if ptx::uniform(warp_in_group()) == 0 {
            produce(args, &memory);
        }
    } else {
        ptx::grow_registers(comptime!(register_split(BACKWARD_GROUPS).1));
        consume(args, &memory, group);
    }
}

impl HopperPlan {
    pub fn backward(&self, pass: Pass<'_>, tensors: &BackwardTensors<'_>) {
        let (job, first) = (pass.job, self.backward[0]);
        let dq_block = first.kind.accumulates_dq().then(|| first.dq_block());
        let mut cleared = Some(job.launcher.empty(&[1], COUNTER));
        let preprocess = Preprocess { operands: first.operands, queries: first.columns, dq_block };
        let preprocessed = preprocess.launch(job, tensors, cleared.as_ref());
        // Two tensors in 16 bits, and perhaps the accumulator in 32.
        let column_bytes = first.width * if dq_block.is_some() { 8 } else { 4 };
        for &tiles in &self.backward {
            let transposed = tiles.kind.is_transposed();
            let (work, lists) = pass.work(tiles.tiling(), Splitting::default());
            let side =
                |[qk, vo]: [_; 2], rows| TmaSideLaunch { qk: TmaTensor::bind(qk, rows), vo: TmaTensor::bind(vo, rows) };
            let [rows, columns] = preprocessed.sides(transposed);
            let args = ArgsLaunch {
                rows: side(rows, tiles.rows),
                columns: side(columns, tiles.columns),
                params: job.of_backward(transposed).params(),
                lists,
                counter: match cleared.take() {
                    Some(counter) => WorkCounter::bind(&counter),
                    None => WorkCounter::if_needed(job, &work, &pass.tables.counters),
                },
                scheduler: work.scheduler(job, column_bytes),
                blocks: preprocessed.blocks(),
                statistics: tensors.statistics(),
                gradients: tensors.results(transposed),
            };
            let spec = persistent(job, &work, "attention_hopper_backward", BACKWARD_GROUPS);
            job.launcher.launch_alone::<Args, BackwardTiles>(spec, kernel::expand, args, tiles);
        }
        if let Some(dq_accum) = &preprocessed.dq_accum {
            postprocess(job, first, dq_accum, &tensors.gradients.q);
        }
    }
}
