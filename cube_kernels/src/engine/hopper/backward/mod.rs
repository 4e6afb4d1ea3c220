//! The Hopper backward pass.
//!
//! In `walk`, a cube owns a tile of keys, keeps their gradients in registers, and adds its share of
//! the gradient of q to an f32 buffer. `finish` scales that buffer and rounds it. A deterministic pass
//! has no such buffer: it launches `walk` a second time, with queries and keys changing places.
//!
//! The buffer holds one block for each tile of queries, in the order of the registers that fill it:
//! `[16 channels, 8 queries, lane, 4]`. Lane `4 * c + p` has channels `c` and `c + 8` of the pair `p`
//! of queries.

mod finish;
mod loader;
mod q_gradient;
mod step;
mod walk;

use super::queue::Queue;
use crate::{
    algorithm::Job,
    blocks::Tiling,
    engine::{
        backward::Backward,
        tensor_core::{
            prepare::{self, Prepared},
            ptx::{Product, Registers},
        },
    },
    launch::Launcher,
    plan::{BackwardTiles, Sweep},
};

/// What each of the two warpgroups computes in a step. Its scores have the cube's own rows for rows,
/// so that they feed those rows' gradients straight from registers. The summed gradient of q is
/// transposed.
impl BackwardTiles {
    fn tiling(self) -> Tiling {
        Tiling { rows: self.rows, columns: self.columns, transposed: self.sweep.is_transposed() }
    }

    /// The columns of a warpgroup's scores.
    fn own_columns(self) -> usize {
        if self.shares_rows() { self.columns / 2 } else { self.columns }
    }

    fn product(self, name: &'static str, columns: usize, depth: usize, accumulate: bool) -> Product {
        Product { half: self.heads.operand, result: Registers::new(name, columns / 2), depth, accumulate }
    }

    fn scores(self) -> Product {
        self.product("score", self.own_columns(), self.heads.scoring, false)
    }

    fn weight_gradients(self) -> Product {
        self.product("weight_gradient", self.own_columns(), self.heads.weighting, false)
    }

    fn packed_weights(self) -> Registers {
        Registers::new("weight", self.own_columns() / 4)
    }

    fn packed_score_gradients(self) -> Registers {
        Registers::new("score_gradient", self.own_columns() / 4)
    }

    fn row_gradient(self, name: &'static str, channels: usize) -> Product {
        self.product(name, if self.shares_rows() { self.width / 2 } else { channels }, self.columns, true)
    }

    /// The gradient of k, or of q if rows are queries.
    fn to_scoring(self) -> Product {
        self.row_gradient("to_scoring", self.heads.scoring)
    }

    /// The gradient of v.
    fn to_weighting(self) -> Product {
        self.row_gradient("to_weighting", self.heads.weighting)
    }

    /// A warpgroup's half of the gradient of q: half the panels, or half the queries of the only one.
    fn q_gradient(self) -> Registers {
        Registers::new("q_gradient", self.columns * self.width / 256)
    }

    fn q_gradient_panels(self) -> usize {
        (self.width / 128).max(1)
    }

    fn q_gradient_panel(self, panel: usize) -> Product {
        let all = self.q_gradient();
        Product {
            half: self.heads.operand,
            result: all.chunk(panel, all.len / self.q_gradient_panels()),
            depth: self.rows,
            accumulate: false,
        }
    }
}

pub(in crate::engine) fn backward(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    sweeps: &[BackwardTiles],
    tensors: &Backward<'_>,
) {
    let first = sweeps[0];
    let sum_channels = (first.sweep == Sweep::Whole).then_some(first.width);
    let config = prepare::Config { heads: first.heads, queries: first.columns, sum_channels };
    let mut counter = Some(Queue::counter(launcher));
    let prepared = Prepared::launch(launcher, job, config, tensors, counter.as_ref());
    for &tiles in sweeps {
        walk::launch(launcher, job.of_sweep(tiles.sweep.is_transposed()), tiles, tensors, &prepared, counter.take());
    }
    if let Some(q_sums) = &prepared.q_sums {
        finish::launch(launcher, job, first, q_sums, &tensors.gradients.q);
    }
}
