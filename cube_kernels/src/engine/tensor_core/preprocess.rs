//! The first launch of a backward pass: computes `delta = rowsum(O * dO) - dlse`, gathers each query's statistics
//! into tiles, and clears the dQ accumulator.

use super::{
    octet::{OCTET, readable},
    plan::{Operands, statistics_tile},
    query_blocks::QueryBlocksLaunch,
};
use crate::{
    algorithm::delta_for_keys,
    engine::common::{BackwardTensors, oriented},
    geometry::Job,
    launch::{Binding, Buffer, DeviceTensor, Real, Spec, View, real},
    tile::{Format, GlobalTile, Registers, TileLayout, ptx},
};
use cubecl::prelude::*;

const UNITS: usize = 128;
/// Eight lanes share a row, and each reads an octet at a time.
const PANEL: usize = 8 * OCTET;

/// What the backward kernel that owns keys expects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Preprocess {
    pub operands: Operands,
    /// In one of its steps.
    pub queries: usize,
    /// The block of the dQ accumulator for one step, if it has one.
    pub dq_block: Option<TileLayout>,
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    out: View,
    out_gradient: View,
    lse_gradient: View,
    normalizer: Buffer,
    deltas: Buffer,
    statistics: Buffer,
    dq_accum: Buffer,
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

/// One cube for each tile of queries.
#[cube]
fn kernel(args: &Args, #[comptime] config: Preprocess) {
    let (passes, panels) =
        (comptime!(config.queries * 8 / UNITS), comptime!(config.operands.v.channels.div_ceil(PANEL)));
    let (out_size, gradient_size) = (args.out.size(), args.out_gradient.size());
    let (out_words, gradient_words) = (comptime!(OCTET * out_size / 4), comptime!(OCTET * gradient_size / 4));
    let outs = comptime!(Registers::new("out", passes * panels * out_words));
    let gradients = comptime!(Registers::new("gradient", passes * panels * gradient_words));
    ptx::declare(comptime!(vec![outs, gradients]));
    let matrix = CUBE_POS_X / args.tiles;
    let (batch, head) = ((matrix / args.heads) as i32, (matrix % args.heads) as i32);
    let first_query = CUBE_POS_X % args.tiles * comptime!(config.queries as u32);

    #[unroll]
    for octet in 0..comptime!(passes * panels) {
        let query = first_query + UNIT_POS_X / 8 + comptime!((octet / panels * UNITS / 8) as u32);
        let channel = UNIT_POS_X % 8 * 8 + comptime!((octet % panels * PANEL) as u32);
        let inside = query < args.queries && args.out.has(channel);
        let (out, gradient) = (&args.out, &args.out_gradient);
        out.load_octet(
            inside,
            out.address(batch, head, query as i32, channel),
            comptime!(outs.chunk(octet, out_words)),
        );
        let into = comptime!(gradients.chunk(octet, gradient_words));
        gradient.load_octet(inside, gradient.address(batch, head, query as i32, channel), into);
    }
    clear(args, config);

    // Each of a row's eight lanes keeps the sum of one pass, so that all are stored together.
    let mut own = real(0.0);
    #[unroll]
    for pass in 0..passes {
        let mut dot = real(0.0);
        #[unroll]
        for value in 0..comptime!(panels * OCTET) {
            let (octet, i) = (comptime!(pass * panels + value / OCTET), comptime!(value % OCTET));
            let mut gradient = args.out_gradient.value(comptime!(gradients.chunk(octet, gradient_words)), i);
            // As the products will see it, or else a row of dS would not sum to zero.
            if comptime!(config.operands.out().format == Format::F32) {
                gradient = ptx::round_to_tf32(gradient);
            }
            dot += args.out.value(comptime!(outs.chunk(octet, out_words)), i) * gradient;
        }
        #[unroll]
        for level in 0..3u32 {
            dot += ptx::shuffle_xor::<Real>(dot, comptime!(1u32 << level));
        }
        own = select(UNIT_POS_X % 8 == comptime!(pass as u32), dot, own);
    }
    if UNIT_POS_X % 8 < comptime!(passes as u32) {
        let row = UNIT_POS_X / 8 + UNIT_POS_X % 8 * comptime!((UNITS / 8) as u32);
        store_statistics(args, batch, head, first_query + row, row, own, config.queries);
    }
}

#[cube]
fn clear(args: &Args, #[comptime] config: Preprocess) {
    let floats = comptime!(config.dq_block.map_or(0, |block| block.rows * block.channels));
    #[unroll]
    for pass in 0..comptime!(floats.div_ceil(UNITS * 4)) {
        let first = UNIT_POS_X * 4 + comptime!((pass * UNITS * 4) as u32);
        let block =
            GlobalTile::nth(ptx::address_of(&args.dq_accum), CUBE_POS_X, comptime!(TileLayout::floats(1, floats)));
        ptx::store_quad_if(first < comptime!(floats as u32), block.from(0u32, first).address, 0u32, 0u32, 0u32, 0u32);
    }
    if args.counter.is_bound() {
        if CUBE_POS_X == 0 && UNIT_POS_X == 0 {
            args.counter.store::<u32>(0usize, 0u32);
        }
    }
}

/// What the other launches of a backward pass work on.
pub struct Preprocessed {
    /// Q, dO, K and V, all [`readable`].
    operands: [DeviceTensor; 4],
    /// `[batch, heads, query tiles, tile]`, of [`statistics_tile`]s.
    statistics: DeviceTensor,
    /// `[batch, heads, query tiles, block]`. Each engine orders a block as its registers are.
    pub dq_accum: Option<DeviceTensor>,
}

impl Preprocess {
    /// Also clears `counter`, which saves a launch.
    pub fn launch(self, job: Job<'_>, tensors: &BackwardTensors<'_>, counter: Option<&DeviceTensor>) -> Preprocessed {
        assert!(self.queries <= UNITS, "a unit stores the statistics of one query");
        let Job { launcher, problem, .. } = job;
        let tiles = problem.queries.div_ceil(self.queries);
        let for_each_tile = |block: TileLayout| {
            launcher.empty(&[problem.batch, problem.heads, tiles, block.rows * block.channels], problem.real())
        };
        let (statistics, dq_accum) = (for_each_tile(statistics_tile(self.queries)), self.dq_block.map(for_each_tile));
        launcher.address([&statistics]);
        let [q, k, v] = self.operands.readable(job);
        let out_gradient = readable(launcher, &tensors.incoming.out, self.operands.out().format);
        let args = ArgsLaunch {
            out: View::read(&tensors.saved.out),
            out_gradient: View::read(&out_gradient),
            lse_gradient: tensors.incoming.lse.as_ref().map_or_else(View::absent, View::read),
            normalizer: Binding::read(&tensors.saved.normalizer),
            deltas: Binding::write(tensors.deltas),
            statistics: Binding::write(&statistics),
            dq_accum: dq_accum.as_ref().map_or_else(Binding::absent, Binding::write),
            counter: counter.map_or_else(Binding::absent, Binding::write),
            heads: problem.heads as u32,
            tiles: tiles as u32,
            queries: problem.queries as u32,
        };
        let spec = Spec { name: "attention_preprocess", units: UNITS, cubes: problem.batch * problem.heads * tiles };
        launcher.launch::<Args, Self>(spec, kernel::expand, args, self);
        Preprocessed { operands: [q, out_gradient, k, v], statistics, dq_accum }
    }
}

impl Preprocessed {
    /// The two tensors of a kernel's rows, and the two of its columns.
    pub fn sides(&self, transposed: bool) -> [[&DeviceTensor; 2]; 2] {
        let [q, out_gradient, k, v] = &self.operands;
        oriented([q, out_gradient], [k, v], transposed)
    }

    pub fn blocks(&self) -> QueryBlocksLaunch {
        let dq_accum = self.dq_accum.as_ref().map_or_else(Binding::absent, Binding::write);
        QueryBlocksLaunch {
            statistics: Binding::read(&self.statistics),
            dq_accum,
            tiles: self.statistics.shape[2] as u32,
        }
    }
}
