//! The Hopper backward pass, in three launches.
//!
//! `prepare` gathers each query's statistics and clears an f32 buffer. In `walk`, a cube owns a tile
//! of keys, keeps their gradients in registers, and adds its share of the gradient of q to that
//! buffer. `finish` scales the buffer and rounds it.
//!
//! The buffer holds one block for each tile of queries, in the order of the registers that fill it:
//! `[16 channels, 8 queries, lane, 4]`. Lane `4 * c + p` has channels `c` and `c + 8` of the pair `p`
//! of queries.

mod finish;
mod loader;
mod prepare;
mod step;
mod walk;

use super::{
    ptx::{Half, Product, Registers},
    schedule::Work,
    tile::readable,
};
use crate::{DeviceTensor, algorithm::Job, blocks::Tiling, engine::Backward, launch::Launcher, plan::BackwardTiles};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Config {
    tiles: BackwardTiles,
    half: Half,
}

/// What each of the two warpgroups computes in a step. Scores are transposed, with keys for rows, so
/// that they feed the gradients of k and v straight from registers; so is the gradient of q.
impl Config {
    fn tiling(self) -> Tiling {
        Tiling { rows: self.tiles.keys, columns: self.tiles.queries, transposed: true }
    }

    /// The queries of a warpgroup's scores.
    fn own_queries(self) -> usize {
        if self.tiles.shares_keys() { self.tiles.queries / 2 } else { self.tiles.queries }
    }

    /// The channels of a warpgroup's gradients of k and v.
    fn own_channels(self) -> usize {
        if self.tiles.shares_keys() { self.tiles.width / 2 } else { self.tiles.width }
    }

    fn product(self, name: &'static str, columns: usize, depth: usize, accumulate: bool) -> Product {
        Product { half: self.half, result: Registers::new(name, columns / 2), depth, accumulate }
    }

    fn scores(self) -> Product {
        self.product("score", self.own_queries(), self.tiles.width, false)
    }

    fn weight_gradients(self) -> Product {
        self.product("weight_gradient", self.own_queries(), self.tiles.width, false)
    }

    fn packed_weights(self) -> Registers {
        Registers::new("weight", self.own_queries() / 4)
    }

    fn packed_score_gradients(self) -> Registers {
        Registers::new("score_gradient", self.own_queries() / 4)
    }

    fn k_gradient(self) -> Product {
        self.product("k_gradient", self.own_channels(), self.tiles.queries, true)
    }

    fn v_gradient(self) -> Product {
        self.product("v_gradient", self.own_channels(), self.tiles.queries, true)
    }

    /// A warpgroup's half of the gradient of q: half the panels, or half the queries of the only one.
    fn q_gradient(self) -> Registers {
        Registers::new("q_gradient", self.tiles.queries * self.tiles.width / 256)
    }

    fn q_gradient_panels(self) -> usize {
        (self.tiles.width / 128).max(1)
    }

    fn q_gradient_panel(self, panel: usize) -> Product {
        let all = self.q_gradient();
        Product {
            half: self.half,
            result: all.chunk(panel, all.len / self.q_gradient_panels()),
            depth: self.tiles.keys,
            accumulate: false,
        }
    }

    fn statistic(self) -> Registers {
        Registers::new("statistic", 2)
    }
}

/// What the three launches pass to each other.
struct Scratch {
    /// `[batch, heads, query tiles, 3, queries of a tile]`: maxima, log-sums and deltas.
    statistics: DeviceTensor,
    /// `[batch, heads, query tiles, block]`.
    q_sums: DeviceTensor,
    counter: DeviceTensor,
}

impl Scratch {
    fn query_tiles(&self) -> usize {
        self.q_sums.shape[2]
    }

    fn blocks(&self) -> usize {
        self.q_sums.shape[..3].iter().product()
    }
}

pub(in crate::engine) fn backward(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    tiles: BackwardTiles,
    tensors: &Backward<'_>,
) {
    let problem = &job.call.problem;
    let config = Config { tiles, half: Half::of(problem.dtype) };
    let per_tile = |len: usize| {
        let shape = [problem.batch, problem.heads, problem.queries.div_ceil(tiles.queries), len];
        DeviceTensor::empty(launcher.client, &shape, problem.real())
    };
    let scratch = Scratch {
        statistics: per_tile(3 * tiles.queries),
        q_sums: per_tile(tiles.queries * tiles.width),
        counter: Work::counter(launcher),
    };
    launcher.address([&scratch.statistics]);
    let out_gradient = readable(launcher, &tensors.incoming.out);
    prepare::launch(launcher, job, config, tensors, &out_gradient, &scratch);
    walk::launch(launcher, job, config, tensors, &out_gradient, &scratch);
    finish::launch(launcher, job, config, &scratch, &tensors.gradients.q);
}
