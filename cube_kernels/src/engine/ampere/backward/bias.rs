//! The gradient of a bias that a batch shares. The main kernel would add each batch entry's to memory. Here a cube owns a
//! tile of the bias, and its mainloop steps over the batch, which costs two more products.
//!
//! ```text
//! read the tile of the bias
//! for each batch entry b of the cube's share:
//!     barrier: Q, dO, K and V of b have arrived, and no warp still reads those of b - 1;  start those of b + 1
//!     S = Q K^T;  P = exp(S + bias - lse);  dP = dO V^T;  dBias += P * (dP - delta)
//! add dBias to memory
//! ```

use crate::{
    algorithm::{Columns, Rows, Statistics, Weights},
    engine::{
        ampere::{load::load_tile, plan::fitted, tiles::WarpTiles},
        common::{BackwardTensors, Side},
        tensor_core::{BackwardKind, Preprocessed, Warp, first_column, first_row, first_that_fits, read_result},
    },
    geometry::{Bounds, Job, KernelParams},
    launch::{Real, Spec, real},
    problem::{Hardware, Problem},
    rule::{Rule, Site},
    schedule::{BlockLists, Steps, WorkItem},
    tile::{Allocator, Buffers, Product, Region, SharedMemory, Tile, ptx},
};
use cubecl::prelude::*;

/// For fewer batch entries, adds of floats cost less than a kernel of its own. Exact sums never do.
const SMALLEST_BATCH: usize = 16;
/// It skips nothing of a mask rule, so under one it takes no more keys than this.
const MOST_MASKED_KEYS: usize = 512;

/// The shape of the kernel, whose rows are queries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BiasGradient {
    tiles: WarpTiles,
    /// The number of the bias among the rule's captures.
    pub capture: usize,
}

impl BiasGradient {
    /// If the call has such a bias.
    pub fn new(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Option<Self> {
        let smallest = if problem.is_deterministic { 2 } else { SMALLEST_BATCH };
        problem.bias.filter(|bias| bias.is_shared && problem.batch >= smallest)?;
        let capture = rule.added_bias().filter(|_| rule.keep.is_none() || problem.keys <= MOST_MASKED_KEYS)?;
        let plain = WarpTiles::plain(problem, hardware).ok()?;
        let sizes = [(4, 64), (4, 32), (2, 32), (1, 16)].map(|(warps, columns)| {
            (usize::min(warps, fitted(problem.queries) / 16), usize::min(columns, fitted(problem.keys)))
        });
        let choices = sizes.map(|(warps, columns)| Self { tiles: WarpTiles { warps, columns, ..plain }, capture });
        first_that_fits(choices, Self::shared_memory, hardware.shared_memory).ok()
    }

    /// Two stages, what each holds of the queries and of the keys, and the bytes of all.
    fn layout(self) -> (Region, [[Buffers; 2]; 2], usize) {
        let (tiles, mut memory) = (self.tiles, Allocator::default());
        let [queries, keys] = tiles.operands.sides(BackwardKind::Dq);
        let (stages, sides) = memory.repeat(2, |stage| {
            [(queries, tiles.rows()), (keys, tiles.columns)]
                .map(|(side, rows)| side.map(|operand| stage.tiles(tiles.tile(operand, rows), 1)))
        });
        (stages, sides, memory.bytes)
    }

    pub fn shared_memory(self) -> usize {
        self.layout().2
    }

    /// S and dP.
    fn products(self) -> [Product; 2] {
        let WarpTiles { operands, columns, .. } = self.tiles;
        [("s", operands.k), ("dp", operands.v)].map(|(name, of)| Product::new(name, 1, columns, of.channels))
    }

    /// After the main kernels, which leave the deltas. Of the captures, `job` has the gradient of the bias alone.
    pub fn launch(self, job: Job<'_>, tensors: &BackwardTensors<'_>) {
        let Job { launcher, problem, .. } = job;
        let (down, across) = self.tiles.tiling(false).counts(problem);
        let tiles = problem.heads * down * across;
        // One wave of cubes, unless each would have little to sum.
        let shares = (3 * launcher.hardware.multiprocessors / tiles).min(problem.batch / 4).max(1);
        let entries = problem.batch.div_ceil(shares);
        let inputs = Preprocessed::operands_alone(job, self.tiles.operands, tensors);
        let [queries, keys] = inputs.sides(false).map(Side::read);
        let args = ArgsLaunch {
            queries,
            keys,
            params: job.params(),
            lists: BlockLists::absent(job.rule.keep.is_some()),
            statistics: tensors.statistics(),
            down: down as u32,
            across: across as u32,
            entries: entries as i32,
        };
        let (units, cubes) = (32 * self.tiles.warps, tiles * problem.batch.div_ceil(entries));
        launcher.launch::<Args, Self>(
            Spec { name: "attention_bias_gradient", units, cubes },
            kernel::expand,
            args,
            self,
        );
    }
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    queries: Side,
    keys: Side,
    params: KernelParams,
    lists: BlockLists,
    statistics: Statistics,
    /// The tiles of one head.
    down: u32,
    across: u32,
    /// The batch entries of one cube.
    entries: i32,
}

/// A cube's tile of the bias.
#[derive(CubeType)]
struct Place {
    head: i32,
    down: i32,
    across: i32,
    shared: SharedMemory,
    #[cube(comptime)]
    shape: BiasGradient,
}

#[cube]
impl Place {
    /// The tile's queries in one batch entry, their rule, and their bounds.
    fn item(&self, params: &KernelParams, batch: i32) -> (WorkItem, Site, Bounds) {
        let item = WorkItem::whole(params.dense(batch), self.head, self.down);
        let site = params.site::<Warp>(item.segment, self.head);
        let bounds = item.bounds(params, &site, comptime!(self.shape.tiles.tiling(false)));
        (item, site, bounds)
    }

    /// Operand `which` of the queries, which are `side` 0, or of the keys.
    fn tile(&self, batch: i32, #[comptime] side: usize, #[comptime] which: usize) -> Tile {
        let layout = comptime!(self.shape.layout());
        self.shared.stage(comptime!(layout.0), batch as u32).tile(comptime!(layout.1[side][which]), 0u32)
    }

    fn load(&self, args: &Args, batch: i32) {
        let (tiles, (item, _site, bounds)) = (comptime!(self.shape.tiles), self.item(&args.params, batch));
        let queries = item.segment.range(false, self.head, bounds.first_row, bounds.end_row);
        let keys = item.columns(&args.params, bounds, self.across, comptime!(tiles.tiling(false)));
        load_tile(&args.queries.qk, queries, self.tile(batch, 0usize, 0usize), tiles.warps);
        load_tile(&args.queries.vo, queries, self.tile(batch, 0usize, 1usize), tiles.warps);
        load_tile(&args.keys.qk, keys, self.tile(batch, 1usize, 0usize), tiles.warps);
        load_tile(&args.keys.vo, keys, self.tile(batch, 1usize, 1usize), tiles.warps);
    }

    /// The warp's share of S, if `which` is 0, or of dP.
    fn multiply(&self, batch: i32, #[comptime] which: usize) -> Array<Real> {
        let product = comptime!(self.shape.products()[which]);
        let queries = self.tile(batch, 0usize, which).down(UNIT_POS_X / 32, 16usize);
        ptx::mma_tiles(product, queries, self.tile(batch, 1usize, which).t());
        read_result(product)
    }
}

#[cube]
fn sum_over_batch(args: &Args, place: &Place, first: i32) {
    let (params, tiles) = (&args.params, comptime!(place.shape.tiles));
    let (tiling, fragment) = (comptime!(tiles.tiling(false)), comptime!(tiles.forward_fragment()));
    let (end, first_key) = (min(first + args.entries, params.batch), place.across * comptime!(tiling.columns as i32));
    let query = place.down * comptime!(tiling.rows as i32) + first_row(UNIT_POS_X / 32);
    let key = first_key + first_column();
    place.load(args, first);

    let own = params.site::<Warp>(params.dense(first), place.head).at(query, false).at(key, true);
    let mut bias = Sequence::<Real>::new();
    let mut sums = Array::<Real>::new(comptime!(fragment.len()));
    #[unroll]
    for i in 0..comptime!(fragment.len()) {
        bias.push(own.bias(comptime!(fragment.offsets_of(i))));
        sums[i] = real(0.0);
    }
    for batch in first..end {
        let (item, site, bounds) = place.item(params, batch);
        let (saved, deltas) = args.statistics.load(params, item.segment, place.head, query, fragment);
        ptx::cp_async_wait_all();
        if batch + 1 < end {
            place.load(args, batch + 1);
        }
        let rows =
            Rows::new::<Warp>(params, &site, bounds, args.lists.bits.of(item.segment, place.head), query, fragment);
        let step = Steps::every(bounds, &args.lists, tiling).in_band(place.across);
        let columns = Columns { own: key, first: first_key, step };
        let weights = Weights::recompute::<Warp>(&rows, columns, &place.multiply(batch, 0usize), &bias, &saved);
        weights.add_to(&mut sums, &place.multiply(batch, 1usize), &deltas, false);
    }
    #[unroll]
    for i in 0..comptime!(fragment.len()) {
        let at = comptime!(fragment.offsets_of(i));
        if query + comptime!(at.0) < params.queries && key + comptime!(at.1) < params.keys {
            own.at(query, false).at(key, true).add_bias_gradient(sums[i], at);
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: BiasGradient) {
    ptx::declare(comptime!(shape.products().map(|product| product.result).to_vec()));
    let (params, tiling) = (&args.params, comptime!(shape.tiles.tiling(false)));
    let (row, across) = (CUBE_POS_X / args.across, (CUBE_POS_X % args.across) as i32);
    let (matrix, down) = ((row / args.down) as i32, (row % args.down) as i32);
    let place = Place {
        head: matrix % params.heads,
        down,
        across,
        shared: SharedMemory::new(comptime!(shape.shared_memory())),
        shape,
    };
    // The distance of the tile's corner, from which it reaches so many rows down and columns up.
    let corner = across * comptime!(tiling.columns as i32) - down * comptime!(tiling.rows as i32);
    if corner - comptime!(tiling.rows as i32) < params.highest
        && corner + comptime!(tiling.columns as i32) > params.lowest
    {
        sum_over_batch(args, &place, matrix / params.heads * args.entries);
    }
}
