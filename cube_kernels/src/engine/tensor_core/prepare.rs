//! The first launch of a backward pass: gathers each query's statistics, and clears what the next adds to.

use super::{
    OCTET,
    blocks::BlocksLaunch,
    octet::readable,
    ptx::{self, Registers},
};
use crate::{
    DeviceTensor,
    algorithm::{Job, delta_for_keys},
    engine::backward::{Backward, oriented},
    launch::{Binding, Buffer, Launcher, Real, Spec, View, real},
    plan::{Heads, Operand},
};
use cubecl::prelude::*;

const UNITS: usize = 128;
/// Eight lanes share a row, and each reads an octet at a time.
const PANEL: usize = 8 * OCTET;

/// What the kernel that owns keys expects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Config {
    pub heads: Heads,
    /// In one of its steps.
    pub queries: usize,
    /// The f32 sums that it keeps for each query, if it sums the gradient of q.
    pub sum_channels: Option<usize>,
}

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

/// One cube for each tile of queries.
#[cube]
fn kernel(args: &Args, #[comptime] config: Config) {
    let (passes, panels) = (comptime!(config.queries * 8 / UNITS), comptime!(config.heads.weighting.div_ceil(PANEL)));
    let (out_size, gradient_size) = (args.out.size(), args.out_gradient.size());
    let (out_words, gradient_words) = (comptime!(OCTET * out_size / 4), comptime!(OCTET * gradient_size / 4));
    let outs = comptime!(Registers::new("out", passes * panels * out_words));
    let gradients = comptime!(Registers::new("gradient", passes * panels * gradient_words));
    ptx::declare(outs);
    ptx::declare(gradients);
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
            // As the products will see it, or else a row's weight gradients would not sum to zero.
            if comptime!(config.heads.operand == Operand::Tf32) {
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
fn clear(args: &Args, #[comptime] config: Config) {
    let bytes = comptime!(config.sum_channels.unwrap_or(0) * config.queries * 4);
    #[unroll]
    for pass in 0..comptime!(bytes.div_ceil(UNITS * 16)) {
        let offset = UNIT_POS_X * 16 + comptime!((pass * UNITS * 16) as u32);
        let address = ptx::address_of(&args.q_sums) + CUBE_POS_X as u64 * comptime!(bytes as u64) + offset as u64;
        ptx::store_quad_if(offset < comptime!(bytes as u32), address, 0u32, 0u32, 0u32, 0u32);
    }
    if args.counter.is_bound() {
        if CUBE_POS_X == 0 && UNIT_POS_X == 0 {
            args.counter.store::<u32>(0usize, 0u32);
        }
    }
}

/// What the launches of a backward pass work on.
pub struct Prepared {
    /// q and the incoming gradient, and then k and v, all [`readable`].
    operands: [DeviceTensor; 4],
    /// `[batch, heads, query tiles, 3, queries of a tile]`: maxima, log-sums and deltas.
    statistics: DeviceTensor,
    /// `[batch, heads, query tiles, block]`. Each engine orders a block as its registers are.
    pub q_sums: Option<DeviceTensor>,
}

impl Prepared {
    /// Also clears `counter`, which saves a launch.
    pub(in crate::engine) fn launch(
        launcher: &mut Launcher<'_>,
        job: Job<'_>,
        config: Config,
        tensors: &Backward<'_>,
        counter: Option<&DeviceTensor>,
    ) -> Self {
        assert!(config.queries <= UNITS, "a unit stores the statistics of one query");
        let (problem, inputs) = (&job.call.problem, tensors.inputs);
        let tiles = problem.queries.div_ceil(config.queries);
        let per_query = |len: usize| {
            let shape = [problem.batch, problem.heads, tiles, config.queries * len];
            DeviceTensor::empty(launcher, &shape, problem.real())
        };
        let (statistics, q_sums) = (per_query(3), config.sum_channels.map(per_query));
        launcher.address([&statistics]);
        let operands = [&inputs.q, &tensors.incoming.out, &inputs.k, &inputs.v]
            .map(|tensor| readable(launcher, tensor, config.heads.operand));
        let args = ArgsLaunch::new(
            View::read(&tensors.saved.out),
            View::read(&operands[1]),
            tensors.incoming.lse.as_ref().map_or_else(View::absent, View::read),
            Binding::read(&tensors.saved.normalizer),
            Binding::write(tensors.deltas),
            Binding::write(&statistics),
            q_sums.as_ref().map_or_else(Binding::absent, Binding::write),
            counter.map_or_else(Binding::absent, Binding::write),
            problem.heads as u32,
            tiles as u32,
            problem.queries as u32,
        );
        let spec = Spec { name: "attention_prepare", units: UNITS, cubes: problem.batch * problem.heads * tiles };
        launcher.launch::<Args, Config>(spec, kernel::expand, args, config);
        Self { operands, statistics, q_sums }
    }

    /// The two tensors of a kernel's rows, and the two of its columns.
    pub fn sides(&self, transposed: bool) -> [[&DeviceTensor; 2]; 2] {
        let [q, out_gradient, k, v] = &self.operands;
        oriented([q, out_gradient], [k, v], transposed)
    }

    pub fn blocks(&self) -> BlocksLaunch {
        let q_sums = self.q_sums.as_ref().map_or_else(Binding::absent, Binding::write);
        BlocksLaunch::new(Binding::read(&self.statistics), q_sums, self.statistics.shape[2] as u32)
    }
}
