//! The first launch of a backward pass: computes `delta = rowsum(O * dO) - dlse`, gathers each query's statistics
//! into tiles, and clears the dQ accumulator.

use super::{
    delta::{DeltaTile, Deltas, DeltasLaunch, FirstQuery},
    octet::readable,
    plan::{Operands, statistics_tile},
    query_blocks::QueryBlocksLaunch,
};
use crate::{
    engine::common::{BackwardTensors, oriented},
    geometry::Job,
    launch::{Binding, Buffer, DeviceTensor, Real, Spec},
    tile::{GlobalTile, TileLayout, ptx},
};
use cubecl::prelude::*;

const UNITS: usize = 128;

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
    deltas: Deltas,
    statistics: Buffer,
    dq_accum: Buffer,
    heads: u32,
    tiles: u32,
}

/// One cube for each tile of queries.
#[cube]
fn kernel(args: &Args, #[comptime] config: Preprocess) {
    let tile = comptime!(DeltaTile { operand: config.operands.out(), queries: config.queries, units: UNITS });
    args.deltas.declare(tile);
    let (matrix, query) = (CUBE_POS_X / args.tiles, CUBE_POS_X % args.tiles * comptime!(config.queries as u32));
    let first = FirstQuery { batch: (matrix / args.heads) as i32, head: (matrix % args.heads) as i32, query };
    args.deltas.load(first, tile);
    clear(args, config);
    let own = args.deltas.finish(first, tile);
    if own.exist {
        #[unroll]
        for which in 0..3usize {
            let at = (CUBE_POS_X as usize * 3 + which) * config.queries + own.row as usize;
            args.statistics.store::<Real>(at, own.values[which]);
        }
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
}

/// What the other launches of a backward pass work on.
pub struct Preprocessed {
    /// Q, dO, K and V, all [`readable`].
    operands: [DeviceTensor; 4],
    /// `[batch, heads, query tiles, tile]`, of [`statistics_tile`]s.
    statistics: Option<DeviceTensor>,
    /// `[batch, heads, query tiles, block]`. Each engine orders a block as its registers are.
    pub dq_accum: Option<DeviceTensor>,
}

impl Preprocess {
    pub fn launch(self, job: Job<'_>, tensors: &BackwardTensors<'_>) -> Preprocessed {
        assert!(self.queries <= UNITS, "a unit stores the statistics of one query");
        let Job { launcher, problem, .. } = job;
        let tiles = problem.queries.div_ceil(self.queries);
        let for_each_tile = |block: TileLayout| {
            launcher.empty(&[problem.batch, problem.heads, tiles, block.rows * block.channels], problem.real())
        };
        let (statistics, dq_accum) = (for_each_tile(statistics_tile(self.queries)), self.dq_block.map(for_each_tile));
        launcher.address([&statistics]);
        let inputs = Preprocessed::operands_alone(job, self.operands, tensors);
        let args = ArgsLaunch {
            deltas: inputs.deltas(job, tensors),
            statistics: Binding::write(&statistics),
            dq_accum: dq_accum.as_ref().map_or_else(Binding::absent, Binding::write),
            heads: problem.heads as u32,
            tiles: tiles as u32,
        };
        let spec = Spec { name: "attention_preprocess", units: UNITS, cubes: problem.batch * problem.heads * tiles };
        launcher.launch::<Args, Self>(spec, kernel::expand, args, self);
        Preprocessed { statistics: Some(statistics), dq_accum, ..inputs }
    }
}

impl Preprocessed {
    /// For a kernel that computes its own [deltas](Self::deltas).
    pub fn operands_alone(job: Job<'_>, operands: Operands, tensors: &BackwardTensors<'_>) -> Self {
        let [q, k, v] = operands.readable(job);
        let out_gradient = readable(job.launcher, &tensors.incoming.out, operands.out().format);
        Self { operands: [q, out_gradient, k, v], statistics: None, dq_accum: None }
    }

    pub fn deltas(&self, job: Job<'_>, tensors: &BackwardTensors<'_>) -> DeltasLaunch {
        Deltas::bind(job.problem, tensors, &self.operands[1])
    }

    /// The two tensors of a kernel's rows, and the two of its columns.
    pub fn sides(&self, transposed: bool) -> [[&DeviceTensor; 2]; 2] {
        let [q, out_gradient, k, v] = &self.operands;
        oriented([q, out_gradient], [k, v], transposed)
    }

    pub fn blocks(&self) -> QueryBlocksLaunch {
        QueryBlocksLaunch {
            statistics: self.statistics.as_ref().map_or_else(Binding::absent, Binding::read),
            dq_accum: self.dq_accum.as_ref().map_or_else(Binding::absent, Binding::write),
            tiles: self.statistics.as_ref().map_or(0, |statistics| statistics.shape[2] as u32),
        }
    }
}
