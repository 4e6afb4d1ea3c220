//! One step of a computing warpgroup. While the tensor cores add the values of the step before, it takes the
//! softmax of this step's scores.

use super::{Config, Memory};
use crate::{
    algorithm::{Columns, Rows, Softmax},
    engine::{
        hopper::pipeline::{Baton, Mailbox},
        tensor_core::{
            lanes::{self, Warp},
            ptx::{self, Sum},
        },
    },
    launch::real,
    plan::GROUP_ROWS,
};
use cubecl::prelude::*;

#[cube]
fn start_scores(memory: &Memory, q: u32, turn: u32, #[comptime] config: Config) {
    let tiles = comptime!(config.tiles);
    let k = memory.k + memory.keys.offset(turn, comptime!(tiles.key_bytes()));
    ptx::begin_products();
    ptx::multiply_tiles(
        comptime!(config.scores()),
        q,
        comptime!(Sum::OverChannels { rows: GROUP_ROWS }),
        k,
        comptime!(Sum::OverChannels { rows: tiles.keys }),
    );
    ptx::commit_products();
}

#[cube]
pub(super) fn start_output(memory: &Memory, turn: u32, #[comptime] config: Config) {
    memory.values.wait_full(turn);
    ptx::begin_products();
    ptx::multiply_registers(
        comptime!(config.output()),
        comptime!(config.weights()),
        memory.value_buffer(turn, config.tiles),
        comptime!(Sum::OverRows { rows: config.tiles.keys }),
    );
    ptx::commit_products();
}

#[cube]
fn rescale(softmax: &Softmax, #[comptime] config: Config) {
    let output = comptime!(config.output().result);
    if comptime!(config.tiles.rescales_lazily()) {
        if plane_any(softmax.correction[0usize] != real(1.0) || softmax.correction[1usize] != real(1.0)) {
            ptx::scale_rows(output, &softmax.correction, 2usize);
        }
    } else {
        ptx::scale_rows(output, &softmax.correction, 2usize);
    }
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Step {
    pub turn: u32,
    /// Of its item.
    #[cube(comptime)]
    pub is_first: bool,
}

#[cube]
impl Step {
    /// Starts its scores with the queries at `q`, and the output of the step before.
    pub fn start(&self, memory: &Memory, baton: Baton, q: u32, #[comptime] config: Config) {
        memory.keys.wait_full(self.turn);
        baton.take();
        start_scores(memory, q, self.turn, config);
        if comptime!(self.is_first) {
            baton.pass();
            ptx::clear(comptime!(config.output().result));
        } else {
            start_output(memory, self.turn - 1, config);
            baton.pass();
        }
    }

    /// Waits for its scores. If it `is_last`, that frees the queries of the cube's item number `count`.
    pub fn wait_for_scores(&self, memory: &Memory, mailbox: Mailbox, count: u32, is_last: bool) {
        ptx::wait_for_products(comptime!(usize::from(!self.is_first)));
        memory.keys.release(self.turn);
        mailbox.ring.release_if(is_last, count);
    }

    /// Turns its scores into weights.
    pub fn end(
        &self,
        memory: &Memory,
        rows: &Rows,
        columns: Columns,
        softmax: &mut Softmax,
        #[comptime] config: Config,
    ) {
        let mut scores = lanes::read(comptime!(config.scores().result));
        softmax.step::<Warp>(rows, columns, &mut scores);
        if comptime!(!self.is_first) {
            if comptime!(config.tiles.rescales_lazily()) {
                // It returns at once, but keeps ptxas from moving the next wait ahead of the softmax.
                memory.values.wait_full(self.turn - 1);
            }
            ptx::wait_for_products(0usize);
            memory.values.release(self.turn - 1);
        }
        lanes::write_rounded(comptime!(config.weights()), &scores, config.tiles.heads.operand);
        if comptime!(!self.is_first) {
            rescale(&*softmax, config);
        }
    }
}
