//! The first launch: gathers each query's statistics, and clears what the second adds to.

use super::{Config, Scratch};
use crate::{
    DeviceTensor,
    algorithm::{Job, delta_for_keys},
    engine::{
        Backward,
        hopper::{
            ptx::{self, Registers},
            store::row_address,
        },
    },
    launch::{Binding, Buffer, Launcher, Real, Spec, View, real},
};
use cubecl::prelude::*;

const UNITS: usize = 128;

#[derive(CubeType, CubeLaunch)]
struct Args {
    out: View,
    out_gradient: View,
    lse_gradient: View,
    normalizer: Buffer,
    deltas: Buffer,
    statistics: Buffer,
    q_sums: Buffer,
    counter: Buffer,
    heads: u32,
    tiles: u32,
    queries: u32,
}

#[cube]
fn store_statistics(args: &Args, batch: i32, head: i32, query: u32, row: u32, dot: Real, #[comptime] queries: usize) {
    let mut max = real(0.0);
    let mut log_sum = real(f64::INFINITY);
    let mut delta = dot;
    if query < args.queries {
        let index = (CUBE_POS_X / args.tiles) as usize * args.queries as usize + query as usize;
        max = args.normalizer.load::<Real>(index * 2);
        log_sum = args.normalizer.load::<Real>(index * 2 + 1);
        if args.lse_gradient.buffer.is_bound() {
            delta -= args.lse_gradient.load(args.lse_gradient.offset(batch, head, query as i32), 0usize);
        }
        args.deltas.store::<Real>(index, delta);
    }
    let at = CUBE_POS_X as usize * 3 * queries + row as usize;
    args.statistics.store::<Real>(at, max);
    args.statistics.store::<Real>(at + queries, log_sum);
    args.statistics.store::<Real>(at + 2 * queries, delta_for_keys(delta, log_sum));
}

/// One cube for each tile of queries. Eight lanes share a row, and each reads 16 bytes of a panel.
#[cube]
fn kernel(args: &Args, #[comptime] config: Config) {
    let tiles = comptime!(config.tiles);
    let (passes, panels) = (comptime!(tiles.queries * 8 / UNITS), comptime!(tiles.width / ptx::PANEL));
    let (outs, gradients) = (
        comptime!(Registers::new("out", passes * panels * 4)),
        comptime!(Registers::new("gradient", passes * panels * 4)),
    );
    ptx::declare(outs);
    ptx::declare(gradients);
    ptx::clear(outs);
    ptx::clear(gradients);
    let matrix = CUBE_POS_X / args.tiles;
    let (batch, head) = ((matrix / args.heads) as i32, (matrix % args.heads) as i32);
    let first_query = CUBE_POS_X % args.tiles * comptime!(tiles.queries as u32);

    #[unroll]
    for pass in 0..passes {
        let query = first_query + UNIT_POS_X / 8 + comptime!((pass * UNITS / 8) as u32);
        #[unroll]
        for panel in 0..panels {
            let channel = UNIT_POS_X % 8 * 8 + comptime!((panel * ptx::PANEL) as u32);
            let inside = query < args.queries && channel < args.out.channels as u32;
            let (chunk, offset) = (comptime!(pass * panels + panel), (channel * 2) as u64);
            ptx::load_quad_if(
                inside,
                comptime!(outs.chunk(chunk, 4)),
                row_address(&args.out, batch, head, query as i32) + offset,
            );
            ptx::load_quad_if(
                inside,
                comptime!(gradients.chunk(chunk, 4)),
                row_address(&args.out_gradient, batch, head, query as i32) + offset,
            );
        }
    }

    let block = ptx::address_of(&args.q_sums)
        + CUBE_POS_X as u64 * comptime!(tiles.q_sum_bytes() as u64)
        + (UNIT_POS_X * 16) as u64;
    #[unroll]
    for pass in 0..comptime!(tiles.q_sum_bytes() / (UNITS * 16)) {
        ptx::store_quad_if(true, block + comptime!((pass * UNITS * 16) as u64), 0u32, 0u32, 0u32, 0u32);
    }
    if CUBE_POS_X == 0 && UNIT_POS_X == 0 {
        args.counter.store::<u32>(0usize, 0u32);
    }

    // Each of a row's eight lanes keeps the sum of one pass, so that all are stored together.
    let mut own = real(0.0);
    #[unroll]
    for pass in 0..passes {
        let mut dot = real(0.0);
        #[unroll]
        for value in 0..comptime!(panels * 8) {
            let (word, which) = (comptime!(pass * panels * 4 + value / 2), comptime!(value % 2));
            dot += ptx::unpack(ptx::get::<u32>(outs, word), which, config.half)
                * ptx::unpack(ptx::get::<u32>(gradients, word), which, config.half);
        }
        #[unroll]
        for level in 0..3u32 {
            dot += ptx::shuffle_xor::<Real>(dot, comptime!(1u32 << level));
        }
        own = select(UNIT_POS_X % 8 == comptime!(pass as u32), dot, own);
    }
    if UNIT_POS_X % 8 < comptime!(passes as u32) {
        let row = UNIT_POS_X / 8 + UNIT_POS_X % 8 * comptime!((UNITS / 8) as u32);
        store_statistics(args, batch, head, first_query + row, row, own, tiles.queries);
    }
}

pub(super) fn launch(
    launcher: &Launcher<'_>,
    job: Job<'_>,
    config: Config,
    tensors: &Backward<'_>,
    out_gradient: &DeviceTensor,
    scratch: &Scratch,
) {
    assert!(config.tiles.queries <= UNITS, "a unit stores the statistics of one query");
    let args = ArgsLaunch::new(
        View::read(&tensors.saved.out),
        View::read(out_gradient),
        tensors.incoming.lse.as_ref().map_or_else(View::absent, View::read),
        Binding::read(&tensors.saved.normalizer),
        Binding::write(tensors.deltas),
        Binding::write(&scratch.statistics),
        Binding::write(&scratch.q_sums),
        Binding::write(&scratch.counter),
        job.call.problem.heads as u32,
        scratch.query_tiles() as u32,
        job.call.problem.queries as u32,
    );
    let spec = Spec { name: "attention_hopper_prepare", units: UNITS, cubes: scratch.blocks() };
    launcher.launch_with_ptx::<Args, Config>(spec, kernel::expand, args, config);
}
