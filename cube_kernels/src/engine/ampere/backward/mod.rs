//! The Ampere backward pass.
//!
//! In `walk`, a cube owns a tile of keys, keeps their gradients in registers, and adds its share of
//! the gradient of q to an f32 buffer, through `q_sums`. A deterministic pass has no such buffer: it
//! launches `walk` a second time, with queries and keys changing places.

mod q_sums;
mod step;
mod walk;

use crate::{
    algorithm::Job,
    engine::{
        backward::Backward,
        tensor_core::{
            lanes,
            prepare::{self, Prepared},
            ptx::{Registers, WarpProduct},
        },
    },
    launch::Launcher,
    plan::{Sweep, SweepTiles},
};

/// What each warp computes in a step.
impl SweepTiles {
    fn scores(self) -> WarpProduct {
        self.tiles.pairs("score", self.tiles.heads.scoring)
    }

    fn weight_gradients(self) -> WarpProduct {
        self.tiles.pairs("weight_gradient", self.tiles.heads.weighting)
    }

    fn rounded_weights(self) -> Registers {
        lanes::rounded("weight", self.scores().result, self.tiles.heads.operand)
    }

    fn rounded_score_gradients(self) -> Registers {
        lanes::rounded("score_gradient", self.scores().result, self.tiles.heads.operand)
    }

    /// The gradient of k, or of q if rows are queries.
    fn to_scoring(self) -> WarpProduct {
        self.tiles.sums("to_scoring", self.tiles.heads.scoring)
    }

    /// The gradient of v.
    fn to_weighting(self) -> WarpProduct {
        self.tiles.sums("to_weighting", self.tiles.heads.weighting)
    }
}

pub(in crate::engine) fn backward(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    sweeps: &[SweepTiles],
    tensors: &Backward<'_>,
) {
    let SweepTiles { tiles, sweep, .. } = sweeps[0];
    let sum_channels = (sweep == Sweep::Whole).then_some(tiles.heads.scoring);
    let config = prepare::Config { heads: tiles.heads, queries: tiles.columns, sum_channels };
    let prepared = Prepared::launch(launcher, job, config, tensors, None);
    for &shape in sweeps {
        walk::launch(launcher, job.of_sweep(shape.sweep.is_transposed()), shape, tensors, &prepared);
    }
    if let Some(sums) = &prepared.q_sums {
        q_sums::finish(launcher, job, tiles, sums, &tensors.gradients.q);
    }
}
